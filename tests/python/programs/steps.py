"""Chains of views, updates in place, broadcasts, reductions and reads, on small tensors."""

import math

import torch

from programs.program import Program, may_overlap_itself

DTYPES = [torch.float32] * 4 + [torch.float64, torch.int64, torch.int32, torch.bfloat16]
SIZES = [1, 1, 2, 3, 4, 5, 6, 8, 12, 17, 33, 64, 130]


class Steps(Program):
    max_elements = 100_000
    may_read = True

    def write(self):
        self.fresh()
        for _ in range(self.random.randint(5, 40)):
            self.step()
        for name in self.names:
            self.execute(f"read({name})")

    def step(self):
        x, luck = self.pick(), self.random.random()
        if luck < 0.04:
            self.fresh()
        elif luck < 0.08 and self.may_read:
            self.execute(self.random.choice([f"read({x})", "sync()"]))
        elif self[x].dim() == 0:
            self.random.choice(self.steps_anywhere())(x)
        else:
            dim = self.random.randrange(self[x].dim())
            step = self.random.choice(self.steps_anywhere() + self.steps_along_a_dimension())
            step(x, dim, self[x].shape[dim])
        # Dropping names is what lets values fuse away and buffers be reused.
        if len(self.names) > 2 and self.chance(0.6):
            self.delete(self.random.choice(self.names[:-1]))

    def steps_anywhere(self):
        return [self.pointwise] * 4 + [self.update] * 2

    def steps_along_a_dimension(self):
        return [self.view] * 5 + [self.reduce] * 2 + [self.shift, self.index, self.matmul]

    def pick(self):
        return self.random.choice(self.names[-3:] if self.chance(0.6) else self.names)

    def fresh(self):
        shape = self.random.choices(SIZES, k=self.random.randint(0, 4))
        while math.prod(shape) > self.max_elements // 8:
            shape.pop()
        return self.data(shape, self.random.choice(DTYPES))

    def partner(self, x):
        """A tensor that broadcasts to `x`."""
        shape = self[x].shape
        fits = [
            name
            for name in self.names
            if self[name].dim() <= len(shape)
            and all(a in (1, b) for a, b in zip(self[name].shape[::-1], shape[::-1], strict=False))
        ]
        if self.chance(0.75):
            return self.random.choice(fits)
        kept = shape[self.random.randint(0, len(shape)) :]
        return self.data([self.random.choice([1, n, n]) for n in kept], self[x].dtype)

    def view(self, x, dim, size):
        r, t = self.random, self[x]
        start, length = r.randrange(size), r.randint(1, size)
        factor = r.choice([d for d in range(1, size + 1) if size % d == 0])
        options = [
            f"permute({r.sample(range(t.dim()), t.dim())})",
            f"narrow({dim}, {start}, {min(length, size - start)})",
            f"select({dim}, {start})",
            f"movedim({dim}, 0)[{start % 2}::2]" if size > 1 else "flatten()",
            f"unflatten({dim}, ({factor}, -1))",
            f"flatten({dim})",
            f"reshape({list(t.shape)[::-1]})",
            "contiguous()",
        ]
        if t.numel() * 5 < self.max_elements and t.dim() < 5:
            options.append(f"unsqueeze({dim}).expand({[*t.shape[:dim], 5, *t.shape[dim:]]})")
            options.append(f"unfold({dim}, {min(size, 3)}, {r.randint(1, 2)})")
        if t.dim() > 1:
            options.append(f"diagonal(0, {dim}, {(dim + 1) % t.dim()})")
        self.define(f"{x}.{r.choice(options)}")

    def pointwise(self, x, *_):
        y, k = self.partner(x), self.random.randint(-2, 3)
        options = [
            f"({x} + {y}).clamp(-9, 9)",
            f"({x} * {y}).clamp(-9, 9)",
            f"({y} - {x} * {k}).clamp(-9, 9)",
            f"torch.maximum({x}, {y})",
            f"torch.where({x} > {y}, {x}, {k})",
            f"{x}.abs().float().sqrt().floor()",
            f"({x}.float() * 0.01).exp().round()",
            f"{x}.to({self.random.choice(DTYPES)})",
            f"{x}.clone()",
            f"-{x}",
        ]
        self.define(self.random.choice(options))

    def reduce(self, x, dim, size):
        r = self.random
        dims = r.sample(range(self[x].dim()), r.randint(1, self[x].dim()))
        keep = self.chance(0.6)
        options = [
            f"{x}.float().sum({dims}, keepdim={keep}).remainder(7)",
            f"{x}.amax({dims}, keepdim={keep})",
            f"{x}.argmin({dim}, keepdim={keep}) % 7",
            f"({x} > 2).any({dim}, keepdim={keep}).int()",
            f"({x} - {x}.amin({dims}, keepdim=True)).clamp(max=9)",
            f"{x}.long().cumsum({dim}) % 7",
        ]
        self.define(r.choice(options))

    def update(self, x, *_):
        if may_overlap_itself(self[x]):
            return
        y, k = self.partner(x), self.random.randint(-2, 3)
        source = f"{y}.to({x}.dtype, copy=True)"
        options = [
            f"{x}.add_({source}).clamp_(-9, 9)",
            f"{x}.copy_({source})",
            f"{x}.copy_(torch.minimum({x}, {y}))",
            f"{x}.fill_({k})",
            f"{x}.neg_()",
            f"{x}.masked_fill_({y} > 0, {k})",
            f"torch.maximum({x}, {source}, out={x})",
            f"{x}.copy_({x}.flip(0))" if self[x].dim() else f"{x}.zero_()",
        ]
        self.execute(self.random.choice(options))

    def shift(self, x, dim, size):
        if size > 1 and not may_overlap_itself(self[x]):
            n = self.random.randint(1, size - 1)
            a, b = self.random.randint(0, size - n), self.random.randint(0, size - n)
            target, source = (f"{x}.narrow({dim}, {start}, {n})" for start in (a, b))
            # With more elements, eager's own threads would race.
            if self[x].numel() < 2000 and self.may_read and self.chance(0.3):
                self.execute(f"read(attempt(lambda: {target}.sub_({source}).clamp_(-9, 9)))")
            else:
                self.execute(f"{target}.copy_(-{source})")

    def index(self, x, dim, size):
        if self[x].numel() * 2 > self.max_elements:
            return
        i = self.data([self.random.randint(1, size + 1)], torch.int64, 0, size)
        self.names.remove(i)
        options = [
            f"{x}.index_select({dim}, {i})",
            f"{x}.movedim({dim}, 0)[{i} - {size}]",
            f"{x}.index_add({dim}, {i}, {x}.index_select({dim}, {i})).clamp(-9, 9)",
            f"torch.cat([{x}, -{x}.narrow({dim}, 0, 1)], {dim})",
            f"{x}.sort({dim}).values",
            f"{x}.contiguous().median({dim}).values",
            f"{x}.roll({self.random.randint(-3, 3)}, {dim})",
            f"{x}.index_fill({dim}, {i}, 2)",
        ]
        self.define(self.random.choice(options))

    def matmul(self, x, dim, size):
        columns = self.random.choice(SIZES)
        if self[x].numel() // size * columns < self.max_elements:
            transposed = self.chance(0.5)
            w = self.data([columns, size] if transposed else [size, columns], torch.float32)
            self.define(f"({x}.float().movedim({dim}, -1) @ {w}{'.T' * transposed}) % 7")
