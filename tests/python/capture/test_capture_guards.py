"""A captured call is replayed only where that changes nothing, and otherwise says why it is not."""

import copy
import cProfile
import dataclasses
import gc
import itertools
import os
import random
import re
import signal
import sys
import threading
import time
import types
import warnings
import weakref

import custom_ops
import numpy as np
import pytest
import random_captures
import torch
import torch.nn.functional as F
from support import ASYNCHRONOUS, replays
from test_capture import assert_same, data
from torch import nn
from torch.utils.checkpoint import checkpoint

import tarry
from _tarry.native import C

pytestmark = pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")


def reasons_in(report):
    table = str(report).partition("Captured calls that ran their Python")[2].partition("\n\n")[0]
    return [line.split(maxsplit=2) for line in table.splitlines()[2:]]


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_random_programs_agree_and_the_pure_ones_replay(first):
    C.set_jit_mode(C.JitMode.auto)
    assert sum(map(random_captures.check, range(first, first + 100))) > 200


def unreplayable(data=torch.ones):
    ticks, kept, rng, array = itertools.count(), [], random.Random(0), np.ones(3)
    generator, state, large = (
        torch.Generator("xla"),
        types.SimpleNamespace(n=0),
        torch.ones(1 << 19),
    )
    lock, sparse = threading.Lock(), torch.eye(3).to_sparse().to("xla")

    class Noisy:
        def __del__(self):
            kept.append(None)

    class Clock:
        __call__ = __float__ = staticmethod(time.time)

    def count(x):
        state.n += 1

    def grow(x):
        state.rows = torch.cat([getattr(state, "rows", x), x])

    def locked(x):
        with lock:
            return x + 1

    def turn_grad_off(x):
        torch.set_grad_enabled(not torch.is_grad_enabled())

    clock, matrix = Clock(), data(2, 3)
    return {
        "it reads a value": lambda x: x * x.sum().item(),
        "it changes `state.n`": count,
        "it changes `state.rows`": grow,
        "it changes `kept`": lambda x: kept.append(x + 1),
        "it changes `matrix`": lambda x: matrix.t_(),
        "`ticks`, a count": lambda x: x * next(ticks),
        "`rng`, a Random": lambda x: x + rng.random(),
        "`array`, a ndarray": lambda x: x + array[0],
        "`generator`, a Generator": lambda x: x.clone().normal_(generator=generator),
        "`lock`, a lock": locked,
        "`clock`, a Clock": lambda x: x + float(clock),
        "`large`, a CPU tensor": lambda x: x + large[0],
        "`sparse`, which is no dense": lambda x: x + sparse.shape[0],
        "calls `time.time`": lambda x: x + (time.time() < 0),
        "has C code call `time.time`": lambda x: x + (next(iter(time.time, 0)) < 0),
        "calls `print`": lambda x: print(end=""),
        "io.open`": lambda x: open(__file__).close(),
        "calls `_warnings.warn`": lambda x: warnings.warn("", PendingDeprecationWarning, 1),
        "calls `Noisy`": lambda x: Noisy() and None,
        "data_ptr`": lambda x: x + x.data_ptr() % 2,
        "a tensor's '_version'": lambda x: x + x._version,
        "through a format string": lambda x: x + len("{0.n}".format(state)),  # noqa: UP030, UP032
        "random numbers on the CPU": lambda x: x + torch.rand(()),
        "copies from the CPU": lambda x: x.copy_(torch.ones(3)),
        "not on the device": lambda x: torch.ones(3),
        "the attribute `tag`": lambda x: setattr(y := x + 1, "tag", 1) or y,
        "a new function": lambda x: lambda: x,
        "the `id` of a new object": lambda x: {id(y := x + 1): y},
        "modes changed": turn_grad_off,
    }


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("reason", unreplayable())
def test_each_call_that_runs_its_python_has_a_reason_with_a_line(reason):
    f, x = tarry.capture(unreplayable(data)[reason]), data(3)
    with tarry.explain() as report, torch.enable_grad():
        for _ in range(12):
            f(x)
    rows = reasons_in(report)
    assert replays() == 0 and sum(int(count) for count, *_ in rows) == 12
    assert any(reason in why for *_, why in rows), rows
    assert all(re.search(r"test_capture_guards\.py:\d+", why) for *_, why in rows), rows


