"""Seeded random programs of views, updates in place, broadcasts, reductions and reads.

Values are small integers in every dtype, so that results are exact in any order of summation.
Run this file to check more of them, on the backend that the environment selects.
"""

import argparse
import contextlib
import math
import random
import sys
import warnings

import torch

import tarry
from _tarry.native import C

DTYPES = [torch.float32] * 4 + [torch.float64, torch.int64, torch.int32, torch.bfloat16]
SIZES = [1, 2, 3, 4, 5, 6, 8, 12, 17, 33, 64, 130]
MAX_ELEMENTS = 300_000


def data(shape, dtype, low, high, seed, device):
    noise = torch.Generator().manual_seed(seed)
    return torch.randint(low, high, shape, generator=noise).to(dtype).to(device)


def attempt(update):
    """Eager refuses some overlaps, and the device must refuse the same ones."""
    try:
        update()
    except RuntimeError:
        return torch.tensor(False)
    return torch.tensor(True)


def new_scope(device, reads):
    def read(tensor):
        reads.append(tensor.to("cpu", copy=True))

    sync = tarry.sync if device == "xla" else lambda: None
    return {
        "torch": torch,
        "device": device,
        "data": data,
        "attempt": attempt,
        "read": read,
        "sync": sync,
    }


class Program:
    """Writes its lines while it runs them in eager, which tells it every shape."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.reads, self.names, self.lines = [], [], []
        self.scope = new_scope("cpu", self.reads)

    def execute(self, line):
        self.lines.append(line)
        exec(line, self.scope)

    def define(self, expression):
        self.names.append(f"t{len(self.lines)}")
        self.execute(f"{self.names[-1]} = {expression}")
        return self.names[-1]

    def __getitem__(self, name):
        return self.scope[name]

    def pick(self):
        return self.random.choice(self.names[-3:] if self.random.random() < 0.6 else self.names)

    def data(self, shape, dtype, low=-3, high=4):
        seed = self.random.randrange(1000)
        return self.define(f"data({list(shape)}, {dtype}, {low}, {high}, {seed}, device)")

    def fresh(self):
        shape = self.random.choices(SIZES, k=self.random.randint(0, 4))
        while math.prod(shape) > MAX_ELEMENTS // 8:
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
        if self.random.random() < 0.75:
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
        if t.numel() * 5 < MAX_ELEMENTS and t.dim() < 5:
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
        keep = r.random() < 0.6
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
        if torch._debug_has_internal_overlap(self[x]) and overlaps_itself(self[x]):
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
        if size > 1 and not overlaps_itself(self[x]):
            n = self.random.randint(1, size - 1)
            a, b = self.random.randint(0, size - n), self.random.randint(0, size - n)
            target, source = (f"{x}.narrow({dim}, {start}, {n})" for start in (a, b))
            # With more elements, eager's own threads would race.
            if self[x].numel() < 2000 and self.random.random() < 0.3:
                self.execute(f"read(attempt(lambda: {target}.sub_({source}).clamp_(-9, 9)))")
            else:
                self.execute(f"{target}.copy_(-{source})")

    def index(self, x, dim, size):
        if self[x].numel() * 2 > MAX_ELEMENTS:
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
        if self[x].numel() // size * columns < MAX_ELEMENTS:
            transposed = self.random.random() < 0.5
            w = self.data([columns, size] if transposed else [size, columns], torch.float32)
            self.define(f"({x}.float().movedim({dim}, -1) @ {w}{'.T' * transposed}) % 7")

    def run(self, length):
        self.fresh()
        anywhere = [self.pointwise] * 4 + [self.update] * 2
        along = [self.view] * 5 + [self.reduce] * 2 + [self.shift, self.index, self.matmul]
        for _ in range(length):
            x, luck = self.pick(), self.random.random()
            if luck < 0.04:
                self.fresh()
            elif luck < 0.06:
                self.execute(f"read({x})")
            elif luck < 0.08:
                self.execute("sync()")
            elif self[x].dim() == 0:
                self.random.choice(anywhere)(x)
            else:
                dim = self.random.randrange(self[x].dim())
                self.random.choice(anywhere + along)(x, dim, self[x].shape[dim])
            # Dropping names is what lets values fuse away and buffers be reused.
            if len(self.names) > 2 and self.random.random() < 0.6:
                self.execute(f"del {self.names.pop(self.random.randrange(len(self.names) - 1))}")
        for name in self.names:
            self.execute(f"read({name})")


def overlaps_itself(tensor):
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    positions = torch.arange(size).as_strided(tensor.shape, tensor.stride())
    return positions.unique().numel() < tensor.numel()


def reads_of(lines, device):
    reads = []
    scope = new_scope(device, reads)
    for line in lines:
        exec(line, scope)
    return reads


def fault_in(lines, want=None):
    """Return how the device differs from eager, or None. Lines that eager refuses have no fault."""
    try:
        want = want or reads_of(lines, "cpu")
    except Exception:
        return None
    try:
        torch.testing.assert_close(reads_of(lines, "xla"), want, rtol=0, atol=0)
    except Exception as error:
        with contextlib.suppress(Exception):
            tarry.sync(wait=True)
        return f"{type(error).__name__}: {error}"
    return None


def shrink(lines, fails):
    """Drop runs of lines, and then single ones, for as long as the rest still fails."""
    size = max(len(lines) // 2, 1)
    while True:
        before = len(lines)
        for start in reversed(range(0, len(lines), size)):
            if fails(rest := lines[:start] + lines[start + size :]):
                lines = rest
        if size == 1 and len(lines) == before:
            return lines
        size = max(size // 2, 1)


def check_program(seed):
    program = Program(seed)
    program.run(length=5 + seed % 40)
    if fault := fault_in(program.lines, program.reads):
        lines = shrink(program.lines, fault_in)
        raise AssertionError("\n".join([f"Seed {seed}: {fault_in(lines) or fault}", *lines]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("--jit", nargs="+", default=list(C.JitMode.__members__))
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Tarry keeps recompiling")
    failures = 0
    for seed in range(args.first, args.end):
        for mode in args.jit:
            C.set_jit_mode(C.JitMode.__members__[mode])
            try:
                check_program(seed)
            except AssertionError as error:
                failures += 1
                print(f"TARRY_JIT={mode}", error, flush=True)
    print(f"{args.end - args.first} programs, {failures} failures")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
