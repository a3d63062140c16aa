"""Signal handlers and finalizers may use tensors at any moment, and Ctrl-C is never swallowed."""

import contextlib
import gc
import io
import itertools
import signal

import pytest
import torch
import torch.nn.functional as F
from support import assert_same
from torch import nn

import tarry

_sizes = itertools.count(5)


@torch.library.custom_op("tests::busy", mutates_args=())
def busy(x: torch.Tensor) -> torch.Tensor:
    """Long enough for a signal to come, and it makes enough objects for a collection."""
    assert len([[i] for i in range(20_000)])
    return x.clone()


busy.register_fake(torch.empty_like)


@contextlib.contextmanager
def signals(handler, interval=0.002):
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, interval, interval)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert signal.signal(signal.SIGALRM, previous) is handler


@contextlib.contextmanager
def finalizers(action):
    """Each collection finalizes one object, which leaves another for the next."""
    wanted = [True]

    class Litter:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            if wanted:
                Litter()
                action()

    thresholds = gc.get_threshold()
    Litter()
    gc.set_threshold(50, 10**6, 10**6)
    try:
        yield
    finally:
        wanted.clear()
        gc.set_threshold(*thresholds)
        assert gc.isenabled()


def plain(w, x):
    w += F.softplus(x).sum()


def decomposed(w, x):
    w += F.soft_margin_loss(x, x) + x.logit().nan_to_num().sum() + x.renorm(2, 0, 1).sum()


def explained(w, x):
    with tarry.explain() if w.device.type == "xla" else contextlib.nullcontext():
        plain(w, x)
        tarry.sync()


def with_a_custom_op(w, x):
    w += busy(x * 2).sum()


STEPS = {
    "plain": lambda: plain,
    "decomposed": lambda: decomposed,
    "explained": lambda: explained,
    "full_graph": lambda: tarry.compile(lambda w, x: plain(w, x), full_graph=True),
    "custom_op": lambda: torch.compile(with_a_custom_op, backend="tarry", dynamic=True),
}


@pytest.mark.parametrize("interruptions", [signals, finalizers])
@pytest.mark.parametrize("name", STEPS)
def test_interrupting_code_reads_and_saves_tensors(name, interruptions):
    step, w, want = STEPS[name](), torch.zeros(4).to("xla"), torch.zeros(4)
    # New shapes, so that each step is lowered or captured, and compiled.
    warm_up, *batches = (torch.rand(2, next(_sizes)) for _ in range(7))
    step(w, warm_up.to("xla")), step(want, warm_up)
    outcomes, is_busy = [], []

    def save(*_):
        if is_busy:
            return
        is_busy.append(True)
        try:
            torch.save(w, io.BytesIO())
            outcomes.append(len(set((w * 2).tolist())))
        except Exception as error:
            outcomes.append(error)
        finally:
            is_busy.clear()

    with interruptions(save):
        while not outcomes or batches:
            x = batches.pop() if batches else warm_up
            step(w, x.to("xla")), tarry.sync()
            is_busy.append(True)
            step(want, x)
            is_busy.clear()
    assert set(outcomes) == {1}
    assert_same(w, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "xla"])
@pytest.mark.parametrize("as_zip", [True, False])
def test_saving_works_where_dynamo_traces_it(device, as_zip):
    """As it does a handler that interrupts a compiled function."""
    w, file = torch.arange(3.0).to(device), io.BytesIO()

    def save():
        torch.save(w, file, _use_new_zipfile_serialization=as_zip)

    torch.compiler.reset()
    torch.compile(save, backend="tarry")()
    assert torch.load(io.BytesIO(file.getvalue())).tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["plain", "decomposed", "full_graph"])
def test_what_a_handler_raises_is_never_swallowed(name):
    class Stop(BaseException):
        pass

    step, w, armed = STEPS[name](), torch.zeros(4).to("xla"), []

    def stop(*_):
        if armed:
            armed.clear()
            raise Stop

    with signals(stop, 0.003):
        for _ in range(8):
            with pytest.raises(Stop):
                armed.append(True)
                while armed:
                    step(w, torch.rand(2, next(_sizes)).to("xla")), tarry.sync()
    assert w.isfinite().all()
    # A region that stayed open would refuse this.
    assert nn.Linear(2, 2).to("xla").weight.sum().isfinite().item()


def test_ctrl_c_at_any_moment_leaves_no_region_open():
    step, w, x = STEPS["full_graph"](), torch.zeros(4).to("xla"), torch.ones(2).to("xla")
    step(w, x)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for i in range(300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + i * 1e-6)
                for _ in range(10**6):
                    step(w, x)
            assert len(w.unique()) == 1 and gc.isenabled()
    finally:
        signal.signal(signal.SIGALRM, previous)