def test_a_change_is_named_and_a_captured_step_is_not_advised_to_be_captured():
    model, x = nn.Sequential(*(nn.LeakyReLU() for _ in range(40))), data(3)
    f = tarry.capture(lambda x: model(x))
    with tarry.explain() as report:
        for i in range(40):
            model[7].negative_slope = i / 64
            f(x)
    assert "`model.7.negative_slope` has changed" in str(report)
    assert "tarry.capture" not in str(report)


def test_what_the_call_does_not_read_may_change():
    trainer = types.SimpleNamespace(scale=2, steps=0, log=[])
    f = tarry.capture(lambda state, x: x * state.scale)
    for trainer.steps in range(10):
        trainer.log.append(f(trainer, x := data(3)))
        assert_same(trainer.log[-1], 2 * x)
    assert replays() == 8


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("slots", [False, True])
def test_an_object_that_the_call_copies(duplicate, slots):
    @dataclasses.dataclass(slots=slots)
    class Settings:
        scale: int
        shifts: list

    def function(x):
        own = duplicate(settings)
        return x * own.scale + sum(own.shifts)

    settings, f, x = Settings(2, [1]), tarry.capture(function), data(3)
    for i in range(15):
        settings.scale = 2 + (i >= 5)
        settings.shifts[1:] = [4] * (i >= 10)
        assert_same(f(x), function(x))
    assert replays() == (0 if slots else 11)


def test_stores_are_repeated():
    meter, seen, last = types.SimpleNamespace(total=data(3)), {}, None
    layer, total = nn.Tanh(), meter.total
    layer.register_forward_hook(lambda _, __, y: seen.__setitem__("hidden", y))

    @tarry.capture
    def f(x):
        nonlocal last
        meter.total, last = meter.total + layer(x), [x, meter]

    for _ in range(8):
        f(x := data(3))
        total = total + x.tanh()
        assert_same((meter.total, seen["hidden"]), (total, x.tanh()))
        assert last[0] is x and last[1] is meter
    assert replays() == 6


def test_objects_and_tensors_that_come_to_be_shared_are_noticed():
    holder = types.SimpleNamespace(a={"n": 0}, b={"n": 0}, weight=data(3))

    def function(x):
        holder.a["n"] = 1
        n, holder.a["n"] = holder.b["n"], 0
        return x.add_(n + 1) + holder.weight

    f = tarry.capture(function)
    for step in range(24):
        if step == 8:
            holder.b = holder.a
        x = holder.weight[:] if step >= 16 else data(3)
        want = 2 * (x + 2) if step >= 16 else x + 1 + (step >= 8) + holder.weight
        assert_same(f(x), want)
    assert replays() >= 18


METADATA = {
    "strides": lambda w: w.t_(),
    "data": lambda w: setattr(w, "data", data(3, 3)),
    "dtype": lambda w: setattr(w, "data", w.double()),
    "offset": lambda w: w.set_(data(12).untyped_storage(), 2, (3, 3), (3, 1)),
    "gradient": lambda w: w.requires_grad_(),
    "attribute": lambda w: setattr(w, "tanh", w.sin),
}


@pytest.mark.parametrize("change", METADATA.values(), ids=METADATA)
def test_a_change_to_a_tensor_after_many_replays_is_noticed(change):
    weight, x = data(3, 3), data(3)

    def function(x):
        return weight.tanh()[0] + x

    f = tarry.capture(function)
    for _ in range(8):
        f(x)
    change(weight)
    for _ in range(3):
        got, want = f(x), function(x)
        assert_same(got, want)
        assert got.requires_grad == want.requires_grad
    assert replays() >= 8


