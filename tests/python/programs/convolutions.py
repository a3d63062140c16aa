"""Convolutions and their gradients: alone, with masked kernels, and in networks."""

import math
from typing import NamedTuple

import torch

from programs.products import FLOATS, HALVES
from programs.program import Program
from programs.sizes import extent


class Shape(NamedTuple):
    batch: int
    groups: int
    inputs: int  # of one group
    outputs: int
    space: list
    taps: list
    stride: list
    padding: list
    dilation: list
    transposed: bool

    def places(self):
        """The result's extents, of which one that is not positive makes the shape invalid."""
        axes = zip(self.space, self.taps, self.stride, self.padding, self.dilation, strict=True)
        for size, taps, stride, padding, dilation in axes:
            reach = dilation * (taps - 1) + 1 - 2 * padding
            yield (size - 1) * stride + reach if self.transposed else (size - reach) // stride + 1

    def pixels(self):
        return self.batch * max(math.prod(self.space), math.prod(self.places()))

    def depth(self):
        return max(self.inputs, self.outputs) * math.prod(self.taps)

    def multiplications(self):
        return self.pixels() * self.groups * self.depth() * min(self.inputs, self.outputs)

    def elements(self):
        return self.pixels() * self.groups * max(self.inputs, self.outputs)


def any_window(r, groups, inputs, outputs):
    rank = r.choice([1, 2, 2, 2, 2, 3])
    space = [extent(r, [300, 40, 12][rank - 1]) for _ in range(rank)]
    taps, stride, padding, dilation = (
        r.choices(options, k=rank)
        for options in ([1, 1, 2, 3, 3, 4, 5, 7], [1, 1, 1, 2, 3], [0, 0, 1, 2, 3], [1, 1, 1, 2, 3])
    )
    window = space, taps, stride, padding, dilation
    return Shape(extent(r, 5), groups, inputs, outputs, *window, r.random() < 0.3)


def direct(r):
    return any_window(r, 1, extent(r, 300), extent(r, 300))


def grouped(r):
    return any_window(r, r.randint(2, 8), extent(r, 40), extent(r, 40))


def depthwise(r):
    return any_window(r, extent(r, 260, 4), 1, r.choice([1, 1, 1, 2, 6]))


def thin_groups(r):
    return any_window(r, extent(r, 48, 8), extent(r, 8), extent(r, 8))


def separable(r):
    """A kernel that is one row or one column is dense in more than one memory format."""
    shape = any_window(r, extent(r, 12), extent(r, 8), extent(r, 8))
    long_axis = r.randrange(len(shape.taps))
    return shape._replace(
        taps=[r.randint(2, 7) if d == long_axis else 1 for d in range(len(shape.taps))],
        dilation=[1] * len(shape.taps),
        transposed=r.random() < 0.5,
    )


def winograd(r):
    channels = [extent(r, 200, 16) for _ in range(2)]
    space, padding = [extent(r, 40, 3) for _ in range(2)], r.choices([0, 1, 1, 2], k=2)
    return Shape(
        extent(r, 4), 1, *channels, space, [3, 3], [1, 1], padding, [1, 1], r.random() < 0.2
    )


