"""What two ranks do in test_distributed.py. The oracle is stock Gloo or one process, on the CPU."""

import copy
import datetime
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import Cases
from support import assert_same, count, executions
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tarry
from _tarry.native import C
from _tarry.torch_internals.aliases import all_gather_single, reduce_scatter_single

CASES = Cases()
# The words in between are there where the devices run the collective.
ALL_REDUCE_FAILED = r"c10d::all_reduce (\(add\) of f32\[3\] )?failed"
Op = dist.ReduceOp
groups = {}


def data(rank, *shape, dtype=torch.float32):
    noise = torch.Generator().manual_seed(rank)
    return (torch.randn(shape, generator=noise) * 8).to(dtype)


def against_gloo(call):
    """`call(make, group)` returns what to compare, and `make` places this rank's tensors."""
    rank = dist.get_rank()

    def on(device):
        return lambda *shape, **options: data(rank, *shape, **options).to(device) * 1

    want = call(on("cpu"), groups["gloo"])
    assert_same(call(on("cpu"), None), want)
    for mode in ("never", "always"):
        C.set_jit_mode(C.JitMode.__members__[mode])
        before = executions()
        got = call(on("xla"), None)
        assert executions() == before
        tarry.sync()
        assert executions() == before + 1
        assert_same(got, want)


@CASES.add
def reductions(rank):
    def call(make, group):
        floats = [(op, make(3, 5)) for op in (Op.SUM, Op.AVG, Op.PRODUCT, Op.MIN, Op.MAX)]
        whole = [(op, make(7, dtype=torch.int64)) for op in (Op.SUM, Op.BAND, Op.BOR, Op.BXOR)]
        others = [make(4, dtype=torch.bfloat16), make(2, dtype=torch.complex64), make(), make(0)]
        pairs = [*floats, *whole, *((Op.SUM, x) for x in others)]
        for op, x in pairs:
            dist.all_reduce(x, op, group)
        total = make(6)
        dist.reduce(total, 1, group=group)
        return [x for _, x in pairs], total * rank

    against_gloo(call)


@CASES.add
def broadcast_gather_and_scatter(rank):
    def call(make, group):
        sent, whole, share = make(2, 3), make(4, 3), make(3)
        parts, gathered = [make(2, 3), make(2, 3)], [make(2, 3), make(2, 3)]
        dist.all_gather(parts, sent, group)
        all_gather_single(whole, sent, group)
        dist.gather(sent, gathered if rank == 1 else None, 1, group)
        dist.scatter(share, [*make(2, 3)] if rank == 0 else None, 0, group)
        dist.broadcast(sent, 1, group)
        return sent, whole, share, parts, gathered

    against_gloo(call)


@CASES.add
def reduce_scatter_and_all_to_all(rank):
    def call(make, group):
        share, listed, even, uneven = make(2, 3), make(3), make(4, 2), make(2 + 4 * rank)
        reduce_scatter_single(share, make(4, 3), Op.AVG, group)
        dist.reduce_scatter(listed, [*make(2, 3)], Op.MAX, group)
        dist.all_to_all_single(even, make(4, 2), group=group)
        dist.all_to_all_single(uneven, make(4), [1 + 2 * rank] * 2, [1, 3], group)
        pieces, sent = make(2, 3), make(2, 3)
        if sent.is_cpu:  # the oracle takes no lists in older releases
            dist.all_to_all_single(pieces, sent, group=group)
        else:
            dist.all_to_all([*pieces], [*sent], group)
        return share, listed, even, uneven, pieces

    against_gloo(call)


@CASES.add
def send_and_receive(rank):
    def call(make, group):
        one_way, swapped, batched, sent = make(5), make(2, 2), make(3), make(2, 2) + 1
        (dist.send if rank == 0 else dist.recv)(one_way, 1 - rank, group)
        works = [dist.isend(sent, 1 - rank, group, 7), dist.irecv(swapped, 1 - rank, group, 7)]
        works += dist.batch_isend_irecv(
            [
                dist.P2POp(dist.irecv, batched, 1 - rank, group),
                dist.P2POp(dist.isend, make(3) * 2, 1 - rank, group),
            ]
        )
        for work in works:
            work.wait()
        return one_way, swapped, batched

    against_gloo(call)
    x = data(rank, 3).to("xla")
    assert dist.send(x, 1) is None if rank == 0 else dist.recv(x) == 0
    assert_same(x, data(0, 3))


