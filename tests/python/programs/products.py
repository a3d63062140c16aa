"""Matrix products of every size, layout and type of float that has a path of its own."""

import torch

from programs.program import Program
from programs.sizes import extent, extents

HALVES = [torch.bfloat16, torch.float16]
FLOATS = [torch.float32] * 6 + [torch.float64] * 2 + HALVES


class Products(Program):
    def write(self):
        self.choose_team()
        self.dtype = self.random.choice(FLOATS)
        forms = [self.single, self.batch, self.layer, self.tiny_batch, self.shared_matrix]
        self.random.choices(forms, [24, 10, 4, 1, 1])[0]()

    def operand(self, *shape):
        # A sum of a few thousand of the narrower ones stays below 256, which bfloat16 holds.
        low, high = (-1, 2) if self.dtype in HALVES else (-3, 4)
        return self.data(shape, self.dtype, low, high)

    def multiplications(self):
        """The least and the most. Eager is slow with halves."""
        if self.dtype in HALVES:
            return 1, 1e6
        return self.random.choices([(1, 1e5), (1e5, 1e7), (1e7, 1e8)], [3, 6, 1])[0]

    def bias(self, *shape):
        kept = shape[self.random.randint(0, len(shape) - 1) :]
        return self.operand(*(self.random.choice([1, n, n, n]) for n in kept))

    def scales(self):
        return f", beta={self.random.randint(0, 2)}, alpha=2" if self.chance(0.1) else ""

    def evaluate(self, expression, a, b):
        luck = self.random.random()
        if luck < 0.25:
            self.read_gradients(expression, [a, b])
        elif luck < 0.5:
            self.read_repeatedly(expression, b)
        else:
            self.execute(f"read({expression})")

    def single(self):
        m, k, n = extents(self.random, [600, 2200, 2200], *self.multiplications())
        a, b = self.operand(m, k), self.operand(k, n)
        # A computed operand lies in the program's own memory.
        left = f"({a} * 1)" if self.chance(0.1) else a
        forms = [
            lambda: f"{left} @ {b}",
            lambda: f"torch.addmm({self.bias(m, n)}, {left}, {b}{self.scales()})",
            lambda: f"F.linear({left}, {b}.T, {self.operand(n)})",
            lambda: f"{left} @ {b}[:, -1]",
            lambda: f"{left}[:, ::2] @ {b}[::2]",
        ]
        self.evaluate(self.random.choices(forms, [4, 4, 2, 1, 1])[0](), a, b)

    def layer(self):
        """A weight that is large enough to stay packed."""
        self.dtype = self.random.choice([torch.float32, torch.float32, torch.float64])
        n = extent(self.random, 600, 65)
        k = extent(self.random, 2100 if n < 200 else 600, 20_000 // n)
        x = self.operand(extent(self.random, max(10**7 // (k * n), 60), 9), k)
        weight = self.data([n, k], self.dtype, dense=self.chance(0.7))
        bias = self.operand(n) if self.chance(0.7) else None
        self.read_repeatedly(f"F.linear({x}, {weight}, {bias})", weight)

    def batch(self):
        count, m, k, n = extents(self.random, [9, 300, 1200, 600], *self.multiplications())
        a, b = self.operand(count, m, k), self.operand(count, k, n)
        forms = [
            lambda: f"{a} @ {b}",
            lambda: f"torch.baddbmm({self.bias(count, m, n)}, {a}, {b}{self.scales()})",
            lambda: f"{a} @ {b}[0]",
            lambda: f"{a}[-1] @ {b}",
        ]
        self.evaluate(self.random.choice(forms)(), a, b)

    def tiny_batch(self):
        count, (m, k, n) = extent(self.random, 400, 120), extents(self.random, [12] * 3, 1, 600)
        a, b = self.operand(count, m, k), self.operand(count, k, n)
        with_bias = f"torch.baddbmm({self.bias(count, m, n)}, {a}, {b})"
        self.evaluate(self.random.choice([f"{a} @ {b}", with_bias]), a, b)

    def shared_matrix(self):
        """As in a loop over a recurrent cell, whose products are joined or share one packing."""
        m, n = extent(self.random, 20), extent(self.random, 200, 64)
        # Only a weight that is a whole tensor is the same value in every product.
        weight, bias = (self.data(shape, self.dtype, -1, 2, dense=True) for shape in [(n, n), [n]])
        inputs = [self.operand(m, n) for _ in range(self.random.randint(4, 7))]
        state, total, chained = inputs[0], weight, self.chance(0.5)
        if not chained:
            products = [self.define(f"torch.addmm({bias}, {x}, {weight})") for x in inputs]
        for i, x in enumerate(inputs):
            y = f"torch.addmm({bias}, {state}, {weight})" if chained else products[i]
            state = self.define(f"{y}.clamp(-1, 1)")
            total = self.define(f"{total} + {x}.T @ {state}")
        for name in self.names[:-2]:
            self.delete(name)
        self.execute(f"read({state}, {total})")
