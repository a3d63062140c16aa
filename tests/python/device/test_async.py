"""The queue. These run where execution is asynchronous, and hold a program open to look."""

import _thread
import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from support import ASYNCHRONOUS, assert_same

import tarry
from tarry._debug.dumps import FORMATS, GraphLog
from tarry._device.observers import everyone

pytestmark = [
    pytest.mark.every_backend,
    pytest.mark.asynchronous,
    pytest.mark.skipif(not ASYNCHRONOUS, reason="needs TARRY_ASYNC=1 or PJRT"),
]
gate = threading.Event()
passed = threading.Event()


@torch.library.custom_op("tests::hold", mutates_args=())
def hold(x: torch.Tensor) -> torch.Tensor:
    assert gate.wait(60)
    passed.set()
    return x + 1


hold.register_fake(torch.empty_like)
compiled_hold = torch.compile(lambda x: hold(x) * 2, backend="tarry", dynamic=False)


@contextlib.contextmanager
def held(x):
    gate.clear()
    passed.clear()
    try:
        yield compiled_hold(x)
        assert not passed.is_set()
    finally:
        gate.set()


def test_later_steps_trace_against_placeholders():
    x = torch.ones(3).to("xla")
    with held(x) as placeholder:
        y = placeholder + 1
        tarry.sync()
        placeholder.mul_(y)
        tarry.sync()
        assert x.tolist() == [1, 1, 1]
    assert placeholder.tolist() == [20, 20, 20]


@pytest.mark.parametrize("format", FORMATS)
def test_a_dump_against_placeholders_neither_waits_nor_fails(format, tmp_path):
    log = GraphLog(str(tmp_path / "graphs"), format)
    with held(torch.ones(3).to("xla")) as placeholder:
        y = placeholder.tanh()
        assert "tanh" in tarry.dump([y, placeholder], format)
        everyone.add(log)
        try:
            tarry.sync()
        finally:
            everyone.remove(log)
        assert "tanh" in (tmp_path / "graphs.0").read_text()
    assert_same(y, torch.full((3,), 4.0).tanh())


@pytest.mark.parametrize(
    "wait",
    [lambda y: tarry.sync(wait=True), lambda y: torch.accelerator.synchronize(), torch.Tensor.cpu],
)
def test_these_wait(wait):
    with held(torch.ones(3).to("xla")) as placeholder:
        threading.Timer(0.2, gate.set).start()
        wait(placeholder)
        assert passed.is_set()
        passed.clear()


def test_the_queue_is_bounded_and_a_wait_can_be_interrupted(interruptible):
    queued = 0
    with held(torch.ones(3).to("xla")) as y:
        y += 1
        tarry.sync()
        threading.Timer(1, _thread.interrupt_main).start()
        with pytest.raises(KeyboardInterrupt):
            for _ in range(100):
                y += 1
                tarry.sync()
                queued += 1
    assert queued == 2 and y.tolist() == [8, 8, 8]


def fail(x):
    return F.nll_loss(x, torch.tensor([7]).to("xla") + 0)


def test_a_failure_costs_only_the_rest_of_its_own_step():
    w, total = torch.ones(1, 3).to("xla"), torch.zeros(()).to("xla")
    with held(torch.ones(3).to("xla")):
        w += 1
        loss = fail(w)
        w += 10
        tarry.sync()
        total += loss
        derived = loss * 2
        w += 100
        total += 1
        tarry.sync()
        later = w * 2
    with pytest.raises(IndexError, match=r"Target 7(.|\n)*test_async.py"):
        tarry.sync(wait=True)
    assert w.tolist() == [[102] * 3] and later.tolist() == [[204] * 3] and total == 1
    for lost in (loss, derived):
        with pytest.raises(RuntimeError, match="has no value"):
            lost.cpu()


def test_each_queued_failure_is_raised_once():
    w = torch.ones(1, 3).to("xla")
    with held(torch.ones(3).to("xla")):
        for _ in range(2):
            w += 1
            fail(w)
            w += 10
            tarry.sync()
    for _ in range(2):
        with pytest.raises(IndexError):
            tarry.sync(wait=True)
    assert w.tolist() == [[3] * 3]


@pytest.mark.parametrize("reads", [False, True])
def test_a_loop_keeps_every_good_batch(reads):
    table, total, errors = torch.arange(4.0).to("xla"), torch.zeros(()).to("xla"), 0
    for i in range(20):
        try:
            index = torch.tensor([9 if i in (3, 4, 9) else 0]).to("xla")
            assert not reads or index.min() >= 0
            total += table[index + 1].sum()
            tarry.sync()
        except IndexError:
            errors += 1
    assert (errors, total.item()) == (3, 17)


def test_gradients_accumulate_past_a_bad_batch():
    w, errors = torch.zeros(4).to("xla").requires_grad_(), 0
    for i in (7, 0, 1, 1, 2):
        try:
            w[torch.tensor([i]).to("xla") + 1].sum().backward()
            tarry.sync()
        except IndexError:
            errors += 1
    assert errors == 1 and w.grad.tolist() == [0, 1, 2, 1]


@torch.library.custom_op("tests::refuse_negatives", mutates_args=())
def refuse_negatives(x: torch.Tensor) -> torch.Tensor:
    assert gate.wait(60)
    if x.min() < 0:
        raise ValueError("negative")
    return x.clone()


refuse_negatives.register_fake(torch.empty_like)


@pytest.mark.parametrize("compiles_the_update,capturable", [(0, False), (1, False), (1, True)])
def test_an_optimizer_skips_the_step_whose_custom_op_fails_late(compiles_the_update, capturable):
    checked = torch.compile(lambda x: refuse_negatives(x) * 2, backend="tarry")
    outcomes = []
    gate.set()
    for device in ("cpu", "xla"):
        w, errors = torch.ones(3, device=device, requires_grad=True), 0
        optimizer = torch.optim.AdamW(
            [w], 0.1, weight_decay=0.5, foreach=False, capturable=capturable and device == "xla"
        )
        step = optimizer.step
        if compiles_the_update and device == "xla":
            step = torch.compile(step, backend="tarry")
        for value in (1.0, 2.0, -1.0, 3.0, 4.0):
            if device == "xla" and value < 0:
                gate.clear()
                if compiles_the_update:  # which waits for the custom op
                    threading.Timer(0.3, gate.set).start()
            try:
                (w * checked(torch.full((3,), value).to(device))).sum().backward()
                step()
                optimizer.zero_grad()
            except ValueError:
                errors += 1
            gate.set()
        outcomes.append((errors, w, optimizer.state[w]))
    assert_same(*reversed(outcomes))


def test_a_step_whose_indices_were_screened_is_not_waited_for():
    table = torch.nn.Embedding(4, 3).to("xla")
    optimizer = torch.optim.SGD(table.parameters())
    with held(torch.ones(3).to("xla")):
        for _ in range(2):
            table(torch.tensor([1]).to("xla")).sum().backward()
            optimizer.step()
    assert table.weight.grad[1].tolist() == [2, 2, 2]
