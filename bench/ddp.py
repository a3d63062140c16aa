#!/usr/bin/env python3
"""Time DistributedDataParallel on two ranks: stock PyTorch on Gloo, and Tarry.

Each contender has two processes of its own, which share the cores equally. The contenders take
turns, one round each, and each step's loss is read inside the timed region. Stock PyTorch runs at
its best, as in race.py. The ratio is the median of the rounds' ratios.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Any

import contest
import torch
import torch.distributed as dist
from race import TOLERANCE
from torch.nn.parallel import DistributedDataParallel
from workloads import Training, bert_config, resnet18

RANKS, WARM_UP_STEPS = 2, 5
DEVICES = {"gloo": "cpu", "xla": "xla"}


def bert() -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """BERT-base masked LM, 4 x 128 tokens for each rank."""
    from transformers import BertForMaskedLM

    tokens = torch.randint(30522, (8, RANKS, 4, 128))
    return BertForMaskedLM(bert_config()), {"input_ids": tokens, "labels": tokens}


def resnet() -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """ResNet-18, 8 images of 128 x 128 for each rank."""
    images, labels = torch.randn(8, RANKS, 8, 3, 128, 128), torch.randint(100, (8, RANKS, 8))
    return resnet18(), {"pixel_values": images, "labels": labels}


WORKLOADS = {"bert": bert, "resnet": resnet}


def serve(backend: str, rank: int, name: str, folder: str, pipe: Connection) -> None:
    os.environ.update(TARRY_CACHE_DIR=folder, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(max(torch.get_num_threads() // RANKS, 1))
    if backend == "xla":
        import tarry  # noqa: F401
    else:
        contest.keep_freed_memory()
    dist.init_process_group(backend, f"file://{folder}/{backend}", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    (model, inputs), device = WORKLOADS[name](), DEVICES[backend]
    model = DistributedDataParallel(model.to(device).train(), gradient_as_bucket_view=True)
    step = Training(
        model,
        lambda *batch: model(**dict(zip(inputs, batch, strict=True))).loss,
        lambda i: [each[i % 8, rank] for each in inputs.values()],
    )
    while steps := pipe.recv():
        dist.barrier()
        start = time.perf_counter()
        losses = [step(i).item() for i in steps]
        pipe.send(((time.perf_counter() - start) / len(steps), losses[0]))
    dist.destroy_process_group()


class Contender:
    def __init__(self, backend: str, name: str, folder: str) -> None:
        self._pipes: list[Any] = []
        spawn = multiprocessing.get_context("spawn")
        for rank in range(RANKS):
            ours, theirs = spawn.Pipe()
            spawn.Process(target=serve, args=(backend, rank, name, folder, theirs)).start()
            self._pipes.append(ours)

    def run(self, steps: range) -> tuple[float, float]:
        """Return the slower rank's seconds for a step, and its first loss. No steps ends it."""
        for pipe in self._pipes:
            pipe.send(steps)
        replies = [pipe.recv() for pipe in self._pipes] if steps else [(0, 0)]
        return max(seconds for seconds, _ in replies), replies[0][1]


def race(name: str, rounds: int, steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        contenders = [Contender(backend, name, folder) for backend in DEVICES]
        for each in contenders:
            each.run(range(WARM_UP_STEPS))
        starts = range(WARM_UP_STEPS, WARM_UP_STEPS + rounds * steps, steps)
        results = [[each.run(range(at, at + steps)) for each in contenders] for at in starts]
        for each in contenders:
            each.run(range(0))
        for process in multiprocessing.active_children():
            process.join()
    (_, want), (_, got) = results[0]
    if abs(got - want) > TOLERANCE["results"] * abs(want):
        raise SystemExit(f"{name}: the loss is {got}, but stock PyTorch's is {want}")
    stock, ours = (statistics.median(row[i][0] for row in results) * 1e3 for i in range(2))
    ratios = [theirs[0] / tarrys[0] for theirs, tarrys in results]
    print(
        f"`{name}`: stock {stock:.0f} ms, Tarry {ours:.0f} ms, {statistics.median(ratios):.2f} "
        f"times as fast ({min(ratios):.2f} to {max(ratios):.2f}); losses {want:.4f} and {got:.4f}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"of: {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=1, help="in each round")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    for workload in arguments.workloads or WORKLOADS:
        race(workload, arguments.rounds, arguments.steps)
