"""What two replicas do in test_replicas.py."""

import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from distributed_cases import data, half, network, train, trained_alone
from ranks import Cases
from support import assert_same, executions

import torch_xla
import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
import torch_xla.utils.utils as xu
from torch_xla.distributed.xla_backend import ProcessGroupXla

CASES = Cases()
SERIAL = xmp.MpSerialExecutor()


def mine_and_both(rank, *shape, **options):
    both = torch.stack([data(each, *shape, **options) for each in range(2)])
    return both[rank].to("xla"), both


@CASES.add
def each_knows_its_place(rank):
    assert (xr.global_ordinal(), xr.local_ordinal(), xr.host_index()) == (rank, rank, 0)
    assert xr.world_size() == xr.global_device_count() == xr.local_device_count() == 2
    assert xr.addressable_device_count() == 1 and xm.is_master_ordinal() == (rank == 0)
    with pytest.raises(
        RuntimeError, match="cannot span these processes: it needs PJRT_DEVICE=CUDA"
    ):
        xs.get_1d_mesh()


@CASES.add
def collectives_are_one_program(rank):
    (x, xs), (n, ns) = mine_and_both(rank, 4, 6), mine_and_both(rank, 3, dtype=torch.int64)
    # Connecting a new group first runs the collectives that are pending.
    xm.all_reduce("sum", x, groups=[[1, 0]]).cpu()
    listed, sent, before = [x.t().clone(), n.clone(), x[0] > 0], x.clone(), executions()
    xm.collective_broadcast([sent], 1)
    pairs = [
        (xm.all_reduce("sum", x, scale=0.5), xs.mean(0)),
        (xm.all_reduce("mul", x), xs.prod(0)),
        (xm.all_reduce("min", x), xs.amin(0)),
        (xm.all_reduce("and", n), ns[0] & ns[1]),
        (xm.all_reduce("or", n), ns[0] | ns[1]),
        (xm.all_reduce("max", listed), [xs.amax(0).t(), ns.amax(0), xs.amax(0)[0] > 0]),
        (xm.all_reduce("sum", x, groups=[[0], [1]]), xs[rank]),
        (xm.all_gather(x, -1), torch.cat([*xs], 1)),
        (xm.all_gather(x[0, 0]), xs[:, 0, 0]),
        (xm.all_gather([n], groups=[[1, 0]], output=[n.new_empty(6)]), [ns.flip(0).flatten()]),
        (xm.reduce_scatter("sum", x, 2.0, 1, 2), xs.sum(0).chunk(2, 1)[rank] * 2),
        (xm.all_to_all(x, 1, 0, 2), torch.cat([each.chunk(2, 1)[rank] for each in xs])),
        (xm.collective_permute(x, [[0, 1], [1, 0]]), xs[1 - rank]),
        (xm.collective_permute(x, [[0, 1]]), xs[0] * rank),
        (sent, xs[1]),
        (x, xs[rank]),
    ]
    torch_xla.sync()
    assert executions() == before + 1
    assert_same(*zip(*pairs, strict=True))


@CASES.add
def bad_collectives_are_refused(rank):
    x = torch.ones(3, device="xla")
    for call, message in [
        (lambda: xm.all_reduce("mean", x), "must be one of"),
        (lambda: xm.all_reduce("sum", x, groups=[[0]]), "each of the 2 replicas once"),
        (lambda: xm.reduce_scatter("sum", x, 1, 0, 2), "not a multiple of 2"),
        (lambda: xm.all_to_all(x, 0, 0, 3), "3 shares among 2"),
        (lambda: xm.collective_permute(x, [[0, 1], [1, 1]]), "at most once"),
        (lambda: xm.collective_broadcast([x], 2), "root 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@CASES.add
def collectives_have_the_gradients_of_one_process(rank):
    both = torch.tensor([[0.0, 2, 0, -1], [3, 5, 0, 4]], requires_grad=True)
    x, weights = both[rank].detach().to("xla").requires_grad_(), torch.arange(20.0)
    reduced = (
        xf.all_reduce(kind, x + (kind == "max") * rank, 0.5) for kind in ("sum", "mul", "max")
    )
    got = torch.cat([*reduced, xf.all_gather(x)])
    want = [both.sum(0), both.prod(0), (both + torch.tensor([[0], [1]])).amax(0)]
    want = torch.cat([torch.cat(want) * 0.5, both.flatten()])
    got.backward(weights.to("xla")), want.backward(weights)
    assert_same([got, x.grad], [want, both.grad[rank]])


@CASES.add
def host_data_is_exchanged(rank):
    assert xm.rendezvous("tag", b"x" * rank) == [b"", b"x"]
    x, xs = mine_and_both(rank, 3)
    assert_same(xm.mesh_reduce("tag", x, torch.stack), xs)


@CASES.add
def only_the_master_saves_and_prints(rank):
    path = Path(sys.argv[1], f"saved-{rank}")
    xm.save(xm.all_reduce("sum", torch.ones((), device="xla")), path)
    assert torch.load(path).item() == 2 if rank == 0 else not path.exists()
    xm.master_print("from the master", flush=True)


@CASES.add
def a_serial_executor_admits_one_at_a_time(rank):
    def work():
        start = time.monotonic()
        time.sleep(0.1)
        return start, time.monotonic()

    first, second = xm.mesh_reduce("spans", SERIAL.run(work), sorted)
    assert first[1] <= second[0]


@CASES.add
def optimizer_step_reaches_the_weights_of_the_joined_batch(rank):
    model = network().to("xla")
    model[1].weight.data += rank
    xm.broadcast_master_param(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    noise = torch.Generator().manual_seed(1)
    batches = [torch.randint(11, (2, 8), generator=noise)[:, half(rank)] for _ in range(5)]
    before = executions()
    for tokens, labels in pl.MpDeviceLoader(batches, torch_xla.device()):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens), labels).backward()
        xm.optimizer_step(optimizer)
    assert executions() == before + 5
    assert_same(list(model.parameters()), trained_alone())


@CASES.add
def ddp_runs_on_the_xla_rendezvous(rank):
    dist.init_process_group("xla", init_method="xla://")
    assert isinstance(dist.group.WORLD, ProcessGroupXla) and dist.get_rank() == rank
    model = network().to("xla")
    train(torch.nn.parallel.DistributedDataParallel(model), "xla", half(rank))
    assert_same(list(model.parameters()), trained_alone())
    dist.destroy_process_group()


@CASES.add
def a_script_can_choose_its_own_port(rank):
    port = xm.mesh_reduce("port", xu.get_free_tcp_ports()[0], min)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    dist.init_process_group("xla", rank=rank, world_size=2)
    dist.all_reduce(x := torch.ones((), device="xla"))
    assert x.item() == 2
    dist.destroy_process_group()


def main(rank):
    CASES.run(rank, lambda: xm.rendezvous("next"))


if __name__ == "__main__":
    os.environ["CPU_NUM_DEVICES"] = "2"
    torch_xla.launch(main)