def test_a_function_that_is_swapped_for_one_with_other_parameters():
    table = {"f": lambda x: x}

    @tarry.capture
    def f(x):
        try:
            return table["f"](x, 2)
        except TypeError:
            return x + 1

    x = data(3)
    assert_same([f(x) for _ in range(4)], [x + 1] * 4)
    table["f"] = lambda x, k: x * k
    assert_same(f(x), x * 2)


@pytest.mark.skipif(ASYNCHRONOUS, reason="the error then comes after the call")
def test_the_function_catches_an_error_of_a_replayed_op():
    table = data(5, 2)

    @tarry.capture
    def f(i):
        try:
            return F.embedding(i, table)
        except IndexError:
            return None

    results = [f(torch.tensor([i]).to("xla")) for i in (0, 1, 2, 9, 3)]
    assert_same(results, [table[:1], table[1:2], table[2:3], None, table[3:4]])
    assert replays() == 2


def test_a_custom_op_that_changes_what_the_function_reads():
    def function(x):
        return custom_ops.twice(x) + len(custom_ops.calls)

    runs, x = [], data(3)
    for call in (function, tarry.capture(function)):
        custom_ops.calls.clear()
        runs.append([call(x) for _ in range(8)])
    assert_same(*runs)


def test_a_default_device_and_attention_backend_are_followed():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def function(x):
        with sdpa_kernel(SDPBackend.MATH), torch.inference_mode():
            return F.scaled_dot_product_attention(x, x, x) + torch.ones(2)

    f, x = tarry.capture(function), data(1, 1, 3, 2)
    with torch.device("xla"):
        assert_same([f(x) for _ in range(4)], [function(x)] * 4)
    assert replays() == 2
    with pytest.raises(RuntimeError, match="same device"):
        f(x)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 0

    @staticmethod
    def backward(ctx, grad):
        return grad * Twice.factor


STEPS = {
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False).sum(),
    "reentrant": lambda model, x: checkpoint(model, x + model[0].bias, use_reentrant=True).sum(),
    "custom function": lambda model, x: Twice.apply(model(x)).sum(),
    "penalty": lambda model, x: sum(
        each.square().sum()
        for each in torch.autograd.grad(model(x).sum(), model[0].weight, create_graph=True)
    ),
}


@pytest.mark.parametrize("loss_of", STEPS.values(), ids=STEPS)
def test_a_backward_pass_within_the_call_is_replayed(loss_of):
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()).to("xla")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x):
            (loss := loss_of(model, x)).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        for i in range(8):
            if i % 5 == 0:
                Twice.factor = 2 + i
            loss = step(data(3, 4))
        assert loss.requires_grad
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return model.state_dict()

    assert_same(train(tarry.capture), train(tarry.compile))
    assert replays() >= 5


HOOKS = {
    "tensor": lambda p, hook: p.register_hook(hook),
    "accumulated": lambda p, hook: p.register_post_accumulate_grad_hook(hook),
    "node": lambda p, hook: (
        node := p.view_as(p).grad_fn.next_functions[0][0],
        node.register_hook(hook),
    ),
    "several": lambda p, hook: torch.autograd.graph.register_multi_grad_hook([p], hook),
}


@pytest.mark.parametrize("add", HOOKS.values(), ids=HOOKS)
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_gradient_hook_that_is_added_later_runs(add, is_inside):
    layer, calls = nn.Linear(4, 4).to("xla"), []
    f = tarry.capture((lambda x: layer(x).sum().backward()) if is_inside else layer)

    def steps():
        for _ in range(5):
            y = f(data(3, 4))
            y is None or y.sum().backward()

    steps()
    kept = add(layer.weight, lambda *_: calls.append(1))
    steps()
    assert len(calls) == 5 and kept and replays() == (3 if is_inside else 8)


def test_a_result_that_another_is_computed_from_has_its_gradient():
    first, second, third = (nn.Linear(4, 4).to("xla") for _ in range(3))

    def function(x):
        hidden = first(x).tanh()
        return hidden, second(hidden).sin().sum(), third(x).sin().sum()

    f = tarry.capture(function)
    for _ in range(4):
        x, outcomes = data(3, 4), []
        for call in (f, function):
            hidden, loss, other = call(x)
            hidden.retain_grad()
            hidden.register_hook(lambda grad: grad * 3)
            first.zero_grad()
            loss.backward()
            other.backward()
            outcomes.append((hidden.grad, first.weight.grad))
        assert_same(*outcomes)
    assert replays() == 2


