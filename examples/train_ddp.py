"""Train a small language model on two processes, with DistributedDataParallel.

    python examples/train_ddp.py
    torchrun --nnodes 2 --node-rank 0 --master-addr HOST examples/train_ddp.py

The ranks share each batch, so any number of them prints the same losses. The text is Python's own
reference manual, a byte at a time.
"""

import argparse
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tarry

BATCH, CONTEXT, BYTES = 240, 8, 256


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(BYTES, 32),
        nn.Flatten(),
        nn.Linear(CONTEXT * 32, 512),
        nn.LayerNorm(512),
        nn.GELU(),
        nn.Linear(512, BYTES),
    )


def batches(steps: int, rank: int, ranks: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield this rank's share of each batch: some bytes, and the one that follows them."""
    windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, CONTEXT + 1, 1)
    order = torch.Generator().manual_seed(0)
    for _ in range(steps):
        rows = windows[torch.randint(len(windows), (BATCH,), generator=order)[rank::ranks]]
        yield rows[:, :-1], rows[:, -1]


def report(step: int, loss: torch.Tensor) -> None:
    print(f"step {step}: loss {loss.item():.4f}", flush=True)


def train(index: int, steps: int) -> None:
    dist.init_process_group("xla")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = DistributedDataParallel(network().to("xla"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step, (context, following) in enumerate(tarry.DeviceLoader(batches(steps, rank, ranks)), 1):
        loss = F.cross_entropy(model(context), following)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
        if rank == 0 and step % 20 == 0:
            tarry.add_step_closure(report, (step, mean))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=2, help="ignored under torchrun")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    tarry.launch(train, (arguments.steps,), arguments.processes)
