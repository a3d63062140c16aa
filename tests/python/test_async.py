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

pytestmark = pytest.mark.skipif(not ASYNCHRONOUS, reason="needs TARRY_ASYNC=1 or PJRT")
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


def test_steps_queued_after_a_failure_change_nothing():
    w = torch.ones(1, 3).to("xla")
    with held(torch.ones(3).to("xla")):
        w += 1
        loss = F.nll_loss(w, torch.tensor([7]).to("xla") + 0)
        w += 10
        tarry.sync()
        w += 100
        tarry.sync()
        later = w * 2
    with pytest.raises(IndexError, match=r"Target 7(.|\n)*test_async.py"):
        tarry.sync(wait=True)
    assert (w + 0).tolist() == [[2, 2, 2]]
    for lost in (loss, later):
        with pytest.raises(RuntimeError, match="has no value"):
            lost.cpu()
