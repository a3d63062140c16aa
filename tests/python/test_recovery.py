"""A failure costs the user nothing that eager would have kept."""

import _thread
import copy
import os
import threading

import pytest
import torch
import torch.nn.functional as F
from support import assert_same
from torch import nn

import tarry

OPTIMIZERS = {
    "momentum": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    "fused": lambda p: torch.optim.AdamW(p, 0.1, fused=True),
}


def train(net, optimizer, device, batches, zero_first, late):
    errors = []
    for batch in batches:
        try:
            if zero_first:
                optimizer.zero_grad()
            # Computed indices are checked only when the program runs.
            tokens, labels = (x.to(device) + 0 if late else x.to(device) for x in batch)
            F.cross_entropy(net(tokens), labels).backward()
            optimizer.step()
            if device == "xla":
                tarry.sync(wait=True)
            optimizer.zero_grad()
        except IndexError as error:
            errors.append(str(error))
    return errors


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("bad_step", [0, 3])
@pytest.mark.parametrize("bad", [0, 1], ids=["token", "label"])
@pytest.mark.parametrize("zero_first,late", [(False, True), (True, True), (True, False)])
def test_a_bad_batch_leaves_eagers_state(name, bad_step, bad, zero_first, late, jit):
    start = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    batches = [[torch.randint(9, (5,)), torch.randint(3, (5,))] for _ in range(6)]
    batches[bad_step][bad][2] = 77
    outcomes = []
    for device in ("cpu", "xla"):
        net = copy.deepcopy(start).to(device)
        optimizer = OPTIMIZERS[name](net.parameters())
        (error,) = train(net, optimizer, device, batches, zero_first, late)
        outcomes.append((error, [net.state_dict(), optimizer.state_dict()["state"]]))
    (eagers, want), (ours, got) = outcomes
    assert ours.startswith(eagers) and "test_recovery.py:" in ours
    assert_same(got, want, rtol=1e-3, atol=1e-4)


def test_an_optimizer_whose_first_step_failed_has_no_state(jit):
    net = nn.Embedding(3, 2).to("xla")
    optimizer = torch.optim.Adam(net.parameters())
    with pytest.raises(IndexError):
        net(torch.tensor([7]).to("xla") + 0).sum().backward()
        optimizer.step()
        tarry.sync(wait=True)
    assert optimizer.state_dict()["state"] == {}


def test_running_out_of_memory_leaves_the_device_usable(jit):
    x = torch.ones(3).to("xla")
    with pytest.raises(RuntimeError, match=r"(?i)out of memory|allocat"):
        huge = torch.arange(2**44, device="xla") * x[0]
        tarry.sync(wait=True)
    with pytest.raises(RuntimeError, match="has no value"):
        huge[0].item()
    assert (x + 1).tolist() == [2, 2, 2]


def test_ctrl_c_leaves_the_device_usable(jit, empty_caches, interruptible):
    x, steps = torch.zeros(64, 64).to("xla"), 0
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        while steps < 20_000:
            steps += 1
            x += torch.eye(64 + steps % 50, device="xla").roll(1, 0).sum(0)[:64].sin().ceil()
            tarry.sync()
    assert x.unique().item() in (steps - 1, steps)


def test_a_forked_child_is_refused_the_device():
    x = torch.ones(3).to("xla") + 1
    tarry.sync()
    if (child := os.fork()) == 0:
        try:
            x.sum().item()
        except RuntimeError as error:
            os._exit(7 if "spawn" in str(error) else 1)
        os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
