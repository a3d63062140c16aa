"""A step that runs out of memory, at any point, leaves every tensor that existed a value.

The test runs this file in a child process, which lowers its own limit on address space.
"""

import copy
import itertools
import resource
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import ON_XLA, run_python
from torch import nn

import tarry

MEGABYTES_LEFT = (2, 20, 40, 64, 90, 150, 600)


@contextmanager
def memory_left(megabytes):
    tarry.sync(wait=True)
    torch.accelerator.empty_cache()
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (megabytes << 20), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def succeeds(step, megabytes):
    try:
        with memory_left(megabytes):
            step()
            tarry.sync(wait=True)
    except (RuntimeError, MemoryError):
        return False
    return True


def warm_up(step):
    for _ in range(3):
        step()
        tarry.sync(wait=True)


def training_keeps_its_state():
    """Batch norm updates its statistics long before the step's last allocation."""
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 64, 1), nn.BatchNorm2d(64)
    ).to("xla")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.0)
    x = torch.randn(4, 3, 192, 192)

    def step():
        optimizer.zero_grad()
        model(x.to("xla")).square().mean().backward()
        optimizer.step()

    def state():
        return {name: value.cpu() for name, value in model.state_dict().items()}

    warm_up(step)
    means = copy.deepcopy(model[0]).cpu()(x).mean((0, 2, 3))
    for megabytes in MEGABYTES_LEFT:
        before = state()
        yield succeeds(step, megabytes)
        after = state()
        moments = [value for each in optimizer.state.values() for value in each.values()]
        assert all(value.cpu().isfinite().all() for value in [*after.values(), *moments])
        assert torch.equal(after["2.weight"], before["2.weight"])
        old, new = before["1.running_mean"], after["1.running_mean"]
        assert torch.equal(new, old) or torch.allclose(new, old.lerp(means, 0.1), atol=1e-5)


def value_of(uniform):
    least, greatest = uniform.cpu().aminmax()
    assert least == greatest
    return least.item()


def a_large_update_is_whole_or_not_made(later):
    total = torch.zeros(1, 4, 512, 512).to("xla")
    results = []

    def step():
        total.add_(1)
        results[:] = [later(total).sum()]

    warm_up(step)
    for megabytes in MEGABYTES_LEFT:
        before = value_of(total)
        finished = succeeds(step, megabytes)
        assert value_of(total) in ([before + 1] if finished else [before, before + 1])
        yield finished


def main():
    weights = torch.randn(64, 4, 1, 1).to("xla")
    for outcomes in (
        training_keeps_its_state(),
        a_large_update_is_whole_or_not_made(lambda x: F.conv2d(x, weights)),
        a_large_update_is_whole_or_not_made(
            lambda x: F.max_pool2d(x.expand(6, -1, -1, -1), 2, 1, 0, 2)
        ),
    ):
        print(*map(int, outcomes))


@pytest.mark.skipif(ON_XLA, reason="a plugin has an allocator of its own")
def test_no_tensor_is_lost_at_any_limit():
    run = run_python("-m", "device.test_out_of_memory", TARRY_JIT="always", MALLOC_ARENA_MAX="1")
    assert run.returncode == 0, run.stderr
    lines = [line.split() for line in run.stdout.splitlines()]
    assert [(line[0], line[-1]) for line in lines] == [("0", "1")] * 3, lines


IN_A_CGROUP = """
import torch, tarry
print(torch.get_num_threads(), *torch.accelerator.get_memory_info())
kept = torch.ones(2**20, device="xla")
try:
    print(torch.ones(2**28, device="xla").cpu().sum())
except torch.OutOfMemoryError:
    print(int(kept.sum()))
"""


@pytest.mark.skipif(ON_XLA, reason="a plugin has an allocator of its own")
def test_a_cgroups_limits_are_kept(tmp_path):
    """The child sees made-up files in place of the system's, and no real limit is set."""
    hide = f"mount --bind {shlex.quote(str(tmp_path))} /sys/fs/cgroup"
    in_private = ["unshare", "--mount", "--map-root-user", "sh", "-c"]
    if subprocess.run([*in_private, hide], capture_output=True).returncode != 0:
        pytest.skip("this user cannot have mounts of its own")
    if Path("/proc/swaps").read_text().count("\n") > 1:
        pytest.skip("with swap, passing the limit kills nothing")
    files = {"memory.max": 2**29, "memory.current": 2**28, "cpu.max": "50000 100000"}
    for folder, (name, text) in itertools.product((".", "memory", "cpu"), files.items()):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / name).write_text(f"{text}\n")
    unset = "unset OMP_NUM_THREADS MKL_NUM_THREADS"
    script = f"{hide} && {unset} && {shlex.join([sys.executable, '-c', IN_A_CGROUP])}"
    run = subprocess.run([*in_private, script], capture_output=True, text=True)
    assert run.stdout.split() == [*map(str, (1, 2**28, 2**29, 2**20))], run.stderr


if __name__ == "__main__":
    main()
