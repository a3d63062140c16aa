"""Indexing, movement and reductions of sharded tensors, mostly of sizes that do not divide."""

import math

import torch

from programs.program import may_overlap_itself
from programs.steps import Steps

FLOATS = [torch.float32] * 4 + [torch.float64] * 2 + [torch.bfloat16, torch.float16]
OTHERS = [torch.int64] * 2 + [torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
DTYPES = [*FLOATS, *OTHERS, torch.complex64]
SIZES = [1, 1, 2, 3, 3, 4, 5, 5, 6, 7, 8, 9]
MESHES = [{"a": 2, "b": 2}] * 3 + [{"a": 4, "b": 1}]
REFUSALS = (RuntimeError, TypeError, ValueError, IndexError)


class Meshes(Steps):
    max_elements = 2000

    def write(self):
        self.axes = self.random.choice(MESHES)
        self.fresh()
        for _ in range(self.random.randint(4, 14)):
            self.step()
        self.execute("sync()")
        for name in self.names:
            self.execute(f"read({name})")

    def finish(self):
        """A line that eager refused may have changed its tensor first, so the reads are void."""
        return super().finish()[0], None

    def steps_anywhere(self):
        return [self.pointwise, self.update, self.convert, self.reshard, self.reshard, self.take]

    def steps_along_a_dimension(self):
        steps = [self.view, self.move, self.reduce, self.gather, self.scatter] * 2
        return [*steps, self.scatter, self.replace, self.shift, self.order, self.layer]

    def execute(self, line):
        """Eager lacks many ops for some dtypes, and such a line is left out."""
        try:
            super().execute(line)
        except REFUSALS:
            self.lines.pop()

    def define(self, expression):
        x = super().define(expression)
        if x not in self.scope.names:
            self.names.pop()
        elif not 0 < self[x].numel() <= self.max_elements:
            self.delete(x)
        else:
            self.keep_small(x)
        return x

    def keep_small(self, x):
        """Sums of small integers are exact in every dtype."""
        parts = f"torch.view_as_real({x})" if self[x].is_complex() else x
        if eval(parts, self.scope.names).double().abs().max() > 9:
            self.execute(f"{parts}.fmod_(7)")

    def mark(self, x):
        spec = [[] for _ in self[x].shape]
        for axis in self.random.sample(list(self.axes), 2):
            if spec and self.chance(0.8):
                self.random.choice(spec).append(axis)
        devices = self.random.sample(range(4), 4) if self.chance(0.05) else None
        self.execute(f"shard({x}, {self.axes}, {devices}, {spec})")

    def upload(self, values, dtype):
        x = super().define(f"upload({values}, {dtype})")
        if self.chance(0.8):
            self.mark(x)
        return x

    def data(self, shape, dtype, low=-3, high=4):
        low = max(low, 0) if dtype == torch.uint8 else low
        seed = self.random.randrange(1000)
        return self.upload(
            f"integers({math.prod(shape)}, {dtype}, {low}, {high}, {seed}).view({list(shape)})",
            dtype,
        )

    def fresh(self):
        shape = self.random.choices(SIZES, k=self.random.choice([1, 2, 2, 2, 3, 3, 4]))
        while math.prod(shape) > self.max_elements // 8:
            shape.pop()
        return self.data(shape, self.random.choice(DTYPES))

    def operand(self, shape, dtype, low=-3, high=4):
        """An expression. A slice has uneven shards, and arithmetic fills their padding."""
        r, shape = self.random, list(shape)
        whole = [size + r.choice([0] * 5 + [1, 3]) for size in shape]
        shift = 0 if dtype in (torch.bool, torch.uint8) else r.choice([0, 1, -1])
        self.names.remove(x := self.data(whole, dtype, low - shift, high - shift))
        if whole != shape:
            starts = [r.randint(0, a - b) for a, b in zip(whole, shape, strict=True)]
            x += f"[{', '.join(f'{a}:{a + n}' for a, n in zip(starts, shape, strict=True))}]"
        return f"({x} + {shift})" if shift else x

    def like(self, x, shape):
        return self.operand(shape, self[x].dtype)

    def indices(self, shape, size):
        return self.operand(shape, torch.int64, 0, size)

    def distinct_indices(self, count, size):
        """PyTorch leaves open which of two writes to one place stays."""
        lowered = [i - 1 for i in self.random.sample(range(size), count)]
        self.names.remove(i := self.upload(lowered, torch.int64))
        return f"({i} + 1)"

    def resized(self, x, dim, size):
        return [*self[x].shape[:dim], size, *self[x].shape[dim + 1 :]]

    def compute(self, x, options):
        """One of the expressions that `options` write, or sometimes its gradient."""
        expression = self.random.choice(options)()
        if self[x].is_floating_point() and self.chance(0.3):
            expression = f"gradient(lambda {x}: {expression}, {x})"
        self.define(expression)

    def change(self, x, options):
        """One of the calls that `options` write, on `x` or on a new tensor like it."""
        call = self.random.choice(options)()
        if may_overlap_itself(self[x]) or self.chance(0.5):
            self.define(f"{self.random.choice(['torch.clone', 'torch.zeros_like'])}({x}).{call}")
        else:
            self.execute(f"{x}.{call}")
            self.keep_small(x)

    def convert(self, x, *_):
        self.define(f"{x}.abs().to({self.random.choice(DTYPES)})")

    def reshard(self, x, *_):
        if not self[x].is_contiguous() or self[x].nbytes != self[x].untyped_storage().nbytes():
            x = self.define(f"{x}.clone()")
        if self.chance(0.4):
            self.execute("sync()")
        self.mark(x)

    def take(self, x, *_):
        n, size, dtype = self.random.choice(SIZES), self[x].numel(), self[x].dtype
        if self.chance(0.3):
            return self.compute(x, [lambda: f"{x}.take({self.indices([n, 2], size)})"])
        k = min(n, size)
        options = [
            lambda: f"put_({self.indices([n], size)}, {self.operand([n], dtype)}, True)",
            lambda: f"put_({self.distinct_indices(k, size)}, {self.operand([k], dtype)})",
            lambda: (
                f"masked_scatter_({self.operand(self[x].shape, torch.bool, 0, 2)}, "
                f"{self.operand([size], dtype)})"
            ),
        ]
        return self.change(x, options)

    def move(self, x, dim, size):
        r, t = self.random, self[x]
        other, dims = self.resized(x, dim, r.choice(SIZES)), range(t.dim())
        pads = [r.randint(-1, 3) for _ in range(2 * r.randint(1, t.dim()))]
        mode, first = r.choice(["reflect", "replicate", "circular"]), r.randint(0, 1)
        # Eager's circular padding reads uninitialised memory where it also crops.
        margins = [abs(each) for each in pads] if mode == "circular" else pads
        options = [
            lambda: f"torch.cat([{x}, {self.like(x, other)}, {x}][{first}:], {dim})",
            lambda: f"torch.stack([{x}, {self.like(x, t.shape)}], {r.randint(0, t.dim())})",
            lambda: f"{x}.flip({r.sample(dims, r.randint(1, t.dim()))})",
            lambda: f"{x}.roll({r.randint(-3, 3)}, {r.choice([dim, ()])})",
            lambda: f"F.pad({x}, {pads}, value=1)",
            lambda: f"F.pad({x}[None], {margins}, '{mode}')",
            lambda: f"{x}.repeat({[r.randint(1, 2) for _ in dims]})",
            lambda: f"{x}.repeat_interleave({r.randint(2, 3)}, {dim})",
            lambda: f"{x}.{r.choice(['tril', 'triu'])}({r.randint(-2, 2)})",
            lambda: f"{x}.diag_embed({r.randint(-1, 1)})",
            lambda: f"{x}.diagonal({r.randint(-1, 1)}, {dim}, {dim - 1}).clone()",
            lambda: f"{x}.movedim({dim}, 0)[{r.randrange(size)}::{r.randint(1, 3)}].clone()",
            lambda: f"{x}.unfold({dim}, {r.randint(1, size)}, {r.randint(1, 3)}).clone()",
            lambda: f"{x}.transpose({dim}, -1).reshape({r.sample(list(t.shape), t.dim())}).clone()",
            lambda: f"{x}.chunk({r.randint(2, 3)}, {dim})[-1].clone()",
            lambda: f"{x}.diff(dim={dim})",
            lambda: f"({x} + 0).contiguous().view(torch.uint8).clone()",
        ]
        self.compute(x, options)

    def reduce(self, x, dim, size):
        r = self.random
        dims = r.sample(range(self[x].dim()), r.randint(1, self[x].dim()))
        over, along = f"{dims}, keepdim={self.chance(0.5)}", f"{dim}, keepdim={self.chance(0.5)}"
        options = [
            f"{x}.sum({over})",
            f"({x} + 1).float().sum({over})",
            f"{x}.nansum({over})",
            f"{x}.sign().prod({along})",
            f"({x} - 20).amax({over}).add(20)",
            f"({x} + 20).amin({over}).sub(20)",
            f"{x}.{r.choice(['argmax', 'argmin'])}({r.choice([along, ''])})",
            f"{x}.{r.choice(['max', 'min'])}({along}).{r.choice(['values', 'indices'])}",
            f"({x} > {r.randint(-4, 4)}).{r.choice(['any', 'all'])}({along})",
            f"{x}.count_nonzero({dims})",
            f"{x}.double().mean({along}).mul({size}).round()",
            f"{x}.double().var({dim}, correction=0).mul({size * size}).round()",
            f"{x}.double().logsumexp({over}).mul(7).round()",
            f"torch.linalg.vector_norm({x}.double() + 1, {r.choice([0, 1, 'torch.inf'])}, {dims})",
            f"{x}.cumsum({dim})",
            f"({x} + 1).flatten().cumsum(0)",
            f"{x}.sign().cumprod({dim})",
            f"{x}.cummax({dim}).values",
            f"{x}.trace()",
        ]
        # The gradients of most of these are fractions.
        if self.chance(0.15):
            self.compute(x, [lambda: f"{x}.sum({over})", lambda: f"{x}.cumsum({dim})"])
        else:
            self.define(r.choice(options))

    def order(self, x, dim, size):
        r, k = self.random, self.random.randint(1, size)
        options = [
            f"{x}.sort(dim={dim}, descending={self.chance(0.5)}, stable=True)[{r.randint(0, 1)}]",
            f"{x}.topk({k}, {dim}, largest={self.chance(0.5)}).values",
            f"{x}.kthvalue({k}, {dim}).values",
            f"torch.searchsorted({x}.sort().values.contiguous(), {x}.contiguous())",
            f"torch.bucketize({x}.contiguous(), {x}.flatten()[:{k}].sort().values)",
            f"torch.isin({x}, {x}.flatten()[:{k}])",
            f"{x}.nonzero()",
        ]
        self.define(r.choice(options))

    def gather(self, x, dim, size):
        r, shape, n = self.random, self[x].shape, self.random.choice(SIZES)
        front, rows = f"{x}.movedim({dim}, 0)", f"{x}.movedim({dim}, 0).reshape({size}, -1)"
        part = [r.randint(1, each) if self.chance(0.3) else each for each in shape]
        part[dim] = n

        def index(*shape):
            return self.indices(shape, size)

        options = [
            lambda: f"{x}.index_select({dim}, {index(n)})",
            lambda: f"{x}.gather({dim}, {index(*part)})",
            lambda: f"{x}.take_along_dim({index(*self.resized(x, dim, 1))}, {dim})",
            lambda: f"{front}[{index(n, r.randint(1, 3))} - {size}]",
            lambda: f"{x}[{self.indices([n], shape[0])}, ..., {self.indices([n], shape[-1])}]",
            lambda: f"{front}[{self.operand([size], torch.bool, 0, 2)}]",
            lambda: f"F.embedding({index(n)}, {rows}, {r.choice([None, 0])})",
            lambda: f"F.embedding_bag({index(n, 3)}, {rows}, mode='sum')",
            lambda: f"F.nll_loss({rows}.T, {index(math.prod(shape) // size)}, reduction='sum')",
            lambda: f"F.one_hot({index(n)}, {size}).to({x}.dtype) @ {rows}",
        ]
        self.compute(x, options)

    def scatter(self, x, dim, size):
        r, t, n = self.random, self[x], self.random.choice(SIZES)
        shape, rows = self.resized(x, dim, n), [n, *t.shape[:dim], *t.shape[dim + 1 :]]
        part = [r.randint(1, each) if self.chance(0.2) else each for each in shape]
        how = r.choice(["amax", "amin", "prod"])
        reduction = f"'{how}', include_self={self.chance(0.5)}"

        def index(*shape):
            return self.indices(shape, size)

        def values(shape):
            return self.operand(shape, t.dtype, *((-1, 2) if how == "prod" else (-3, 4)))

        def points():
            return ", ".join(self.indices([n], each) for each in t.shape)

        options = [
            lambda: f"index_add_({dim}, {index(n)}, {values(shape)})",
            lambda: f"index_reduce_({dim}, {index(n)}, {values(shape)}, {reduction})",
            lambda: f"scatter_add_({dim}, {index(*part)}, {values(shape)})",
            lambda: f"scatter_reduce_({dim}, {index(*part)}, {values(shape)}, {reduction})",
            lambda: f"movedim({dim}, 0).index_put_([{index(n)}], {values(rows)}, True)",
            lambda: f"index_put_([{points()}], {values([n])}, True)",
        ]
        self.change(x, options)

    def replace(self, x, dim, size):
        r, n = self.random, self.random.randint(1, size)
        shape, start = self.resized(x, dim, n), r.randint(0, size - n)
        along = [n if d == dim else 1 for d in range(len(shape))]
        spread = f".view({along}).expand({shape}).contiguous()"

        def index():
            return self.distinct_indices(n, size)

        options = [
            lambda: f"index_copy_({dim}, {index()}, {self.like(x, shape)})",
            lambda: f"scatter_({dim}, {index()}{spread}, {self.like(x, shape)})",
            lambda: f"scatter_({dim}, {self.indices(shape, size)}, 1)",
            lambda: f"index_fill_({dim}, {self.indices([n], size)}, 1)",
            lambda: f"movedim({dim}, 0).index_put_([{index()}], {self.like(x, [])})",
            lambda: f"narrow({dim}, {start}, {n}).copy_({self.like(x, shape)})",
            lambda: f"movedim({dim}, 0)[{start}::{r.randint(2, 3)}].fill_(1)",
            lambda: f"diagonal(0, {dim}, {dim - 1}).fill_(1)",
        ]
        self.change(x, options)

    def layer(self, x, dim, size):
        r, t, n = self.random, self[x], self.random.choice(SIZES)
        if t.dtype not in (torch.float32, torch.float64):
            return
        images = f"{x}[{'None, ' * (4 - t.dim())}...]"
        c, k = t.shape[-3] if t.dim() > 2 else 1, [r.randint(1, 3), r.randint(1, 3)]
        window = f"stride={r.randint(1, 2)}, padding={[r.randint(0, each // 2) for each in k]}"
        options = [
            lambda: f"{x}.movedim({dim}, -1) @ {self.like(x, [size, n])}",
            lambda: f"{x} @ ({x}.mT + 1)",
            lambda: f"F.conv2d({images}, {self.like(x, [n, c, *k])}, {window})",
            lambda: f"F.conv2d({self.like(x, [n, c, 9, 9])}, {images}, {window})",
            lambda: f"F.conv2d({images}, {self.like(x, [c, 1, *k])}, {window}, groups={c})",
            lambda: f"F.conv_transpose2d({images}, {self.like(x, [c, n, *k])}, {window})",
            lambda: f"F.max_pool2d({images}, {k}, {window})",
            lambda: f"F.avg_pool2d({images}, {k}, {window}, divisor_override=1)",
            lambda: f"F.interpolate({images}, scale_factor=2)",
            lambda: f"F.unfold({images}, {k}, {window})",
        ]
        self.compute(x, options)