@CASES.add
def views_and_shared_storages(rank):
    base, rows, whole = (data(rank, 4, 6).to("xla") for _ in range(3))
    dist.all_reduce(base[1:3, ::2])
    dist.all_gather([rows[0], rows[2]], rows[3])
    all_gather_single(whole, whole[2 * rank : 2 * rank + 2])
    both, want, want_rows = [data(0, 4, 6), data(1, 4, 6)], data(rank, 4, 6), data(rank, 4, 6)
    want[1:3, ::2] = sum(both)[1:3, ::2]
    want_rows[0], want_rows[2] = both[0][3], both[1][3]
    assert_same([base, rows, whole], [want, want_rows, torch.cat([both[0][:2], both[1][2:]])])


@CASES.add
def the_order_holds_when_graphs_differ(rank):
    first, second, unused = (data(rank + 2 * i, 8).to("xla") for i in range(3))
    if rank == 0:
        first = first.sort().values.cumprod(0).clamp(-1, 1) * 0 + first
    dist.all_reduce(first)
    dist.all_reduce(unused)
    del unused
    if rank == 1:
        first.sum().item()
    dist.all_reduce(second)
    names = [None, None]
    dist.all_gather_object(names, f"rank {rank}")
    assert names == ["rank 0", "rank 1"]
    assert_same([second, first], [data(2, 8) + data(3, 8), data(0, 8) + data(1, 8)])


def tell(message):
    dist.distributed_c10d._get_default_store().set(message, "")


def hear(message):
    dist.distributed_c10d._get_default_store().wait([message])


def poll(work):
    deadline = time.monotonic() + 60
    while not work.is_completed():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@CASES.add
def transfers_can_be_polled_and_waited_for_with_a_timeout(rank):
    for device in ("xla", "cpu"):
        for source in (0, None):
            x, ready = data(rank, 3).to(device) * 1, f"polled on {device} from {source}"
            if rank == 0:
                hear(ready)
                poll(dist.isend(x, 1))
                continue
            work = dist.irecv(x, source)
            assert not work.is_completed()
            with pytest.raises(RuntimeError, match="Timed out waiting 50ms"):
                work.wait(datetime.timedelta(milliseconds=50))
            tell(ready)
            poll(work)
            assert_same(x, data(0, 3))
            assert work.wait() and (source == 0 or work._source_rank() == 0)


@CASES.add
def a_collective_outlasts_a_timeout_of_its_wait(rank):
    for device in ("xla", "cpu"):
        x = data(rank, 3).to(device)
        if rank == 0:
            hear(f"gave up on {device}")
        work = dist.all_reduce(x, async_op=True)
        if rank == 1:
            with pytest.raises(RuntimeError, match=r"(?i)timed out"):
                work.wait(datetime.timedelta(milliseconds=50))
            tell(f"gave up on {device}")
        work.wait(datetime.timedelta(seconds=60))
        assert_same(x, data(0, 3) + data(1, 3))


@CASES.add
def asynchronous_calls_on_the_host_do_not_wait_for_the_other_rank(rank):
    def call(group, started):
        x = [data(rank, 4) for _ in range(14)]
        later = {"group": group, "async_op": True}
        if rank == 0:
            hear(started)
        works = [
            dist.barrier(**later),
            dist.broadcast(x[0], 0, **later),
            dist.all_reduce(x[1], Op.AVG, **later),
            dist.all_gather(x[2:4], x[4], **later),
            all_gather_single(x[5], x[6][:2], **later),
            reduce_scatter_single(x[7][:2], x[8], **later),
            dist.all_to_all_single(x[9], x[10], **later),
            dist.scatter(x[11], x[12:] if rank == 0 else None, 0, **later),
        ]
        if rank == 1:
            tell(started)
        for work in works:
            work.wait()
        return x

    assert_same(call(None, "ours started"), call(groups["gloo"], "gloo started"))


