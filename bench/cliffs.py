"""Small programs of the kinds on which a compiler is easily far slower or larger than eager.

    cliffs.py [--module NAME] [CASE ...]

A case takes a device and returns `step(i)`. It falls short if its best steady step takes more than
1.25 times eager's time plus 0.3 ms, or its peak more than 1.5 times eager's memory plus 40 MB.
"""

import argparse
import ctypes
import importlib
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import tarry

Step = Callable[[int], Any]
Case = Callable[[str], Step]


def values(device: str, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.rand(*shape, dtype=dtype).to(device)


def indices(device: str, bound: int, *shape: int) -> torch.Tensor:
    return torch.randint(bound, shape).to(device)


def on_values(function: Callable[..., Any], *shapes: tuple[int, ...]) -> Case:
    def case(device: str) -> Step:
        operands = [values(device, *shape) for shape in shapes]
        return lambda i: function(*operands)

    return case


def cache_write(device: str) -> Step:
    cache, new = values(device, 16, 16, 2048, 64), values(device, 16, 16, 64)
    rows, positions = torch.arange(16).to(device), indices(device, 2048, 16)
    return lambda i: cache.__setitem__((rows, slice(None), positions), new)


def cache_read(device: str) -> Step:
    cache = values(device, 16, 16, 2048, 64)
    rows, positions = torch.arange(16).to(device), indices(device, 2048, 16)
    return lambda i: cache[rows, :, positions]


def rows_of_a_transpose(device: str) -> Step:
    table, new = values(device, 64, 500_000).t(), values(device, 256, 64)
    rows = indices(device, 500_000, 256)
    return lambda i: table.__setitem__(rows, new)


def bags_of_changing_size(device: str) -> Step:
    table, offsets = values(device, 2_000_000, 64), torch.arange(0, 1000, 10).to(device)
    return lambda i: F.embedding_bag(indices(device, 2_000_000, 1000 + i), table, offsets)


def long_bags(device: str) -> Step:
    table, bags = values(device, 100_000, 128), indices(device, 100_000, 2048, 100)
    return lambda i: F.embedding_bag(bags, table, mode="sum")


def scatter_mean(device: str) -> Step:
    nodes, messages = values(device, 10_000, 64), values(device, 100_000, 64)
    targets = indices(device, 10_000, 100_000, 1).expand(-1, 64)
    return lambda i: nodes.scatter_reduce(0, targets, messages, "mean", include_self=False)


def gradient_through_every_row(device: str) -> Step:
    x = values(device, 400, 32, 256).requires_grad_()
    return lambda i: torch.autograd.grad(sum(x[t].tanh().sum() for t in range(400)), x)


def replay_buffer(device: str) -> Step:
    """What is written decides an index, so the step can still fail after the write."""
    steps, new = values(device, 500_000, 64), values(device, 64)
    table = values(device, 64, 8)
    return lambda i: (steps[i].copy_(new), table[steps[indices(device, 500_000, 32)].argmax(1)])


def swap_rows(device: str) -> Step:
    table, new = values(device, 2, 250_000, 64)[1], values(device, 256, 64)
    rows = indices(device, 250_000, 256)
    return lambda i: (old := table[rows], table.index_add_(0, rows, new), old * table[rows])


def pass_messages(device: str) -> Step:
    nodes, weights = values(device, 10_000, 64), values(device, 100_000, 1)
    sources, targets = indices(device, 10_000, 2, 100_000)
    return lambda i: torch.zeros_like(nodes).index_add_(0, targets, nodes[sources] * weights)


def few_labels_of_many(device: str) -> Step:
    scores, labels = values(device, 512, 1000), (3 - torch.arange(1000)).clamp(-1).repeat(512, 1)
    labels = labels.to(device)
    return lambda i: F.multilabel_margin_loss(scores, labels)


CASES: dict[str, Case] = {
    "few_labels_of_many": few_labels_of_many,
    "cache_write": cache_write,
    "cache_read": cache_read,
    "rows_of_a_transpose": rows_of_a_transpose,
    "bags_of_changing_size": bags_of_changing_size,
    "long_bags": long_bags,
    "scatter_mean": scatter_mean,
    "gradient_through_every_row": gradient_through_every_row,
    "replay_buffer": replay_buffer,
    "swap_rows": swap_rows,
    "pass_messages": pass_messages,
    "randperm": lambda device: lambda i: torch.randperm(10**6, device=device),
    "randn": on_values(torch.randn_like, (2048, 2048)),
    "transpose": on_values(lambda x: x.t().contiguous(), (2048, 2048)),
    "roll": on_values(lambda x: x.roll(5), (2048, 2048)),
    "pdist": on_values(F.pdist, (1000, 128)),
    "grid_sample": on_values(F.grid_sample, (4, 32, 128, 128), (4, 128, 128, 2)),
    "overlap_add": on_values(
        lambda x, w: F.conv_transpose1d(x, w, stride=128), (2, 514, 300), (514, 1, 512)
    ),
}


def megabytes(field: str) -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) // 1024


class Cost(NamedTuple):
    ms: float  # the best steady step
    mb: int  # the growth of the peak

    def __str__(self) -> str:
        return f"{self.ms:8.2f} ms {self.mb:4} MB"


def is_within(ours: Cost, eager: Cost) -> bool:
    return ours.ms <= 1.25 * eager.ms + 0.3 and ours.mb <= 1.5 * eager.mb + 40


def measure(case: Case, device: str, steps: int = 8) -> Cost:
    step = case(device)
    tarry.sync(wait=True)
    # Neither side may start with freed memory to reuse.
    torch.xla.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before, seconds = megabytes("VmRSS"), []
    for i in range(steps):
        start = time.perf_counter()
        result = step(i)
        if device != "cpu":
            tarry.sync(wait=True)
        seconds.append(time.perf_counter() - start)
        del result
    return Cost(min(seconds[2:]) * 1e3, megabytes("VmHWM") - before)


def warm_up() -> None:
    """Load LLVM, which is no case's cost."""
    x = torch.ones(9).to("xla")
    for _ in range(3):
        x = x + 1
        tarry.sync()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--module", default="__main__", help="importable; defines CASES")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    warm_up()
    cases, short = importlib.import_module(args.module).CASES, []
    names = args.cases or list(cases)
    for name in names:
        eager, ours = measure(cases[name], "cpu"), measure(cases[name], "xla")
        print(f"{name:28} eager {eager}   xla {ours}")
        short += [name] * (not is_within(ours, eager))
    print(f"{len(names) - len(short)} of {len(names)} are within eager's cost", *short)
    return 1 if short else 0


if __name__ == "__main__":
    sys.exit(main())
