"""The prefetching loader, and step closures."""

import collections
import dataclasses
import threading
import time

import pytest
import torch
from support import assert_same, count, executions
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import tarry
from tarry._device import closures

Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass
class Record:
    x: torch.Tensor


@pytest.mark.parametrize("prefetch", [0, 1, 4])
def test_each_batch_is_one_step_of_one_graph(prefetch, empty_caches):
    batches = list(torch.randn(6, 3))
    loader, total = tarry.DeviceLoader(batches, prefetch=prefetch), torch.zeros(3).to("xla")
    for _ in range(2):
        for batch in loader:
            total += batch
    assert (len(loader), executions(), count("UncachedCompile")) == (6, 12, 1)
    assert_same(total, sum(batches) * 2)


def test_nesting_is_kept_and_the_original_is_not_touched():
    x = torch.ones(2)
    batch = collections.UserDict(a=[Pair(x, "p"), Record(x)], b=pack_sequence([x]), c=3)
    (got,) = tarry.DeviceLoader([batch])
    assert type(got) is collections.UserDict and (got["a"][0].name, got["c"]) == ("p", 3)
    assert {t.device.type for t in (got["a"][0].x, got["a"][1].x, got["b"].data)} == {"xla"}
    assert got["b"].batch_sizes.is_cpu and batch["a"][1].x is x


def test_shuffling_is_the_loaders_own():
    loader, orders = DataLoader(range(20), batch_size=3, shuffle=True), []
    for each in (loader, tarry.DeviceLoader(loader)):
        torch.manual_seed(3)
        orders.append([(batch.tolist(), torch.rand(()).item()) for batch in each])
    assert orders[0] == orders[1]


def test_an_error_in_loading_arrives_after_the_batches_before_it():
    def batches():
        yield from range(3)
        raise OSError("bad record")

    seen = []
    with pytest.raises(OSError, match="bad record"):
        seen.extend(tarry.DeviceLoader(batches()))
    assert seen == [0, 1, 2]


def test_loading_runs_ahead_within_its_bound_and_stops_with_the_loop():
    loaded, before = [], set(threading.enumerate())
    batches = iter(tarry.DeviceLoader((loaded.append(i) for i in range(100)), prefetch=3))
    (thread,) = set(threading.enumerate()) - before
    while len(loaded) < 4:
        time.sleep(0.01)
    del batches
    thread.join(60)
    assert not thread.is_alive() and len(loaded) == 4


def test_closures_run_once_and_in_order_at_each_kind_of_step_end():
    weight, seen = torch.zeros(()).to("xla").requires_grad_(), []
    optimizer = torch.optim.SGD([weight], lr=1)
    optimizer.step()  # from here on, the program has not marked its own steps
    for end in (optimizer.step, tarry.sync, tarry.compile(lambda: None)):
        before, seen[:] = executions(), []
        loss = weight + 2
        tarry.add_step_closure(lambda x: seen.append(x.item()), (loss,))
        tarry.add_step_closure(seen.append, ["second"])
        weight.grad = torch.zeros_like(weight)
        assert seen == []
        end()
        assert (seen, executions()) == ([2, "second"], before + 1)


def test_a_closure_in_a_region_waits_for_its_end():
    seen = []
    with tarry.compile(full_graph=True):
        tarry.add_step_closure(lambda x: seen.append(x.item()), [torch.ones((), device="xla") * 3])
    assert seen == [3]


def test_an_asynchronous_closure_cuts_no_graph():
    may_read, seen = threading.Event(), []
    x = torch.arange(3.0, device="xla")
    tarry.add_step_closure(lambda x: may_read.wait() and seen.append(x.tolist()), [x], True)
    tarry.sync()
    x = x.index_select(0, x.long())
    may_read.set()
    closures.background().wait()
    assert (seen, executions()) == ([[0, 1, 2]], 1)


def test_an_asynchronous_closures_error_comes_back_once():
    seen = []
    tarry.add_step_closure(lambda: 1 / 0, run_async=True)
    tarry.sync()
    closures.background().wait()
    tarry.add_step_closure(seen.append, [1], run_async=True)
    with pytest.raises(RuntimeError, match="previously raised exception") as raised:
        tarry.sync()
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    tarry.add_step_closure(seen.append, [2], run_async=True)
    tarry.sync()
    closures.background().wait()
    assert seen == [2]


def test_a_tensor_that_a_batch_has_twice_is_moved_once():
    tokens = torch.arange(3)
    (batch,) = tarry.DeviceLoader([{"input_ids": tokens, "labels": tokens}])
    assert batch["labels"] is batch["input_ids"] and batch["labels"].device.type == "xla"


def test_another_threads_sync_does_not_mark_this_threads_steps():
    weight = torch.zeros(()).to("xla").requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=1)
    optimizer.step()
    (other := threading.Thread(target=tarry.sync)).start()
    other.join()
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert executions() == 1


def test_this_threads_sync_does_not_mark_another_threads_steps():
    def train():
        weight = torch.zeros(()).to("xla").requires_grad_()
        weight.grad = torch.ones_like(weight)
        torch.optim.SGD([weight], lr=1).step()
        seen.append(executions())

    seen = []
    tarry.sync()
    (other := threading.Thread(target=train)).start()
    other.join()
    assert seen == [1]
