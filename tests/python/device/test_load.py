"""Long runs, huge tensors and many threads. The full sizes are part of `make sweep`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same, run_python

import tarry

RESIDENT = """
import ctypes, sys, torch, tarry, warnings
from torch import nn
warnings.simplefilter("ignore")
def resident():
    tarry.sync(wait=True)
    ctypes.CDLL(None).malloc_trim(0)  # what malloc holds free is no leak
    return int(open("/proc/self/statm").read().split()[1])
warm_up, count = map(int, sys.argv[1:])
{setup}
for i in range(count):
    if i == warm_up:
        warm = resident()
    {step}
print(resident() / warm)
"""
NET = "net = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).to('xla')"
LOOPS = {
    "steps": (
        f"{NET}; optimizer = torch.optim.AdamW(net.parameters())",
        "net(torch.randn(4, 8).to('xla')).sum().backward(); optimizer.step(); net.zero_grad()",
    ),
    # The first shapes are too small to be compiled, so a large one loads LLVM beforehand.
    "shapes": (
        f"{NET}; [net(torch.ones(71, 71, 8).to('xla')).sum().item() for _ in range(2)]",
        "net(torch.ones(1 + i % 71, 1 + i // 71, 8).to('xla')).sum().item()",
    ),
    "ops": ("x = torch.zeros(100).to('xla')", "x = x + 1"),
}


@pytest.mark.parametrize(
    "loop,warm_up,count",
    [
        ("steps", 100, 1000),
        pytest.param("steps", 2000, 20_000, marks=pytest.mark.sweep),
        # The bounded caches take several thousand shapes to fill.
        pytest.param("shapes", 10_000, 20_000, marks=pytest.mark.sweep),
        pytest.param("ops", 100_000, 1_000_000, marks=pytest.mark.sweep),
    ],
)
def test_memory_stays_flat(loop, warm_up, count):
    setup, step = LOOPS[loop]
    result = run_python("-c", RESIDENT.format(setup=setup, step=step), str(warm_up), str(count))
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) < 1.05


def test_a_long_chain_without_a_sync(jit):
    x = torch.zeros(3).to("xla")
    for _ in range(40_000 if jit == "never" else 3000):
        x = x + 1
    assert x.tolist() == [40_000 if jit == "never" else 3000] * 3


@pytest.mark.sweep
def test_more_than_two_to_the_31_elements():
    count = 2**31 + 1024
    x = torch.zeros(count, dtype=torch.uint8, device="xla")
    far = torch.tensor([2**31 + 5, 3]).to("xla")
    x[far] = torch.tensor([7, 2], dtype=torch.uint8).to("xla")
    x[-3:] += 1
    tarry.sync()
    y = x.view(1024, -1).t() + 1
    got = [x[far], x[-4:], y[-1, -2:], y.amax(), x.argmax(), (x > 0).sum()]
    assert [each.tolist() for each in got] == [[7, 2], [0, 1, 1, 1], [1, 2], 8, 2**31 + 5, 5]


def test_eight_threads_share_the_device(jit):
    def work(seed, device):
        noise = torch.Generator().manual_seed(seed)
        w = torch.randn(8, 8, generator=noise).to(device).requires_grad_()
        for step in range(20):
            loss = (torch.randn(4, 8, generator=noise).to(device) @ w).tanh().square().sum()
            (grad,) = torch.autograd.grad(loss, w)
            w.data -= 0.01 * grad
            if step % 5 == seed % 5:
                loss.item()
        return w.detach().cpu()

    with ThreadPoolExecutor(8) as pool:
        got = list(pool.map(work, range(8), ["xla"] * 8))
    assert_same(got, [work(seed, "cpu") for seed in range(8)], rtol=1e-4, atol=1e-5)
