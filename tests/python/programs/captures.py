"""Programs that go through torch.compile or torch.export, with control flow."""

import re

from programs.convolutions import Networks
from programs.program import may_overlap_itself
from programs.steps import Steps

DENSE = ".clone(memory_format=torch.contiguous_format)"


class Captured(Steps, Networks):
    """Its data stays outside, and its other lines become a function that is called three times."""

    max_elements = 20_000
    may_read = False

    def door(self, tensors):
        """Return the line that captures the function, which takes some of `tensors`."""
        raise NotImplementedError

    def write(self):
        if self.chance(0.15):
            self.layers(trains=False)
        else:
            self.fresh()
            for _ in range(self.random.randint(2, 8)):
                self.step()
        x = self.define(f"{self.names[-1]}.clone()")
        self.control_flow(x) if self.chance(0.7) else self.pointwise(x)

    def finish(self):
        self.negatable = []
        lines, _ = super().finish()
        outside = [line for line in lines if re.match(r"t\d+ = data\(", line)]
        body = [f"inside({line!r})" for line in lines if line not in outside]
        if self.chance(0.4):
            outside = [f"{line[:-1]}, on_host=True)" for line in outside]
        # Other signs lead into other branches.
        changes = [f"{name}.neg_()" for name in self.negatable]
        door, call = self.door([line.split()[0] for line in outside]), "read(*call())"
        return [*outside, *body, door, call, *changes, call, call], None

    def data(self, shape, dtype, low=-3, high=4, **options):
        name = super().data(shape, dtype, low, high, **options)
        if low < 0 and not may_overlap_itself(self[name]):
            self.negatable.append(name)
        return name

    def steps_anywhere(self):
        return [*super().steps_anywhere(), self.control_flow]

    def constant(self, x):
        """A tensor made from a list, which becomes an attribute of the branch's own graph."""
        count = self[x].shape[-1] if self[x].dim() and self[x].shape[-1] < 20 else 1
        values = [self.random.randint(-3, 3) for _ in range(count)]
        values = values if self[x].dim() else values[0]
        made = f"torch.tensor({values}, dtype=t.dtype, device=t.device)"
        return self.random.choice([f"t.new_tensor({values})", made])

    def branch(self, x, depth):
        """An expression of `t`, which is shaped like `x`. All branches must agree in strides."""
        options = [
            lambda: f"t * {self.constant(x)}",
            lambda: f"t + {self.constant(x)} - {self.constant(x)}",
            lambda: f"t - {self.partner(x)}.to(t.dtype)",
            lambda: f"t.amax() - t * {self.random.randint(-2, 2)}",
        ]
        if depth == 0:
            options.append(lambda: self.random.choice([self.cond, self.loop])(x, "t", depth + 1))
        return f"({self.random.choice(options)()}).clamp(-9, 9){DENSE}"

    def cond(self, x, operand, depth=0):
        yes, no = (f"lambda t: {self.branch(x, depth)}" for _ in range(2))
        return f"cond({operand}.float().sum() > 0, {yes}, {no}, ({operand}.clone(),))"

    def loop(self, x, operand, depth=0):
        test = f"lambda i, t: i < {self.random.randint(0, 3)}"
        body = f"lambda i, t: (i + 1, {self.branch(x, depth)})"
        start = f"{operand}.new_zeros((), dtype=torch.int64), {operand}{DENSE}"
        return f"while_loop({test}, {body}, ({start}))[1]"

    def control_flow(self, x, *_):
        self.define(self.random.choice([self.cond, self.loop])(x, x))


class Compiled(Captured):
    def door(self, _):
        return f"compile(dynamic={self.chance(0.08)})"

    def control_flow(self, x, *_):
        if self.chance(0.8):
            return super().control_flow(x)
        self.execute(f"block = region(lambda t: {self.branch(x, depth=1)})")
        self.define(f"block(block({x}{DENSE}))")


class Exported(Captured):
    def door(self, tensors):
        buffers = " ".join(name for name in tensors[1:] if self.chance(0.4))
        return f"export({buffers=}, decomposed={self.chance(0.15)}, saved={self.chance(0.5)})"
