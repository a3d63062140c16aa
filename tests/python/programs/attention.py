"""Attention and its gradients. A softmax is not exact, so these allow for some roundings."""

import torch

from programs.products import FLOATS, HALVES
from programs.program import Program
from programs.sizes import extent, extents


class Attention(Program):
    def write(self):
        r = self.random
        self.choose_team()
        dtype = r.choice(FLOATS)
        most = 1e5 if dtype in HALVES else r.choices([1e6, 2e7], [6, 1])[0]
        limits = [3, 5, 4, 400, 1200, 130]
        batch, key_heads, group, queries, keys, features = extents(r, limits, 1, most)
        heads = key_heads * group
        q = self.heads(dtype, batch, heads, queries, features)
        k, v = (self.heads(dtype, batch, key_heads, keys, features) for _ in range(2))
        settings = "enable_gqa=True"
        if self.chance(0.3):
            settings += ", is_causal=True"
        elif self.chance(0.6):
            settings += f", attn_mask={self.mask(dtype, batch, heads, queries, keys)}"
        if self.chance(0.2):
            settings += f", scale={1 / extent(r, 30, 8)}"
        expression = f"F.scaled_dot_product_attention({q}, {k}, {v}, {settings})"
        # Halves are summed in float32, so that only their last roundings count.
        roundings = 4 if dtype in HALVES else 64
        if self.chance(0.5):
            self.read_gradients(expression, [q, k, v], roundings)
        else:
            self.execute(f"read({expression}, {roundings=})")

    def heads(self, dtype, batch, heads, length, features):
        """The fused op needs adjacent features, which few of the random layouts have."""
        if self.chance(0.2):
            return self.data([batch, heads, length, features], dtype, -1, 2)
        spare = self.random.choice([0, 0, 3])
        if self.chance(0.5):
            cache = self.data([batch, heads, length + spare, features], dtype, -1, 2, dense=True)
            return self.define(f"{cache}[:, :, :{length}]")
        packed = self.data([batch, length, heads + spare, features], dtype, -1, 2, dense=True)
        return self.define(f"{packed}[:, :, {spare}:].transpose(1, 2)")

    def mask(self, dtype, *scores):
        r = self.random
        if self.chance(0.3):
            lengths = self.data([scores[0], 1, 1, 1], torch.int64, 0, scores[-1] + 1)
            return self.define(f"torch.arange({scores[-1]}, device={lengths}.device) < {lengths}")
        shape = [r.choice([1, n, n]) for n in scores][r.choice([0, 2]) :]
        return self.data(shape, dtype) if self.chance(0.5) else self.data(shape, torch.bool, 0, 3)