def test_equal_gradients_do_not_share_memory():
    a, b = data(3).requires_grad_(), data(3).requires_grad_()
    f = tarry.capture(lambda x: (a + b) * x)
    for _ in range(4):
        a.grad = b.grad = None
        f(x := data(3)).sum().backward()
        a.grad.zero_()
        assert_same(b.grad, x)
    assert replays() == 2


def test_a_double_backward_of_a_replay_raises_and_is_right_from_then_on():
    f = tarry.capture(lambda x: x.sin())

    def second_derivative(x):
        (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)[0]

    x = data(3).requires_grad_()
    for _ in range(3):
        f(x).sum().backward()
    with pytest.raises(RuntimeError, match="create_graph"):
        second_derivative(x)
    assert_same([second_derivative(x) for _ in range(3)], [-x.sin()] * 3)


@pytest.mark.parametrize("first_swap", [0, 4])
def test_weights_that_are_swapped_between_the_passes(first_swap):
    layer, x = nn.Linear(4, 4).to("xla"), data(3, 4).requires_grad_()
    f, weight = tarry.capture(layer), layer.weight.data

    def gradient(call, swaps=True):
        layer.weight.data = weight.sign()
        y = call(x)
        if swaps:
            layer.weight.data = weight
        return torch.autograd.grad(y.sum(), x)

    for _ in range(first_swap):
        gradient(f, swaps=False)
    if first_swap:
        with pytest.raises(RuntimeError, match="is replaced before the backward pass"):
            gradient(f)
    assert_same([gradient(f) for _ in range(4)], [gradient(layer)] * 4)


SETTINGS = {
    "after the step": lambda group, step: (step(), group.__setitem__("lr", 0.03)),
    "for the step": lambda group, step: (
        group.__setitem__("lr", group["lr"] * 2),
        step(),
        group.__setitem__("lr", group["lr"] / 2),
    ),
    "before the step": lambda group, step: (group.__setitem__("lr", 0.01), step()),
}


@pytest.mark.parametrize("update", SETTINGS.values(), ids=SETTINGS)
def test_settings_that_change_inside_and_outside_the_step(update):
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Linear(4, 4).to("xla")
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        group = optimizer.param_groups[0]

        @wrap
        def step(x):
            model(x).sin().sum().backward()
            update(group, optimizer.step)
            optimizer.zero_grad()

        for i in range(16):
            step(data(3, 4))
            group |= {5: {"lr": 0.2}, 8: {"momentum": 0.5}, 12: {"weight_decay": 0.1}}.get(i, {})
        return model.state_dict(), optimizer.state_dict()["state"], group["lr"]

    assert_same(train(tarry.capture), train(tarry.compile))


def test_a_module_that_the_call_makes_is_replayed_after_torch_compile_has_run():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
    f, x = tarry.capture(lambda x: nn.Tanh()(x)), data(3)
    assert_same([f(x) for _ in range(4)], [x.tanh()] * 4)
    assert replays() == 2


def test_a_dropped_model_dies_while_its_capture_lives():
    @tarry.capture
    def step(model, optimizer, x):
        nn.MSELoss()(model(x), x).backward()
        optimizer.step()
        optimizer.zero_grad()

    forward = tarry.capture(lambda model, x: model(x))
    model, x = nn.Linear(4, 4).to("xla"), data(3, 4)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(4):
        step(model, optimizer, x), forward(model, x)
    state = optimizer.state[model.bias]["exp_avg"]
    references = [weakref.ref(each) for each in (model, model.weight, optimizer, state, x)]
    del model, optimizer, state, x
    gc.collect()
    assert replays() >= 3 and [each() for each in references] == [None] * 5


