"""What Tarry costs besides arithmetic, as ratios: a compiled call, and a long run with no sync."""

import statistics
import time
from collections.abc import Callable

import torch

import tarry


def seconds(work: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def cached_call() -> None:
    x = torch.randn(16)
    ours = torch.compile(lambda x: (x.sin() * 2).add(1), backend="tarry")
    theirs = torch.compile(lambda x: (x.sin() * 2).add(1))
    ours(x), theirs(x)
    rounds = [(seconds(lambda: ours(x), 200), seconds(lambda: theirs(x), 200)) for _ in range(200)]
    ratio = statistics.median(a / b for a, b in rounds)
    microseconds = statistics.median(a for a, _ in rounds) * 1e6
    print(
        f"A cached compiled call of three ops: {microseconds:.1f} us, {ratio:.2f} times Inductor's"
    )


def chain(count: int) -> None:
    x = torch.zeros(100).to("xla")
    for _ in range(count):
        x = x + 1
    tarry.sync(wait=True)


def long_runs() -> None:
    # By then a full tape has come twice, and has been compiled.
    chain(100_000)
    short, long = (seconds(lambda count=count: chain(count), 1) for count in (10_000, 100_000))
    print(f"100,000 ops with no sync: {long:.2f} s, {long / short:.1f} times as long as 10,000")


if __name__ == "__main__":
    cached_call()
    long_runs()
