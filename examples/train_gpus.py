"""Trains a small Llama with one process for each GPU, beside eager PyTorch on the CPU.

    PJRT_DEVICE=CUDA python examples/train_gpus.py --parallel fsdp   # or ddp, or mesh
    PJRT_DEVICE=CUDA torchrun --nnodes 2 --nproc-per-node 8 ... examples/train_gpus.py

The ranks share each batch, so any number of them gives the losses of one device.
"""

import argparse

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from train_sharded import shard_model, small_llama

import tarry

PARALLEL = ("ddp", "fsdp", "mesh")
ROWS, LENGTH = 16, 32


class Training:
    """One rank's part of it. `step` takes that rank's rows, and gives the whole batch's loss."""

    def __init__(self, parallel: str | None) -> None:
        self.parallel, self.model = parallel, small_llama().to("xla" if parallel else "cpu")
        if parallel == "ddp":
            self.model = DistributedDataParallel(self.model)
        elif parallel == "fsdp":
            for module in (*self.model.model.layers, self.model):
                fully_shard(module)
        elif parallel == "mesh":
            self.mesh = tarry.Mesh({"data": dist.get_world_size(), "model": 1})
            shard_model(self.model, self.mesh, "fsdp")
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def step(self, tokens: Tensor) -> float:
        if self.parallel == "mesh":
            tokens = tarry.from_local(tokens, self.mesh, ("data", None))
        elif self.parallel:
            tokens = tokens.to("xla")
        loss = self.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        if self.parallel in ("ddp", "fsdp"):
            dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def train(index: int, parallel: str, steps: int) -> None:
    dist.init_process_group("xla")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    ours, eagers = Training(parallel), Training(None)
    for i, tokens in enumerate(torch.randint(64, (steps, ROWS, LENGTH))):
        loss = ours.step(tokens.chunk(ranks)[rank])
        if rank == 0:
            alone = eagers.step(tokens)
            print(f"step {i}: loss {loss:.5f} on {ranks} ranks, {alone:.5f} in eager", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parallel", type=str.lower, choices=PARALLEL, default="ddp")
    parser.add_argument("--processes", type=int, help="by default, one for each GPU")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    tarry.launch(train, (options.parallel, options.steps), options.processes)
