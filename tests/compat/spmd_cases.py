"""What two processes do under SPMD in test_spmd_processes.py."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import Cases
from support import assert_same

import tarry
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla.experimental import distributed_checkpoint as xc

CASES = Cases()
WHOLE = torch.arange(12.0).reshape(4, 3)


def sharded(host, spec):
    return xs.mark_sharding(host.to("xla"), xs.get_1d_mesh("x"), spec)


@CASES.add
def the_processes_are_one_replica(rank):
    assert (xr.world_size(), xr.process_count(), xr.global_runtime_device_count()) == (1, 2, 2)
    assert (xr.process_index(), xm.is_master_ordinal(local=False)) == (rank, rank == 0)
    assert_same(xm.all_reduce("sum", sharded(WHOLE, ("x", None)) * 2), WHOLE * 2)


@CASES.add
def a_loader_joins_the_minibatches(rank):
    spec = xs.ShardingSpec(xs.get_1d_mesh("x"), ("x", None), minibatch=True)
    batches = [{"x": WHOLE.chunk(2)[rank] + i} for i in range(2)]
    loader = pl.MpDeviceLoader(batches, torch_xla.device(), input_sharding={"x": spec})
    assert_same([batch["x"].cumsum(0) for batch in loader], [(WHOLE + i).cumsum(0) for i in (0, 1)])


@CASES.add
def each_has_its_own_shard(rank):
    x = sharded(WHOLE, (None, "x"))
    (shard,) = x.local_shards
    assert_same(shard.unpadded_data, WHOLE.chunk(2, 1)[rank])
    shard.data.neg_()
    x.load_local_shards_([shard])
    assert_same(x + 1, 1 - WHOLE)


@CASES.add
def manual_sharding_spans_them(rank):
    mesh = xs.HybridMesh(ici_mesh_shape=(1,), dcn_mesh_shape=(2,))
    shard = xs.enable_manual_sharding(WHOLE.to("xla"), (0, None), mesh=mesh)
    whole = xs.disable_manual_sharding(shard.cumsum(0), (0, None), (4, 3), mesh=mesh)
    assert_same(whole.global_tensor, torch.cat([half.cumsum(0) for half in WHOLE.chunk(2)]))


@CASES.add
def the_master_saves_whole_tensors(rank):
    xm.save({"x": sharded(WHOLE, ("x", None)).global_tensor + 1}, file := Path(sys.argv[1]) / "x")
    xm.rendezvous("saved")
    assert_same(torch.load(file), {"x": WHOLE + 1})


@CASES.add
def shards_are_not_saved_without_a_process_group(rank):
    state = {"x": sharded(WHOLE, ("x", None))}
    with pytest.raises(dcp.CheckpointException, match="init_process_group"):
        dcp.save(state, checkpoint_id=Path(sys.argv[1]) / "lone", planner=xc.SPMDSavePlanner())
    with pytest.raises(RuntimeError, match="init_process_group"):
        xc.CheckpointManager(sys.argv[1], 1)


@CASES.add
def a_manager_saves_together_when_one_is_preempted(rank):
    dist.init_process_group("gloo")
    folder = Path(sys.argv[1]) / "steps"
    manager = xc.CheckpointManager(str(folder), 2, max_to_keep=2)
    state = {"x": sharded(WHOLE, ("x", None)).global_tensor, "count": torch.zeros(()).to("xla")}
    for step in range(4):
        for each in state.values():
            each += 1
        if step == 3 and rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        assert (manager.save_async if step else manager.save)(step, state) == (step != 1)
    manager.join()
    assert manager.all_steps() == sorted(int(each.name) for each in folder.iterdir()) == [2, 3]
    resumed = {"x": sharded(WHOLE * 0, (None, "x")), "count": torch.zeros(()).to("xla")}
    manager.restore(2, resumed)
    assert_same([resumed["x"] + 0, resumed["count"]], [WHOLE + 3, torch.tensor(3.0)])


def main(rank):
    xr.use_spmd()
    CASES.run(rank, lambda: xm.rendezvous("next"))


if __name__ == "__main__":
    tarry.launch(main, nprocs=2)
