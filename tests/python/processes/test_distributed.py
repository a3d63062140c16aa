import datetime
import os
import re
import socket
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import train_ddp
from distributed_cases import CASES
from ranks import assert_passed, outcomes_of, together
from support import run_python

import tarry

STEPS = 20


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return outcomes_of("distributed_cases.py", tmp_path_factory.mktemp("ranks"))


@pytest.mark.patches(
    "default_group_takes_host_tensors",
    "monitored_barrier_takes_our_groups",
    "mesh_makes_groups",
    "dtensor_shards",
)
@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(name, two_ranks):
    assert_passed(name, *two_ranks)


def assert_is_one_processes_loss(printed):
    model = train_ddp.network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for context, following in train_ddp.batches(STEPS, 0, 1):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(context), following)).backward()
        optimizer.step()
    (got,) = re.findall(rf"step {STEPS}: loss (\S+)", printed)
    assert float(got) == pytest.approx(loss.item(), abs=2e-4)


def test_the_example_trains_on_two_processes():
    run = run_python(train_ddp.__file__, f"--steps={STEPS}")
    assert (run.returncode, run.stderr) == (0, "")
    assert_is_one_processes_loss(run.stdout)


def test_torchrun_joins_two_nodes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [train_ddp.__file__, f"--steps={STEPS}"]
    first, second = together(
        *(["-m", "torch.distributed.run", f"--node-rank={n}", *options, *script] for n in (0, 1))
    )
    assert (first[2], second[2]) == (0, 0), first[1] + second[1]
    assert_is_one_processes_loss(first[0])


RANK = """
import datetime, os, sys, time, torch, torch.distributed as dist, tarry
rank, limit = int(sys.argv[1]), datetime.timedelta(seconds=60)
dist.init_process_group(init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2, timeout=limit)
weight = torch.ones(4, device="xla")
"""


def on_bare_ranks(script, folder):
    return together(*(["-c", RANK + script, str(rank), str(folder / "store")] for rank in (0, 1)))


def test_when_a_rank_dies_the_other_raises_and_keeps_its_weights(tmp_path):
    script = """
for step in range(5):
    if rank == 1 and step == 3:
        os.kill(os.getpid(), 9)
    dist.all_reduce(gradient := torch.ones_like(weight))
    weight += gradient
    start = time.monotonic()
    try:
        tarry.sync(wait=True)
    except RuntimeError as error:
        print(step, weight.tolist(), time.monotonic() - start < 30, error)
        break
"""
    (printed, errors, status), (_, _, killed) = on_bare_ranks(script, tmp_path)
    assert (status, killed) == (0, -9), errors
    assert printed.startswith("3 [7.0, 7.0, 7.0, 7.0] True c10d::all_reduce failed: ")


def test_a_rank_that_reads_nothing_still_takes_part_before_it_exits(tmp_path):
    script = "dist.all_reduce(weight)\nif rank == 0: print(weight.tolist())"
    (printed, errors, status), (_, _, other) = on_bare_ranks(script, tmp_path)
    assert (printed, status, other) == ("[2.0, 2.0, 2.0, 2.0]\n", 0, 0), errors


def fail_or_wait(index, message):
    if index == 1:
        raise ValueError(message)
    time.sleep(600)


def test_launch_raises_a_ranks_error_and_ends_the_others():
    before = dict(os.environ)
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="ValueError: no data"):
        tarry.launch(fail_or_wait, ("no data",), nprocs=2)
    assert dict(os.environ) == before


def test_a_single_process_is_the_callers():
    seen = []

    def alone(index):
        dist.init_process_group("xla")
        dist.all_reduce(x := torch.ones(2, device="xla"))
        seen.append((index, dist.get_world_size(), "c10d::all_reduce" in tarry.dump(x), x.tolist()))
        dist.destroy_process_group()

    tarry.launch(alone)
    assert seen == [(0, 1, True, [1, 1])]


@pytest.mark.patches("rank_zero_hosts_other_ports")
def test_a_script_may_choose_its_own_port():
    def alone(index):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            os.environ["MASTER_PORT"] = str(probe.getsockname()[1])
        dist.init_process_group(timeout=datetime.timedelta(seconds=20))
        dist.broadcast_object_list(names := ["only"])
        dist.destroy_process_group()
        seen.extend(names)

    seen, before = [], dict(os.environ)
    tarry.launch(alone)
    assert (seen, dict(os.environ)) == (["only"], before)


@pytest.mark.parametrize("count", [0, -1, 1.5, "2"])
def test_a_bad_process_count_is_refused(count):
    with pytest.raises(ValueError, match="nprocs"):
        tarry.launch(print, nprocs=count)


@pytest.mark.sweep
@pytest.mark.parametrize("setting", [{"TARRY_ASYNC": "1"}, {"TARRY_BACKEND": "pjrt"}], ids=str)
def test_two_ranks_on_the_other_backends(setting, tmp_path):
    outcomes = outcomes_of("distributed_cases.py", tmp_path, **setting)
    for name in CASES:
        assert_passed(name, *outcomes)
