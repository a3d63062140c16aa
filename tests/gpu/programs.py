"""Programs that need a process of their own, for the stand-in and for a real card.

programs.py NAME [ARGUMENT ...]
"""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import tarry

sys.path.append(str(Path(__file__).parents[2] / "examples"))


def too_large_a_batch(values="real"):
    """Each of its activations takes most of the memory that the process may have."""
    limit = torch.accelerator.get_memory_info()[1]
    model = nn.Sequential(nn.Linear(1, 4096), nn.Tanh(), nn.Linear(4096, 4096)).to("xla")
    optimizer = torch.optim.AdamW(model.parameters())

    def step(rows):
        optimizer.zero_grad()
        model(torch.ones(rows, 1).to("xla")).square().mean().backward()
        optimizer.step()

    def state():
        return [
            each.detach().cpu()
            for each in (model[2].bias, *optimizer.state[model[2].bias].values())
        ]

    step(8)
    before = [each.clone() for each in state()]
    with pytest.raises(torch.OutOfMemoryError):
        step(limit // (4096 * 4) * 6 // 10)
    assert all(map(torch.equal, before, state())) or values != "real"
    step(8)
    assert not torch.equal(state()[0], before[0]) or values != "real"
    assert [each["step"] for each in optimizer.state.values()] == [2] * 4


def train_as_a_host(index, parallel):
    import train_gpus

    # NCCL lets ranks share a card only if it takes them for different hosts. They use loopback.
    os.environ.update(
        NCCL_HOSTID=f"host{index}",
        NCCL_NET="Socket",
        NCCL_NET_PLUGIN="none",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        NCCL_RAS_ENABLE="0",
    )
    train_gpus.train(index, parallel, steps=4)
    assert tarry.metrics.counter_value("PjrtDownloadBytes") < 10_000


def two_ranks_on_one_card(parallel):
    tarry.launch(train_as_a_host, (parallel,), nprocs=2)


def beside_cuda(values="real"):
    """Without PJRT_DEVICE."""

    def gradient(device, moves_the_loss=False):
        weight = torch.ones(4).to(device).requires_grad_()
        loss = (weight * weight).sum()
        (loss.cpu() if moves_the_loss else loss).backward()
        return weight.grad.tolist()

    assert gradient("cuda") == [2] * 4 or values != "real"
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert gradient("xla") == [2] * 4 and torch.accelerator.current_accelerator().type == "xla"
    assert (torch.ones(2).to("cuda").to("xla") + 1).to("cuda").tolist() == [2, 2]
    for moves_the_loss in (False, True):
        with pytest.raises(RuntimeError, match="PyTorch has one accelerator"):
            gradient("cuda", moves_the_loss)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
