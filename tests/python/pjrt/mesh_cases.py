"""What two ranks do on one mesh in test_ranks.py. The oracle is one process, on the CPU."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import Cases
from support import assert_same, clear_metrics, count
from torch import nn

import tarry

CASES = Cases()


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def line(devices=None):
    return tarry.Mesh({"x": 2}, devices)


@CASES.add
def a_sharded_tensor_is_computed_on_and_gathered(rank):
    for shape, spec in [((6, 4), ("x", None)), ((3, 5), (None, "x")), ((1, 3), ("x", None))]:
        for mesh in (line(), line([1, 0])):
            host = seeded(*shape)
            x = tarry.shard(host.to("xla"), mesh, spec)
            assert_same([x.mul_(2), x.T @ x], [host.mul_(2), host.T @ host])
            assert_same(x[:, rank], host[:, rank])


@CASES.add
def each_rank_feeds_only_its_own_rows(rank):
    host = seeded(8, 3)
    for mesh, own in ((line(), rank), (line([1, 0]), 1 - rank)):
        x = tarry.from_local(host.chunk(2)[own], mesh, ("x", None))
        assert_same([x.cumsum(0), x], [host.cumsum(0), host])
    assert_same(tarry.from_local(host, line(), (None, None)) + 1, host + 1)


@CASES.add
def values_of_one_device_and_host_calls_join_in(rank):
    host = seeded(4, 4)
    scale = torch.arange(4.0, device="xla") + 1
    tarry.sync()
    x = tarry.shard(host.to("xla"), line(), ("x", None)) * scale
    assert_same(torch.linalg.inv(x) + x, torch.linalg.inv(want := host * scale.cpu()) + want)


@CASES.add
def a_process_group_reduces_what_a_mesh_computed(rank):
    total = tarry.shard(seeded(4).to("xla"), line(), ("x",)).sum()
    dist.all_reduce(total)
    assert_same(total, 2 * seeded(4).sum())


@CASES.add
def a_bad_index_raises_on_every_rank_and_loses_nothing(rank):
    table = tarry.shard(seeded(4, 2).to("xla"), line(), ("x", None)).add_(1)
    tarry.sync()
    index = tarry.from_local(torch.tensor([9 * rank]), line(), ("x",))
    with pytest.raises(IndexError):
        table += table.index_select(0, index).sum()
        tarry.sync(wait=True)
    assert_same(table, seeded(4, 2) + 1)


def trained(device, spec=None, steps=2):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 301), nn.Tanh(), nn.Linear(301, 1)).to(device)
    for weight in (model[0].weight, model[2].weight) if spec else ():
        tarry.shard(weight, line(), spec)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    step(model, optimizer, steps)
    return model, optimizer


def step(model, optimizer, count=1):
    for _ in range(count):
        model(seeded(4, 5).to(model[0].weight.device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


@CASES.add
def each_rank_saves_its_own_shards_and_another_mesh_resumes(rank):
    folder, saved = Path(sys.argv[1]) / "checkpoint", trained("xla", ("x", None))
    clear_metrics()
    dcp.save(state_of(*saved), checkpoint_id=folder)
    assert count("PjrtExecute") == count("PjrtCompile") == 0
    chunks = (
        dcp.FileSystemReader(folder).read_metadata().state_dict_metadata["model.0.weight"].chunks
    )
    assert sorted(tuple(chunk.sizes) for chunk in chunks) == [(150, 5), (151, 5)]

    want = trained("cpu", steps=3)[0].state_dict()
    for device, spec in (("xla", (None, "x")), ("xla", ("x", None)), ("cpu", None)):
        model, optimizer = trained(device, spec, steps=1)
        dcp.load(state_of(model, optimizer), checkpoint_id=folder)
        step(model, optimizer)
        assert_same(model.state_dict(), want, rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    tarry.launch(CASES.run_in_a_process_group, nprocs=2)
