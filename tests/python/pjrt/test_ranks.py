"""A GPU's programs, on one process and on several, with the values of jaxlib's CPU client."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import distributed_cases
import pytest
import train_gpus
from pjrt import collective_cases, jaxlib_plugin, mesh_cases
from ranks import assert_passed, outcomes_of, together
from support import run_python

pytest.importorskip("jaxlib")
# Where the devices run a collective, a failure after it costs the whole step.
GLOOS = [name for name in distributed_cases.CASES if name != "a_failed_step_repeats_no_collective"]
SAMPLE = ["reductions", "the_order_holds_when_graphs_differ", "a_silent_rank_times_out"]


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    return jaxlib_plugin.environment(tmp_path_factory.mktemp("plugin"))


@pytest.mark.patches("planners_see_shards", "loaded_shards_go_back")
@pytest.mark.parametrize(
    "module,names",
    [
        (collective_cases, collective_cases.CASES),
        (mesh_cases, mesh_cases.CASES),
        (distributed_cases, SAMPLE),
        pytest.param(distributed_cases, GLOOS, marks=pytest.mark.sweep),
    ],
    ids=["collectives", "mesh", "gloos_sample", "all_of_gloos"],
)
def test_on_two_ranks(module, names, plugin, tmp_path):
    outcomes = outcomes_of(module.__file__, tmp_path, *names, **plugin)
    for name in names:
        assert_passed(name, *outcomes)


@pytest.mark.parametrize(
    "chosen", ["padding or equal_indices or 517", pytest.param("", marks=pytest.mark.sweep)]
)
def test_a_cards_own_tests(chosen, plugin):
    """Only a GPU's programs have what they test, and here cuDNN's part is played by JAX."""
    card = Path(__file__).parents[2] / "gpu" / "card"
    files = [card / "test_attention.py", card / "test_values.py"]
    run = run_python("-m", "pytest", "-q", "-k", chosen, *files, **plugin)
    assert run.returncode == 0, run.stdout


def on_bare_ranks(script, plugin, folder, count=2):
    """Return what each prints. They have no launcher to end one when another fails."""
    start = f"""
        import datetime, os, sys, time
        os.environ.update(WORLD_SIZE="{count}", LOCAL_RANK=sys.argv[1])
        import torch, tarry, torch.distributed as dist
        rank = int(sys.argv[1])
        dist.init_process_group(
            "xla", "file://{folder}/store", datetime.timedelta(seconds=15), {count}, rank
        )
        weight = torch.ones(4).to("xla")
        def attempt():
            try:
                tarry.sync(wait=True)
            except RuntimeError as error:
                print(error)
    """
    code = textwrap.dedent(start) + textwrap.dedent(script)
    ended = together(*(["-c", code, str(rank)] for rank in range(count)), **plugin)
    assert ended[0][2] == 0, ended[0][1]
    return [printed for printed, *_ in ended]


@pytest.mark.parametrize(
    "change,words",
    [
        ("weight.mul_(2) if rank else weight.add_(2)", "the sharded program"),
        ("weight.add_(torch.full((4,), rank).to('xla'))", "whole tensors, numbers and seeds"),
        pytest.param(
            "torch.manual_seed(rank); weight.normal_()",
            "numbers and seeds",
            marks=pytest.mark.sweep,
        ),
    ],
    ids=["programs", "inputs", "seeds"],
)
def test_ranks_that_disagree_on_a_mesh_both_raise(change, words, plugin, tmp_path):
    script = f"""
        tarry.shard(weight, tarry.Mesh({{"x": 2}}), ("x",))
        {change}
        attempt()
    """
    for printed in on_bare_ranks(script, plugin, tmp_path):
        assert "The ranks disagree" in printed and words in printed


@pytest.mark.parametrize(
    "use",
    [
        "weight.add_(wrong.sum())",
        pytest.param("wrong.cpu()", marks=pytest.mark.sweep),
        pytest.param("weight.add_(tarry.shard(wrong, mesh, ('model',)))", marks=pytest.mark.sweep),
    ],
    ids=["computed_on", "read", "cut_another_way"],
)
def test_copies_of_a_shard_that_differ_raise_on_every_rank(use, plugin, tmp_path):
    script = f"""
        mesh = tarry.Mesh({{"data": 2, "model": 2}})
        def fed(number, axis):
            return tarry.from_local(torch.full((2,), float(number)), mesh, (axis,))
        weight.copy_(fed(rank // 2, "data") + fed(10 * (rank % 2), "model"))
        print(weight.tolist())
        wrong = fed([0, 0, 1, 2][rank], "data")
        try:
            {use}
            tarry.sync(wait=True)
        except RuntimeError as error:
            print(error)
    """
    for printed in on_bare_ranks(script, plugin, tmp_path, 4):
        assert "[0.0, 0.0, 11.0, 11.0]" in printed
        assert re.search("disagree: rank [23] runs it on its copy of a shard .* rank [23]", printed)


@pytest.mark.sweep
def test_a_checkpoint_resumes_where_ranks_hold_copies_of_shards(plugin, tmp_path):
    script = f"""
        import torch.distributed.checkpoint as dcp
        mesh = tarry.Mesh({{"data": 2, "model": 2}})
        saved = tarry.shard(torch.arange(5.0).to("xla"), mesh, ("data",)).add_(1)
        dcp.save({{"weight": saved}}, checkpoint_id="{tmp_path}/checkpoint")
        loaded = tarry.shard(torch.zeros(5).to("xla"), mesh, ("model",))
        dcp.load({{"weight": loaded}}, checkpoint_id="{tmp_path}/checkpoint")
        print([(loaded * scale).tolist() for scale in (1, 2)])
    """
    for printed in on_bare_ranks(script, plugin, tmp_path, 4):
        assert printed.endswith("[[1.0, 2.0, 3.0, 4.0, 5.0], [2.0, 4.0, 6.0, 8.0, 10.0]]\n")


def test_when_a_rank_dies_between_steps_the_other_keeps_its_weights(plugin, tmp_path):
    script = """
        for step in range(2):
            if rank == step == 1:
                os.kill(os.getpid(), 9)
            dist.all_reduce(weight)
            attempt()
        print(weight.tolist())
    """
    printed, _ = on_bare_ranks(script, plugin, tmp_path)
    assert "Timed out after 15000 ms, waiting for rank 1" in printed
    assert printed.endswith("[2.0, 2.0, 2.0, 2.0]\n")


@pytest.mark.sweep
def test_a_rank_that_stops_within_the_others_program_does_not_hang_it(plugin, tmp_path):
    script = """
        for _ in range(2 - rank):
            dist.all_reduce(weight)
        attempt()
        time.sleep(20 * rank)
        weight = torch.ones(4).to("xla") * 2
        attempt()
    """
    printed, _ = on_bare_ranks(script, plugin, tmp_path)
    assert "Timed out at or after c10d::all_reduce" in printed
    assert "cannot be used any more" in printed


@pytest.mark.sweep
def test_groups_of_two_among_four_ranks(plugin, tmp_path):
    script = """
        mesh = torch.distributed.device_mesh.init_device_mesh("xla", (2, 2))
        weight *= 10**rank
        for dim in range(2):
            dist.all_reduce(weight[dim : 2], group=mesh.get_group(dim))
        weight = weight * 1
        print(weight[:2].tolist(), tarry.metrics.counter_value("PjrtExecute"))
    """
    printed = on_bare_ranks(script, plugin, tmp_path, 4)
    last_lines = [each.splitlines()[-1] for each in printed]
    assert last_lines == [f"[{first}.0, 1111.0] 1" for first in (101, 1010, 101, 1010)]


def assert_has_eagers_losses(printed, steps):
    pairs = re.findall(r"loss (\S+) on 2 ranks, (\S+) in eager", printed)
    assert len(pairs) == steps, printed
    assert all(float(ours) == pytest.approx(float(eagers), abs=1e-4) for ours, eagers in pairs)


@pytest.mark.sweep
def test_the_example(plugin):
    run = run_python(train_gpus.__file__, "--processes", 2, "--parallel", "FSDP", **plugin)
    assert_has_eagers_losses(run.stdout + run.stderr, 5)


# Two network namespaces with a cable between them, all inside one that reaches nothing else.
TWO_HOSTS = """
    set -e
    mount -t tmpfs none /run
    ip link add name host0 type veth peer name host1
    for i in 0 1; do
      ip netns add host$i
      ip link set host$i netns host$i
      ip -n host$i address add 192.0.2.$((i + 1))/24 dev host$i
      ip -n host$i link set host$i up
      ip -n host$i link set lo up
    done
    for i in 0 1; do
      GLOO_SOCKET_IFNAME=host$i NCCL_HOSTID=host$i ip netns exec host$i "$0" \\
        -m torch.distributed.run --nnodes 2 --node-rank $i --master-addr 192.0.2.1 "$@" &
      launchers+=($!)
    done
    # By id, since `wait -n` may find no job left when both end at once.
    for launcher in "${launchers[@]}"; do wait "$launcher"; done
"""


@pytest.mark.sweep
@pytest.mark.parametrize("parallel", train_gpus.PARALLEL)
def test_two_hosts_under_torchrun(parallel, plugin):
    unshare = ["unshare", "--map-root-user", "--net", "--mount"]
    if not shutil.which("ip") or subprocess.run([*unshare, "true"]).returncode != 0:
        pytest.skip("network namespaces cannot be made here")
    example = [train_gpus.__file__, "--parallel", parallel, "--steps", "3"]
    command = [*unshare, "bash", "-c", TWO_HOSTS, sys.executable, *example]
    run = subprocess.run(
        command, env=os.environ | plugin, capture_output=True, text=True, timeout=600
    )
    assert run.returncode == 0, run.stderr
    assert_has_eagers_losses(run.stdout, 3)
