"""`make test-compat` runs this with CPU_NUM_DEVICES=4, where `use_spmd` chooses PJRT."""

import copy
import functools
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import assert_same, count
from torch import nn

import tarry
import torch_xla
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla.distributed.fsdp.wrap import size_based_auto_wrap_policy
from torch_xla.experimental import distributed_checkpoint as xc
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

pytestmark = [
    pytest.mark.four_devices,
    pytest.mark.skipif(torch_xla.device_count() != 4, reason="needs four devices"),
]
spec_of = torch_xla._XLAC._get_xla_sharding_spec


@pytest.fixture(autouse=True)
def mesh():
    xr.use_spmd()
    return xs.Mesh(range(4), (2, 2), ("fsdp", "tensor"))


def test_shards_are_padded_replicated_and_loaded(mesh):
    host = torch.arange(10.0).view(5, 2)
    x = xs.mark_sharding(host.to("xla"), mesh, ("tensor", None))
    assert (
        x.sharding_spec == spec_of(x.clone()) == "{devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}"
    )
    shards = x.local_shards
    assert [(s.indices[0].start, s.replica_id) for s in shards] == [(0, 0), (3, 0), (0, 1), (3, 1)]
    assert shards[1].data.tolist() == [[6, 7], [8, 9], [0, 0]]
    for shard in shards:
        shard.data *= 2
    x.load_local_shards_(shards)
    assert_same(x + 1, 2 * host + 1)
    assert count("PjrtExecute") == 1


def test_the_loader_shards_each_key(mesh):
    specs = {"x": xs.ShardingSpec(mesh, ((0, 1), None)), "y": xs.ShardingSpec(mesh, (0,))}
    batch = {"x": torch.randn(8, 2), "y": torch.randn(8)}
    (loaded,) = pl.MpDeviceLoader([batch], torch_xla.device(), input_sharding=specs)
    assert spec_of(loaded["x"]) == "{devices=[4,1]0,1,2,3}"
    assert_same(loaded, batch)
    with pytest.raises(KeyError, match="'z'"):
        list(pl.MpDeviceLoader([{"z": batch["y"]}], torch_xla.device(), input_sharding=specs))


def mlp():
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 2))