class Convolutions(Program):
    def write(self):
        self.choose_team()
        self.masked() if self.chance(0.08) else self.single()

    def shape_for(self, family, dtype):
        most = 3e5 if dtype in HALVES else self.random.choices([3e6, 6e7], [5, 1])[0]
        most *= 5 if family is winograd else 1
        while True:
            shape = family(self.random)
            # In a half, a longer sum could leave the integers that are exact.
            is_exact = dtype not in HALVES or max(shape.pixels(), shape.depth()) < 2000
            is_small = shape.multiplications() < most and shape.elements() < 300_000
            if min(shape.places()) > 0 and is_exact and is_small:
                return shape

    def single(self):
        r = self.random
        family = r.choice([direct, direct, grouped, depthwise, thin_groups, separable, winograd])
        dtype = torch.float32 if family is winograd else r.choice(FLOATS)
        s = self.shape_for(family, dtype)
        low, high = (-1, 2) if dtype in HALVES else (-2, 3)
        sides = (s.inputs, s.outputs) if s.transposed else (s.outputs, s.inputs)
        x = self.data([s.batch, s.groups * s.inputs, *s.space], dtype, low, high)
        # A kernel with zeros is taken for a masked one, which Winograd's method declines.
        weight = self.data(
            [s.groups * sides[0], sides[1], *s.taps], dtype, low, high, zeros=self.chance(0.1)
        )
        bias = [self.data([s.groups * s.outputs], dtype)] if self.chance(0.6) else []
        settings = f"stride={s.stride}, padding={s.padding}, dilation={s.dilation}"
        if s.transposed:
            settings += f", output_padding={[r.randrange(stride) for stride in s.stride]}"
        function = f"F.conv{'_transpose' * s.transposed}{len(s.space)}d"
        expression = f"{function}({', '.join([x, weight, *bias])}, {settings}, groups={s.groups})"
        luck = r.random()
        if luck < 0.5:
            self.read_gradients(expression, [x, weight, *bias])
        elif luck < 0.7:
            self.read_repeatedly(expression, weight)
        else:
            self.execute(f"read({expression})")

    def masked(self):
        """Huge values that meet only zero taps must leave no trace, as in a causal model."""
        r, axis = self.random, self.random.choice([2, 3])
        inputs, outputs, size = extent(r, 80, 16), extent(r, 80, 16), r.randint(8, 20)
        x = self.data([r.randint(1, 2), inputs, size, size], torch.float32, dense=True)
        weight = self.data([outputs, inputs, 3, 3], torch.float32, dense=True, zeros=False)
        transposed = self.chance(0.3)
        edge, hides_the_end = r.randint(2, size - 2), self.chance(0.5)
        before, after = (0, edge), (edge, size - edge)
        hidden, seen = (after, before) if hides_the_end else (before, after)
        tap = 2 if hides_the_end != transposed else 0
        # The mask may be for only the last channels, on either side.
        first_in, first_out = (r.choice([0, 0, r.randrange(n - 4)]) for n in (inputs, outputs))
        self.execute(f"{weight}[{first_out}:, {first_in}:].select({axis}, {tap}).zero_()")
        self.execute(f"{x}[:, {first_in}:].narrow({axis}, *{hidden}).mul_(1e9 / 7)")
        if self.chance(0.5):
            self.execute("sync()")
        if transposed:
            y = f"F.conv_transpose2d({x}, {weight}.transpose(0, 1), padding=1)"
        else:
            y = f"F.conv2d({x}, {weight}, padding=1)"
        for _ in range(r.choice([1, 5])):
            self.execute(f"read({y}[:, {first_out}:].narrow({axis}, *{seen}))")


# Each keeps integers exact, in both passes.
BETWEEN_LAYERS = [
    "{x}.relu()",
    "F.max_pool2d({x}, 3, 1, 1)",
    "F.max_pool2d({x}, 6, 1, 3)",
    "F.avg_pool2d({x}, 2, 1, 1, divisor_override=1)",
    "F.pad({x}, (1, 2), value=1)",
    "F.pad({x}, (1, 1, 0, 1), mode='replicate')",
    "F.interpolate({x}[..., :5, :6], scale_factor=2.0)",
    "{x} - {x}.sum((2, 3), keepdim=True).clamp(-1, 1)",
    "{x} * {x}.sum(1, keepdim=True).sign()",
    "torch.cat([{x}, -{x}[:, 2:18]], 1)",
    "torch.cat([torch.ones_like({x}[:, :, :1]), {x}], 2)",
    "{x}.mT.flip(1)",
    "{x}.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)",
    "{x}.slice_scatter(-{x}[:, 1::2], 1, 1, None, 2)",
    "{x}.contiguous(memory_format=torch.channels_last)",
]


class Networks(Program):
    """Layers between which the engine may keep the channels last."""

    def write(self):
        self.choose_team()
        trains = self.chance(0.3)
        y, leaves = self.layers(trains)
        self.execute(
            f"read({y}, *gradients({y}, [{', '.join(leaves)}]))" if trains else f"read({y})"
        )

    def layers(self, trains):
        """Return the result, and the input and weights."""
        r, leaves = self.random, []

        def leaf(*shape):
            dense = self.chance(0.7)
            leaves.append(self.data(shape, torch.float32, -1, 2, dense=dense, zeros=False))
            if trains:
                self.execute(f"{leaves[-1]}.requires_grad_()")
            return leaves[-1]

        x = leaf(r.randint(1, 2), r.choice([4, 16, 32]), extent(r, 24, 6), extent(r, 24, 6))
        for _ in range(r.randint(2, 3)):
            inputs, taps = self[x].shape[1], r.choice([1, 3, 3])
            groups = r.choice([1, 1, inputs])
            outputs = inputs if groups > 1 else r.choice([16, 32, 38])
            weight = leaf(outputs, inputs // groups, taps, taps)
            y = f"F.conv2d({x}, {weight}, padding={taps // 2}, groups={groups})"
            y += f" + {x}" if inputs == outputs and self.chance(0.5) else ""
            x = self.define(f"({y}).clamp(-4, 4)")
            if self.chance(0.6):
                x = self.define(r.choice(BETWEEN_LAYERS).format(x=x))
        for name in self.names[:-1]:
            if name not in leaves and self.chance(0.9):
                self.delete(name)
        return x, leaves