@CASES.add
def host_tensors_may_be_sparse_or_strided(rank):
    sparse, columns = torch.eye(3)[rank].to_sparse(), data(rank, 3, 2)
    dist.all_reduce(sparse)
    dist.all_reduce(columns[:, 1])
    assert sparse.to_dense().tolist() == [1, 1, 0]
    assert_same(
        columns.t(), torch.stack([data(rank, 3, 2)[:, 0], (data(0, 3, 2) + data(1, 3, 2))[:, 1]])
    )


@CASES.add
def waiting_for_a_host_tensor_runs_what_the_sender_waits_for(rank):
    x, message = torch.ones(2, device="xla"), torch.full((2,), float(rank))
    work = dist.irecv(message, 0) if rank == 1 else None
    dist.all_reduce(x)
    work.wait() if work else dist.send(message, 1)
    assert (x.tolist(), message.tolist()) == ([2, 2], [0, 0])


@CASES.add
def the_order_holds_across_threads(rank):
    first, second = data(rank, 4).to("xla"), data(rank + 2, 4).to("xla")
    with ThreadPoolExecutor(1) as other:
        other.submit(dist.all_reduce, first).result() if rank == 0 else dist.all_reduce(first)
        dist.all_reduce(second)
        assert_same([second, first], [data(2, 4) + data(3, 4), data(0, 4) + data(1, 4)])


@CASES.add
def a_monitored_barrier_names_the_missing_rank(rank):
    dist.monitored_barrier()
    group = dist.new_group()
    if rank == 0:
        with pytest.raises(RuntimeError, match="Rank 1 failed to pass"):
            dist.monitored_barrier(group, datetime.timedelta(milliseconds=200))


@CASES.add
def a_barrier_waits(rank):
    x = torch.ones(2, device="xla")
    dist.all_reduce(x)
    if rank == 0:
        x.cpu()
        time.sleep(0.2)
        dist.distributed_c10d._get_default_store().set("arrived", "yes")
    dist.barrier()
    assert dist.distributed_c10d._get_default_store().check(["arrived"])
    assert x.tolist() == [2, 2]


@CASES.add
def a_failed_step_repeats_no_collective(rank):
    x, later = data(rank, 4).to("xla"), data(rank + 2, 4).to("xla")
    dist.all_reduce(x)
    picked = x.index_select(0, torch.tensor([9]).to("xla") * rank)
    if rank == 1:
        with pytest.raises(IndexError):
            picked.cpu()
    dist.all_reduce(later)
    assert_same([x, later], [data(0, 4) + data(1, 4), data(2, 4) + data(3, 4)])


@CASES.add
def bad_calls_are_refused_at_their_line(rank):
    x, errors = torch.ones(3, device="xla"), (RuntimeError, ValueError)
    for call, message in [
        (lambda: all_gather_single(x.new_empty(5), x), "2 times 3 elements"),
        (lambda: dist.all_gather([x.clone()], x), "one for each rank"),
        (lambda: dist.all_gather([x.clone(), x[:2].clone()], x), "one shape"),
        (lambda: reduce_scatter_single(x, x.new_ones(6).double()), "one dtype"),
        (lambda: dist.all_to_all_single(x.clone(), x), "divide equally"),
        (lambda: dist.all_reduce(x.long(), Op.AVG), "floating-point"),
        (lambda: dist.broadcast(x, 2), "no rank 2"),
        (lambda: dist.isend(x, rank), "itself"),
        (lambda: all_gather_single(x.new_empty(6), x.cpu()), "device"),
    ]:
        with pytest.raises(errors, match=message):
            call()


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(11, 8), nn.Linear(8, 33), nn.LayerNorm(33), nn.GELU(), nn.Linear(33, 11)
    )


