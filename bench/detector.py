"""What the dynamic-shape detector adds to a step of `mlp_train`, where overhead shows most.

One model takes short turns with and without a compiled region, so that drift hits both alike.
"""

import statistics
import time
from collections.abc import Callable

import torch
from workloads import WORKLOADS

import tarry

ROUNDS, STEPS = 400, 16


def seconds_per_step(step: Callable[[int], torch.Tensor]) -> float:
    start = time.perf_counter()
    for i in range(STEPS):
        step(i).cpu()
    return (time.perf_counter() - start) / STEPS


def main() -> None:
    torch.manual_seed(0)
    train = WORKLOADS["mlp_train"]("xla", lambda f: f)

    def plain(i: int) -> torch.Tensor:
        loss = train(i)
        tarry.sync()
        return loss

    watched = tarry.compile(train, full_graph=True, max_different_graphs=1)
    for warm_up in (plain, watched):
        seconds_per_step(warm_up)
    rounds = []
    for turn in range(ROUNDS):
        order = 1 if turn % 2 else -1
        rounds.append([seconds_per_step(step) for step in (plain, watched)[::order]][::order])
    without = statistics.median(a for a, _ in rounds)
    overhead = statistics.median(b / a for a, b in rounds) - 1
    print(
        f"The recompile detector, on a step of `mlp_train`: "
        f"{overhead:.1%} more than {without * 1e6:.0f} us"
    )


if __name__ == "__main__":
    main()
