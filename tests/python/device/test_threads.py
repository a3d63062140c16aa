"""Each thread has its own tape, graphs and failures, and may share tensors with the others."""

import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, count, executions
from torch import nn

import tarry

pytestmark = [pytest.mark.every_backend, pytest.mark.asynchronous]


@pytest.fixture
def other():
    """Calls a function on one other thread, which stays alive and is idle between calls."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function: pool.submit(function).result(60)


def bad_lookup(table):
    """Its index is computed, so the error comes late."""
    return F.embedding(torch.tensor([9]).to("xla") * 11, table)


def classifier():
    return nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4))


@pytest.mark.parametrize("computed", [False, True], ids=["data", "computed"])
@torch.no_grad()
def test_bad_requests_spare_the_other_threads(computed, jit):
    model, requests = classifier(), torch.randint(50, (25, 6))
    want = model(requests).softmax(-1)
    model.to("xla")

    @torch.no_grad()
    def answer(ids):
        ids = ids.to("xla")
        scores = model(ids + 0 if computed else ids)
        scores -= scores.amax(-1, keepdim=True)
        return scores.softmax(-1).cpu()

    def serve(is_bad):
        if not is_bad:
            return assert_same(torch.stack([answer(ids) for ids in requests]), want)
        for ids in requests:
            with pytest.raises(IndexError):
                answer(ids + 50)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, [True, False, False, False]))


def test_every_repeated_request_is_a_cache_hit():
    model, ids = classifier().to("xla").requires_grad_(False), torch.randint(50, (6,))
    model(ids.to("xla")).cpu()
    misses = count("UncachedCompile")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: model(ids.to("xla")).cpu(), range(100)))
    assert (count("UncachedCompile"), count("CachedCompile")) == (misses, 100)


def test_a_sync_leaves_another_threads_tape(other):
    x = other(lambda: torch.ones(3).to("xla") + 1)
    tarry.sync(wait=True)
    assert executions() == 0
    assert x.tolist() == [2, 2, 2]


def test_uses_keep_their_order_across_threads(other, jit):
    x = torch.ones(2).to("xla")
    before = other(lambda: x * 10)
    x += 1
    after = other(lambda: x * 10)
    other(lambda: x.mul_(3))
    x[0] = 0
    last = other(lambda: x + before)
    x.copy_(torch.tensor([7.0, 7]))
    assert [t.tolist() for t in (before, after, last, x)] == [[10, 10], [20, 20], [10, 16], [7, 7]]


def test_an_op_that_runs_at_once_spares_a_pending_read(other):
    x = torch.arange(4.0).to("xla")
    before = other(lambda: x + 0)
    torch.masked_select(-x, x >= 0, out=x)
    assert (before.tolist(), x.tolist()) == ([0, 1, 2, 3], [0, -1, -2, -3])


def test_backward_runs_on_another_thread(other, jit):
    w = torch.arange(3.0).to("xla").requires_grad_()
    loss = (w * w).sum()
    other(loss.backward)
    assert w.grad.tolist() == [0, 2, 4]


def test_a_failure_reaches_its_own_thread_and_the_users_of_its_results(other, jit):
    table, mine = torch.ones(3, 2).to("xla"), torch.ones(2).to("xla")
    rows = other(lambda: bad_lookup(table))
    mine += 1
    with pytest.raises(IndexError):
        (rows * 2).cpu()
    assert mine.tolist() == [2, 2]
    with pytest.raises(IndexError, match=r"test_threads.py"):
        other(lambda: tarry.sync(wait=True))
    with pytest.raises(RuntimeError, match=r"has no value.*index out of range"):
        rows.cpu()
    assert other(lambda: table.sum().item()) == 6


def test_a_failure_is_not_raised_to_the_user_of_an_earlier_result(other, jit):
    table = torch.ones(3, 2).to("xla")
    good, _ = other(lambda: (table.sum(), bad_lookup(table)))
    assert good.item() == 6
    with pytest.raises(IndexError):
        other(lambda: tarry.sync(wait=True))


def test_the_work_of_a_thread_that_ended_is_done_and_its_failure_printed(capfd):
    table = torch.ones(3, 2).to("xla")
    thread = threading.Thread(target=lambda: (table.add_(1), bad_lookup(table), table.add_(1)))
    thread.start(), thread.join()
    assert table.unique().tolist() == [2]
    printed = ""
    # `join` returns a moment before the system's thread has ended.
    for _ in range(1000):
        tarry.sync(wait=True)
        if printed := capfd.readouterr().err:
            break
        threading.Event().wait(0.01)
    assert "index out of range" in printed and "test_threads.py" in printed


def test_a_reader_sees_whole_steps_of_a_writer(jit):
    w, done, seen = torch.zeros(64).to("xla"), threading.Event(), []

    def read():
        while not done.is_set():
            seen.append((w * 1).unique().tolist())

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            for _ in range(200):
                w += 1
                tarry.sync()
        finally:
            done.set()
        reader.result(60)
    assert w.unique().tolist() == [200]
    assert all(len(values) == 1 for values in seen) and seen == sorted(seen)


def test_a_program_that_is_running_holds_up_no_other_thread():
    entered, released = threading.Event(), threading.Event()

    @torch.library.custom_op("tests::block", mutates_args=())
    def block(x: torch.Tensor) -> torch.Tensor:
        entered.set()
        assert released.wait(60)
        return x + 1

    block.register_fake(torch.empty_like)
    blocked = torch.compile(lambda x: block(x) * 2, backend="tarry")
    x = torch.ones(3).to("xla")
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(lambda: blocked(x).tolist())
        assert entered.wait(60)
        try:
            # Eager mode runs on this thread, whereas queued programs take turns on their device.
            tarry.eager_mode(True)
            assert (x * 5).tolist() == [5, 5, 5]
        finally:
            tarry.eager_mode(False)
            released.set()
        assert result.result(60) == [4, 4, 4]


def test_a_step_closure_waits_for_its_own_threads_step(other):
    called = []
    other(lambda: (tarry.sync(), tarry.add_step_closure(called.append, ["other"])))
    tarry.sync()
    assert not called
    other(tarry.sync)
    assert called == ["other"]


@pytest.mark.sweep
def test_the_example_server_answers_good_and_bad_requests_at_once():
    import serve

    def post(body):
        connection = http.client.HTTPConnection("localhost", server.server_port, timeout=120)
        connection.request("POST", "/", body)
        response = connection.getresponse()
        answer = json.load(response)
        return max(answer, key=answer.get) if response.status == 200 else response.status

    bodies = [b"A quiet, moving film.", b"\xff", b"Dull and far too long. " * 5] * 6
    with serve.server(serve.load(serve.MODEL), 0) as server, ThreadPoolExecutor(5) as pool:
        pool.submit(server.serve_forever)
        try:
            assert list(pool.map(post, bodies)) == ["POSITIVE", 400, "NEGATIVE"] * 6
        finally:
            server.shutdown()