@pytest.mark.parametrize("compiled", [False, True])
def test_fsdp_trains_to_eagers_weights(mesh, compiled):
    eager, policy = mlp(), functools.partial(size_based_auto_wrap_policy, min_num_params=50)
    model = SpmdFullyShardedDataParallel(copy.deepcopy(eager), mesh=mesh, auto_wrap_policy=policy)
    assert [type(layer) for layer in model.module] == [type(model), nn.Tanh, nn.Linear]
    forward = torch.compile(model, backend="openxla") if compiled else model
    for each, x in ((forward, torch.ones(4, 6).to("xla")), (eager, torch.ones(4, 6))):
        optimizer = torch.optim.SGD(each.parameters(), 0.1, momentum=0.5)
        for _ in range(2):
            each(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same(list(model.parameters()), list(eager.parameters()))
    assert spec_of(model[0].weight).startswith("{devices=[2,1,2]")


def test_checkpoints_have_a_chunk_for_each_tile_and_load_on_any_mesh(mesh, tmp_path):
    saved, resumed, plain = mlp().to("xla"), mlp().to("xla"), mlp()
    xs.mark_sharding(saved[0].weight, mesh, (0, 1))
    xs.mark_sharding(resumed[0].weight, xs.get_1d_mesh(), (None, 0))
    manager = xc.CheckpointManager(str(tmp_path), 2, max_to_keep=2, chkpt_on_preemption=False)
    assert [manager.save_async(step, saved.state_dict()) for step in range(5)] == [1, 0, 1, 0, 1]
    manager.join()
    manager = xc.CheckpointManager(str(tmp_path), 2, chkpt_on_preemption=False)
    assert manager.all_steps() == [2, 4]
    manager.restore(4, resumed.state_dict())
    dcp.load(plain.state_dict(), checkpoint_id=tmp_path / "4")
    assert_same([resumed.state_dict(), saved.state_dict()], [plain.state_dict()] * 2)
    assert spec_of(resumed[0].weight) == "{devices=[1,4]0,1,2,3}"
    stored = dcp.FileSystemReader(tmp_path / "4").read_metadata().state_dict_metadata
    assert len(stored["0.weight"].chunks) == 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(4), nn.Linear(4, 8)

    def forward(self, x):
        gate, value = self.mix(self.norm(x)).chunk(2, -1)
        return x + nn.functional.dropout(gate.sigmoid() * value, 0.2)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_layers_are_one_loop_each_way_at_any_depth(mesh, is_sharded):
    def gradients(apply, layers):
        torch.manual_seed(1)
        loss = apply(layers, torch.randn(6, 4).to("xla")).square().sum()
        return torch.autograd.grad(loss, list(layers.parameters()))

    products = []
    for depth in (6, 12):
        layers = nn.Sequential(*(Block() for _ in range(depth))).to("xla")
        for layer in layers if is_sharded else ():
            xs.mark_sharding(layer.mix.weight, mesh, (0, 1))
        rolled = gradients(scan_layers, layers)
        text = tarry.dump(rolled, "stablehlo")
        assert text.count("stablehlo.while") == 2 and " while(" in tarry.dump(rolled, "hlo")
        products.append(text.count("dot_general"))
        tarry.sync()
        assert_same(
            rolled,
            [each.cpu() for each in gradients(nn.Sequential.__call__, layers)],
            rtol=1e-4,
            atol=1e-4,
        )
    assert products[0] == products[1]


def test_a_scan_has_gradients_and_checks_its_indices():
    def run(device, indices):
        torch.manual_seed(1)
        table, xs_ = (torch.randn(size, 3).to(device).requires_grad_() for size in (5, 9))

        def body(carry, x):
            carry = (carry * 0.5 + table[x[0] + 0] * x[1]).tanh()
            return carry, carry.sum()

        last, ys = scan(body, torch.zeros(1, 3).to(device), (indices.to(device), xs_))
        return last, ys, torch.autograd.grad(last.sum() + ys.square().sum(), (table, xs_))

    indices = torch.randint(5, (9, 1))
    ours = run("xla", indices)
    assert tarry.dump(ours[2], "stablehlo").count("stablehlo.while") == 2
    assert_same(ours, run("cpu", indices))
    indices[4] = 5
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        run("xla", indices)[0].cpu()


def test_a_hybrid_mesh_keeps_each_hosts_devices_together(mesh):
    hybrid = xs.HybridMesh(ici_mesh_shape=(2, 1), dcn_mesh_shape=(1, 2), axis_names=("in", "out"))
    assert hybrid.get_logical_mesh().tolist() == [[0, 2], [1, 3]]
    assert xs.HybridMesh(ici_mesh_shape=(1, 4)).shape() == {0: 1, 1: 4}
    with pytest.raises(ValueError, match="global number of devices"):
        xs.HybridMesh(ici_mesh_shape=(2, 2), dcn_mesh_shape=(2, 1))


@pytest.mark.parametrize(
    "spec,tiles", [((0, 1), (2, 2)), (((1, 0), None), (4, 1)), ((None, 0), (1, 2))]
)
def test_under_manual_sharding_each_device_sees_only_its_shard(mesh, spec, tiles):
    def on_a_shard(shard, weight):
        shard = shard - shard.mean()
        shard[0] += shard.shape[1]
        return torch.cat([shard.softmax(1), shard.cumsum(0)]) * weight

    host, weight = torch.randn(8, 6), torch.randn(1)
    shard = xs.enable_manual_sharding(host.to("xla"), spec, mesh=mesh)
    assert (shard.shape, shard.device.type) == ((8 // tiles[0], 6 // tiles[1]), "xla")
    result = on_a_shard(shard, weight.to("xla"))
    with tarry.explain() as report:
        whole = xs.disable_manual_sharding(result, spec, (16, 6), mesh=mesh).global_tensor
        tarry.sync(wait=True)
    rows = [row.chunk(tiles[1], 1) for row in host.chunk(tiles[0])]
    assert_same(whole, torch.cat([torch.cat([on_a_shard(x, weight) for x in r], 1) for r in rows]))
    # Along an axis that the spec leaves out, the first device sends its shard to the others.
    assert ("all-" in str(report)) == (math.prod(tiles) < mesh.size())
    with pytest.raises(ValueError, match="do not make"):
        xs.disable_manual_sharding(result, spec, (8, 6), mesh=mesh)