def train(model, device, rows, steps=5):
    """Return the programs and the compilations of the last step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    noise = torch.Generator().manual_seed(1)
    for _ in range(steps):
        before = executions(), count("UncachedCompile")
        tokens, labels = torch.randint(11, (2, 8), generator=noise)[:, rows].to(device)
        F.cross_entropy(model(tokens), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return executions() - before[0], count("UncachedCompile") - before[1]


def trained_alone():
    train(model := network(), "cpu", slice(None))
    return list(model.parameters())


def half(rank):
    return slice(4 * rank, 4 * rank + 4)


@CASES.add
def ddp_reaches_the_weights_of_the_joined_batch(rank):
    for options in ({}, {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.001}):
        model = network().to("xla")
        # Rank 0's weights must replace these.
        model[1].weight.data += rank
        assert train(DistributedDataParallel(model, **options), "xla", half(rank)) == (1, 0)
        assert_same(list(model.parameters()), trained_alone())


@CASES.add
def ddp_trains_a_model_on_the_cpu(rank):
    train(DistributedDataParallel(model := network()), "cpu", half(rank))
    assert_same(list(model.parameters()), trained_alone())


@CASES.add
def ddp_finds_unused_parameters_and_shares_buffers(rank):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))
            self.norm = nn.BatchNorm1d(3)

        def forward(self, x):
            return self.heads[rank](self.norm(x)).square().mean()

    torch.manual_seed(0)
    stock, results = Branches(), []
    for model, group in ((copy.deepcopy(stock).to("xla"), None), (stock, groups["gloo"])):
        wrapped = DistributedDataParallel(model, process_group=group, find_unused_parameters=True)
        x = data(rank, 4, 3).to(model.norm.weight.device)
        with wrapped.no_sync():
            wrapped(x * 2).backward()
        for _ in range(2):
            wrapped(x).backward()
        assert model.heads[2].weight.grad is None
        results.append([[p.grad for p in model.heads[:2].parameters()], [*model.buffers()]])
    assert_same(*results)


@CASES.add
def ddp_under_torch_compile(rank):
    model = network().to("xla")
    train(torch.compile(DistributedDataParallel(model), backend="tarry"), "xla", half(rank))
    assert_same(list(model.parameters()), trained_alone())


@CASES.add
def functional_collectives_under_torch_compile(rank):
    from torch.distributed import _functional_collectives as functional

    def step(x):
        return functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1

    for function in (step, torch.compile(step, backend="tarry", fullgraph=True)):
        pending = data(rank, 5).to("xla")
        dist.all_reduce(pending)
        got = function(data(rank, 3).to("xla"))
        assert_same([got, pending], [(data(0, 3) + data(1, 3)) * 2 + 1, data(0, 5) + data(1, 5)])


@CASES.add
def fsdp_reaches_the_weights_of_the_joined_batch(rank):
    from torch.distributed.fsdp import fully_shard

    model = network().to("xla")
    for part in (model[1], model[4], model):
        fully_shard(part)
    assert model[4].weight.to_local().shape == (6 - rank, 33)
    assert train(model, "xla", half(rank)) == (1, 0)
    assert_same([p.full_tensor() for p in model.parameters()], trained_alone())


@CASES.add
def dtensors_shard_on_the_device(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("xla", (2,))
    a, b = (distribute_tensor(data(0, 4, 4), mesh, [Shard(dim)]) for dim in (1, 0))
    assert a.to_local().shape == (4, 2) and a.to_local().device.type == "xla"
    assert_same((a @ b).full_tensor(), data(0, 4, 4) @ data(0, 4, 4), atol=1e-4, rtol=1e-5)


@CASES.add
def a_silent_rank_times_out(rank):
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    if rank == 0:
        weight = torch.ones(3).to("xla")
        dist.all_reduce(gradient := weight * 2, group=group)
        weight -= gradient
        with pytest.raises(RuntimeError, match=rf"{ALL_REDUCE_FAILED}.*Timed out"):
            tarry.sync(wait=True)
        assert weight.tolist() == [1, 1, 1]


@CASES.add
def waiting_with_a_timeout_raises_a_failure(rank):
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    if rank == 0:
        work = dist.all_reduce(torch.ones(3).to("xla"), group=group, async_op=True)
        with pytest.raises(RuntimeError, match=ALL_REDUCE_FAILED):
            work.wait(datetime.timedelta(seconds=60))


@CASES.add
def destroying_a_group_runs_what_is_pending(rank):
    group, x = dist.new_group(), torch.ones(2, device="xla")
    dist.all_reduce(x, group=group)
    dist.destroy_process_group(group)
    assert x.tolist() == [2, 2]


def main(rank):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(timeout=timeout)
    groups["gloo"] = dist.new_group(backend="gloo", timeout=timeout)
    C.set_jit_mode(C.JitMode.always)
    CASES.run(rank, dist.barrier)
    dist.destroy_process_group()


if __name__ == "__main__":
    tarry.launch(main, nprocs=2)