def test_a_trace_function_sees_every_call_and_a_profiler_does_no_harm():
    def function(x):
        return x + 1

    def trace(frame, event, _):
        seen.append(frame.f_code is function.__code__)

    f, x, seen, earlier = tarry.capture(function), data(3), [], sys.gettrace()
    with cProfile.Profile():
        assert_same([f(x) for _ in range(4)], [x + 1] * 4)
    sys.settrace(trace)
    try:
        results = [f(x) for _ in range(3)]
        assert sys.gettrace() is trace
    finally:
        sys.settrace(earlier)
    assert_same(results, [x + 1] * 3)
    assert sum(seen) == 3 and replays() == 2


def test_a_debugger_may_start_within_a_traced_call():
    def trace(frame, event, _):
        events.append(event)
        return trace

    def function(x):
        sys._getframe().f_trace = trace
        sys.settrace(trace)
        y = x + 1
        sys.settrace(None)
        return y

    f, events = tarry.capture(function), []
    for _ in range(4):
        f(data(3))
    assert events.count("line") >= 4 and "opcode" not in events and replays() == 0


def test_a_signal_handler_is_not_taken_for_a_part_of_the_call():
    state, x = types.SimpleNamespace(signalled=False), data(3)

    @tarry.capture
    def f(x):
        for _ in range(100_000):
            pass
        return x + 1

    earlier = signal.signal(signal.SIGUSR1, lambda *_: setattr(state, "signalled", True))
    try:
        f(x)
        (timer := threading.Timer(0.002, os.kill, (os.getpid(), signal.SIGUSR1))).start()
        f(x)
        timer.join()
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert state.signalled and gc.isenabled()
    state.signalled = False
    f(x)
    assert not state.signalled and replays() == 1


def test_threads_with_state_of_their_own_share_a_capture():
    local, wrong = threading.local(), []
    f = tarry.capture(lambda x: x * local.scale)

    def work(scale):
        for i in range(60):
            local.scale = scale + i // 30
            if f(torch.ones(2).to("xla")).tolist() != [local.scale] * 2:
                wrong.append((scale, i))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        threads = [threading.Thread(target=work, args=(10 * i,)) for i in range(3)]
        for each in (threading.Thread.start, threading.Thread.join):
            list(map(each, threads))
    finally:
        sys.setswitchinterval(interval)
    assert not wrong and replays() > 0 and gc.isenabled()


def test_a_view_as_another_dtype_depends_on_where_its_tensor_starts():
    rows, f = data(12), tarry.capture(lambda x: x.view(torch.int64) + 0)
    for start in (0, 0, 0, 2):
        assert_same(f(rows[start : start + 4]), rows[start : start + 4].view(torch.int64))
    with pytest.raises(RuntimeError, match="divisible"):
        f(rows[1:5])


def test_state_that_is_very_large_or_deep_is_refused_or_guarded_quickly():
    chain, shared, looped = None, (1,), []
    for _ in range(50_000):
        chain = types.SimpleNamespace(next=chain, n=0)
    for _ in range(60):
        shared = shared, shared
    looped += looped, looped

    def count_at_the_end(x):
        link = chain
        while link.next:
            link = link.next
        link.n += 1

    functions = {
        "it changes `...": count_at_the_end,
        "nested too deeply": lambda x: looped == [],
        "too much Python": lambda x: [(y := [i], len(y)) for i in range(100_000)] and None,
        "contains itself": lambda x: (y := [], y.append(y)),
        "had been traced yet": lambda x: len(shared),
    }
    for reason, function in functions.items():
        f = tarry.capture(function)
        with tarry.explain() as report:
            f(None), f(None)
        assert reason in str(report)


def test_a_program_that_has_turned_the_collector_off_is_replayed():
    f, x = tarry.capture(lambda x: x + len([(y := [i], len(y)) for i in range(400)])), data(3)
    gc.disable()
    try:
        young = [[] for _ in range(1_000_000)]
        assert_same([f(x) for _ in range(3)], [x + 400] * 3)
        assert replays() == 1 and young and not gc.isenabled()
    finally:
        gc.enable()
