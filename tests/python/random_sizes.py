"""Compile random programs with two dynamic sizes, and compare each with eager at many sizes.

The values are small integers, so that results are exact in any order of summation.
"""

import argparse
import itertools
import random
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from compiled_models import Call, allows, assert_agrees, exported
from torch.export import Dim

import tarry_runtime

# Each takes `x` of rank 3 and gives another. `y` is an earlier value, and `k` a small number.
STEPS = """
    x.transpose(0, 1)
    x.transpose(1, 2)
    x.permute(2, 0, 1).contiguous()
    x.flatten(0, 1)[None]
    x.flatten(1)[..., None]
    x.reshape(x.shape[2], x.shape[0], x.shape[1])
    x.transpose(0, 1).reshape(x.shape)
    x.transpose(1, 2).reshape(x.shape)
    x.permute(2, 1, 0).reshape(x.shape[1], x.shape[2], x.shape[0])[:, :, :1]
    x.transpose(1, 2).flatten()[x.shape[1] - 1 :][None, :1, None]
    x[:, ::2]
    x[::{k}, :, ::2]
    x[:, -1:]
    x[:, : (x.shape[1] + 1) // 2]
    x[:, x.shape[1] // ({k} + 1) :].sum(1, keepdim=True) % 7
    x[:, : torch.sym_min(x.shape[1], 3 * {k})]
    x.flip(1)
    x.roll({k}, 1)
    x.roll(-(x.shape[1] // 2), 1)
    x.repeat(1, 2, 1)
    x.repeat_interleave(2, 0)
    x[:, :1].expand(-1, {y}.shape[1], -1)
    F.pad(x, (0, 0, {k}, 1))
    F.pad(x, (0, 0, 0, -x.shape[1] % (4 * {k})))
    torch.cat([x, -x[:, :1]], 1)
    torch.cat([x, x.amax(0, keepdim=True).expand({y}.shape[1], -1, -1)])
    (x + x.sum(1, keepdim=True)) % 7
    (x - x.amin((0, 2), keepdim=True)) % 7
    (x + {y}.sum()) % 7
    (x.mean(1, keepdim=True) * x.shape[1]).round() % 7 + x
    (x + x.shape[0] * x.shape[1]) % 7
    (x / x.shape[1] * x.shape[1]).round()
    (x + torch.arange(x.shape[1])[:, None]) % 7
    x.argmax(1, keepdim=True).float() % 7
    x.contiguous().cumsum(1) % 7
    x.contiguous().sort(2).values
    x.tril({k} - 2)
    x.triu(x.shape[0] - x.shape[1])
    x.diagonal(0, 0, 1)[None]
    (x[..., :8] @ x[..., :8].mT)[..., :50] % 7
    (x[:, :8].mT @ x[:, :8])[..., :50] % 7
    (x.sum(2, keepdim=True) % 7 * m.weight[0] @ m.weight) % 7
    F.embedding(x.sum(2).long() % 16, m.weight)
    x[:, torch.arange({y}.shape[0]) % x.shape[1]]
    x.gather(1, x.long() % x.shape[1])
    torch.zeros_like(x).scatter_add(1, x.long() % x.shape[1], x) % 7
    F.conv2d(x[:, None], m.weight[:1, :9].view(1, 1, 3, 3), None, {k}, 1)[:, 0] % 7
    F.max_pool2d(x, 3, 2, 1)
    F.avg_pool2d(x, 3, 1, 1, divisor_override=1) % 7
    F.interpolate(x, scale_factor=2.0)
    (x.softmax(1).sum(1, keepdim=True) * x).round()
    written(x, lambda z: z[:, :1].add_(1))
    written(x, lambda z: z[::2].copy_(z[::2].flip(1)))
    m.count.add_(x.sum() % 3) % 5 + x
""".strip().splitlines()
MOST_ELEMENTS = 300_000


def written(x, write):
    write(copy := x.clone())
    return copy


def program(r):
    lines = []
    for i in range(r.randint(2, 7)):
        step = r.choice(STEPS).strip().format(k=r.randint(1, 3), y=f"t{r.randint(0, i)}")
        lines.append(f"t{i + 1} = x = {step}")
    return "\n    ".join(
        ["def function(m, x):", "t0 = x", *lines, f"return x, t{r.randint(0, len(lines))}"]
    )


def module_of(source):
    exec(source, names := {"torch": torch, "F": F, "written": written})
    weight = torch.randint(-2, 3, (16, 16), generator=torch.Generator().manual_seed(0)).float()
    return Call(names["function"], weight=weight, count=torch.zeros(()))


def largest_value(source, x):
    """In elements. No value is computed, since one could fill the memory."""
    every = ", ".join(re.findall(r"(t\d+) =", source))
    module = module_of(re.sub(r"return .*", f"return {every}", source)).to("meta")
    return max(each.numel() for each in module(x.to("meta")))


def check(seed, keep=None):
    """Return how many sizes were compared, which is 0 if PyTorch cannot export the program."""
    r = random.Random(seed)
    source, width = program(r), r.choice([1, 3, 8, 20])
    most = r.choice([9, 24, 60, None]), r.choice([40, 64, 150, None])
    example = torch.ones(r.randint(2, 9), r.randint(10, 40), width)
    try:
        dynamic = [
            {d: Dim.DYNAMIC if n is None else Dim.DYNAMIC(max=n) for d, n in enumerate(most)}
        ]
        exportable = exported(module_of(source), example, dynamic=dynamic)
    except Exception:
        return 0
    sizes = [*itertools.product(range(1, 6), range(1, 18))]
    sizes += [(r.randint(1, most[0] or 40), r.randint(1, most[1] or 200)) for _ in range(80)]
    # Where two sizes cross, near those from which compiling starts.
    sizes += [(n + r.randint(-3, 3), n) for n in range(20, 56)]
    sizes += itertools.product([2, 8, 16, most[0] or 20], [16, 20, 32, most[1] or 64])
    compared, module, size = 0, module_of(source), None
    try:
        with tempfile.TemporaryDirectory() as folder:
            exportable.compile(path := Path(keep or folder) / f"{seed}.tarry")
            model = tarry_runtime.Model(path)
        for size in sizes:
            x = torch.randint(-3, 4, (*size, width)).float()
            if not allows(exportable, x):
                continue
            try:
                if largest_value(source, x) > MOST_ELEMENTS:
                    continue
                module_of(source)(x)
            except (ValueError, RuntimeError, IndexError):
                continue
            assert_agrees(model, module, x, rtol=0, atol=0)
            compared += 1
    except Exception as error:
        raise AssertionError(f"Seed {seed}, at {size} x {width}, of\n{source}\n{error}") from error
    return compared


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, help="the seed after the last")
    parser.add_argument("--keep", metavar="FOLDER", help="leave the compiled models there")
    args, counts, failures = parser.parse_args(), [], 0
    warnings.simplefilter("ignore")
    for seed in range(args.first, args.end):
        try:
            counts.append(check(seed, args.keep))
        except AssertionError as error:
            failures += 1
            print(error, flush=True)
    print(f"{sum(map(bool, counts))} programs at {sum(counts)} sizes, {failures} failures")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
