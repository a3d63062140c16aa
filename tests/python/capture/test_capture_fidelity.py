"""Training and autograd around a captured function give what they give on the CPU without it."""

import collections
import contextvars
import io
import itertools
import logging
import operator
import os
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from capture_cases import _batch, _captured, _mlp, _trainer, _warmed, _weights
from stress_cases import _fill, _read
from support import assert_same, replays
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize, prune
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from _tarry.native import C

pytestmark = pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")


@pytest.fixture(autouse=True)
def as_installed(clean_device):
    C.set_jit_mode(C.JitMode.auto)


class Decaying(torch.optim.Adam):
    def step(self):
        for group in self.param_groups:
            group["lr"] *= 0.9
        super().step()


class ReadsItsCount(torch.optim.Adam):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter, state in self.state.items():
            parameter.mul_(1 - 0.1 / state["step"].item())


class ScalesByItsDefaults(torch.optim.SGD):
    def _init_group(self, group, *lists):
        for parameter in group["params"]:
            parameter.grad.mul_(100 * self.defaults["lr"])
        return super()._init_group(group, *lists)


def step_twice(_, optimizer):
    once = optimizer.step
    optimizer.step = lambda: (once(), once())


def setting(**values):
    return lambda _, optimizer: optimizer.param_groups[0].update(values)


def reset_counts(_, optimizer):
    for state in optimizer.state.values():
        state["step"].zero_()


CHANGES = {
    "frozen": lambda model, _: model[0].requires_grad_(False),
    "numbers": setting(betas=(0.5, 0.9), eps=1e-3, weight_decay=0.1),
    "flag": setting(maximize=True),
    "numpy rate": setting(lr=np.float64(0.02)),
    "no rate": setting(lr=0),
    "no state": lambda _, optimizer: optimizer.state.clear(),
    "counts": reset_counts,
    "two steps": step_twice,
    "gradient": lambda model, _: setattr(model[0].bias, "grad", torch.ones_like(model[0].bias)),
    "global hook": lambda *_: register_module_forward_hook(lambda _, __, y: y * 0.9),
    "backward hook": lambda model, _: model[2].register_full_backward_pre_hook(
        lambda _, gradients: (-gradients[0],)
    ),
    "global step hook": lambda *_: register_optimizer_step_pre_hook(
        lambda optimizer, *_: optimizer.param_groups[0].update(lr=0.03)
    ),
    "pruned": lambda model, _: prune.l1_unstructured(model[0], "weight", 0.5),
    "parametrized": lambda model, _: parametrize.register_parametrization(
        model[0], "weight", nn.Tanh()
    ),
}
OPTIMIZERS = {
    "tensor rate": lambda weights, rate: torch.optim.Adam(
        weights, torch.tensor(rate), foreach=False
    ),
    "radam": torch.optim.RAdam,
    "nadam": torch.optim.NAdam,
    "decaying": Decaying,
    "reads its count": ReadsItsCount,
}


def train(device, make_optimizer, change):
    model = _mlp(device)
    optimizer = make_optimizer(model.parameters(), 0.01)
    step, losses = _trainer(model, optimizer, device), []
    for i in range(20):
        if i == 8:
            handle = change(model, optimizer)
        if i == 14 and isinstance(handle, RemovableHandle):
            handle.remove()
        losses.append(_read(step(*_batch(device, i))))
    return losses, _weights(model), [float(each["step"]) for each in optimizer.state.values()]


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_steps(change):
    assert_same(train("xla", torch.optim.Adam, change), train("cpu", torch.optim.Adam, change))
    assert replays() >= 6


@pytest.mark.parametrize("kind", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_optimizers_with_state_on_the_host(kind):
    def change(model, optimizer):
        reset_counts(model, optimizer)
        optimizer.param_groups[0]["lr"] *= 2

    assert_same(train("xla", kind, change), train("cpu", kind, change))


def test_a_number_that_a_step_reads_from_outside_its_groups():
    def change(_, optimizer):
        optimizer.defaults["lr"] *= 3

    assert_same(*(train(each, ScalesByItsDefaults, change) for each in ("xla", "cpu")))
    assert replays() > 0


def last_of(function, device, calls=4):
    captured = _captured(function, device)
    return [captured(_batch(device, i)[0]) for i in range(calls)][-1]


def a_view_of_an_older_tensor_takes_a_history(device, weight):
    rows = torch.zeros(2, 4, device=device)
    last_of(lambda _: rows[0], device).add_(weight)
    rows.sum().backward()


def a_view_of_another_result_takes_a_history(device, weight):
    whole, row = last_of(lambda x: ((y := x * 2)[1:], y[1]), device)
    row.add_(weight)
    whole.sum().backward()


def a_write_to_the_base_of_a_saved_result_is_noticed(device, weight):
    rows = torch.ones(2, 4, device=device)
    loss = (last_of(lambda _: rows.detach(), device) * weight).sum()
    rows.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def results_are_made_in_the_functions_own_mode(device, weight):
    inferred = last_of(torch.inference_mode()(lambda x: (x + 1, weight.detach())), device)
    return inferred[0].is_inference()


def the_hook_of_an_unused_head_does_not_run(device, weight):
    head, calls = torch.ones(4, device=device, requires_grad=True), []
    head.register_hook(calls.append)
    last_of(lambda x: ((y := x * weight).sin(), y * head), device)[0].sum().backward()
    return calls, head.grad is None


def results_whose_shared_history_saves_nothing_are_differentiated_in_turn(device, weight):
    for each in last_of(lambda x: ((y := x + weight).sin(), y.cos()), device):
        each.sum().backward()


def an_unused_result_may_be_changed(device, weight):
    unused, used = last_of(lambda x: ((y := x * weight).exp(), y.cos()), device)
    unused.add_(1)
    used.sum().backward()


def many_results_share_a_history(device, weight):
    results = last_of(lambda x: [(x * weight).tanh().cumsum(0) ** 2 * k for k in range(12)], device)
    sum(results[::5]).sum().backward()


def a_stored_state_is_differentiated_through_time(device, weight):
    state = types.SimpleNamespace(hidden=torch.zeros(6, 4, device=device))

    def cell(x):
        state.hidden = ((state.hidden + x) * weight).tanh()

    last_of(cell, device, calls=8)
    state.hidden.sum().backward()


def a_leaf_that_the_call_makes_has_its_gradient(device, weight):
    def slope(x):
        (x := x.detach().requires_grad_()).mul(weight).sin().sum().backward()
        return x.grad

    return last_of(slope, device)


@pytest.mark.parametrize(
    "case",
    [
        a_view_of_an_older_tensor_takes_a_history,
        a_view_of_another_result_takes_a_history,
        a_write_to_the_base_of_a_saved_result_is_noticed,
        results_are_made_in_the_functions_own_mode,
        the_hook_of_an_unused_head_does_not_run,
        results_whose_shared_history_saves_nothing_are_differentiated_in_turn,
        an_unused_result_may_be_changed,
        many_results_share_a_history,
        a_stored_state_is_differentiated_through_time,
        a_leaf_that_the_call_makes_has_its_gradient,
    ],
)
def test_autograd_sees_a_replay_as_it_would_the_function(case):
    def run(device):
        weight = torch.linspace(0.5, 1, 4).to(device).requires_grad_()
        return case(device, weight), weight.grad

    assert_same(run("xla"), run("cpu"))
    assert replays() > 0


def a_file(device, tmp_path):
    (path := tmp_path / device).write_text("1")
    call = _warmed(lambda x: x * float(path.read_text()), device)
    path.write_text("2")
    return call()


def a_log_that_is_turned_on(device, _):
    logger, text = logging.getLogger(f"captured on {device}"), io.StringIO()
    logger.setLevel(logging.ERROR)
    logger.addHandler(logging.StreamHandler(text))
    call = _warmed(lambda x: logger.warning("called") or x + 1, device)
    logger.setLevel(logging.INFO)
    return call(), call(), text.getvalue().count("called")


def a_warning(device, _):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _warmed(lambda x: F.mse_loss(x, x[:1]), device)
    return len([each for each in caught if "target size" in str(each.message)])


def another_class(device, _):
    call = _warmed(model := _mlp(device), device)
    model[1].__class__ = nn.Sigmoid
    return call()


def a_patched_method_of_tensors(device, _):
    call = _warmed(lambda x: x.sin(), device)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(torch.Tensor, "sin", torch.Tensor.cos)
        return call()


def a_patched_op(device, _):
    call = _warmed(lambda x: torch.ops.aten.sin(x), device)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(torch.ops.aten, "sin", torch.cos)
        return call()


def a_class_behind_an_alias(device, _):
    class Rows(list):
        scale = 2

    alias = Rows[int]
    call = _warmed(lambda x: x * alias.scale, device)
    Rows.scale = 3
    return call()


def the_key_of_an_itemgetter(device, _):
    pick = operator.itemgetter(rows := [0])
    call = _warmed(lambda x: pick(x), device)
    rows[0] = 2
    return call()


def a_container_whose_method_c_code_calls(device, _):
    scores, log = {1: 1, 2: 2}, []
    best = _warmed(lambda x: x * max([1, 2], key=scores.get), device)
    _warmed(lambda x: x * len([*map(log.append, [1])]), device)
    scores[1] = 3
    return best(), log


def classes_in_a_nested_tuple(device, _):
    layer, kinds = nn.Tanh(), (nn.Tanh,)
    call = _warmed(lambda x: x * isinstance(layer, (nn.ReLU, kinds)), device)
    kinds = (nn.Sigmoid,)
    return call()


def indices_that_a_sequence_gives(device, _):
    rows = collections.UserList([[0, 1]])
    call = _warmed(lambda x: x[rows, :], device)
    rows[0][0] = 2
    return call()


def the_bound_of_a_deque(device, _):
    window = collections.deque([1], 1)
    call = _warmed(lambda x: x * len(window + window), device)
    window = collections.deque([1], 4)
    return call()


def the_factory_of_a_defaultdict(device, _):
    table = collections.defaultdict(lambda: 2)
    call = _warmed(lambda x: x * (table | {})["absent"], device)
    table.default_factory = lambda: 3
    results = [call()]
    table.default_factory = itertools.count().__next__
    return results + [call() for _ in range(4)]


def a_field_that_a_tuple_does_not_list(device, _):
    status = os.stat_result(range(10), {"st_mtime": 8.25})
    call = _warmed(lambda x: x * status.st_mtime, device)
    status = os.stat_result(range(10), {"st_mtime": 8.75})
    return call()


def what_c_code_prints_and_compares(device, _):
    def function():
        pass

    cells, method = (types.CellType(1), types.CellType(1)), staticmethod(function)
    call = _warmed(lambda x: x * len(str(method)) + (cells[0] == cells[1]), device)
    function.__qualname__ = "f"
    renamed = [call() for _ in range(3)]
    cells[0].cell_contents = 2
    return renamed, call()


def a_context_variable_that_is_set_to_its_default(device, _):
    variable = contextvars.ContextVar("scale", default=2)
    call = _warmed(lambda x: x * variable.get(3), device)
    variable.set(2)
    return call()


def the_order_of_new_keys(device, _):
    def function(x):
        seen["first"] = seen.get("second", x) * 2
        seen["second"] = x * 3

    f, seen = _captured(function, device), {}
    for i in range(5):
        seen.clear()
        f(_batch(device, i)[0])
    return list(seen.values())


def a_counter_behind_a_ufunc(device, _):
    count = np.frompyfunc(itertools.count().__next__, 0, 1)
    return _warmed(lambda x: x * count(), device)()


def the_exception_that_the_caller_handles(device, _):
    def raises_again(x):
        try:
            raise
        except (RuntimeError, KeyError) as error:
            return x * isinstance(error, KeyError)

    def reads_the_context(x):
        try:
            raise ValueError
        except ValueError as error:
            return x * (error.__context__ is None)

    calls = [_warmed(each, device) for each in (raises_again, reads_the_context)]
    try:
        raise KeyError
    except KeyError:
        return [each() for each in calls]


def the_dtype_of_a_gradient(device, _):
    weight = torch.ones(4, device=device, requires_grad=True)
    step = _captured(lambda x: (weight * x).sum().backward(), device)
    for dtype in [torch.float32] * 5 + [torch.float64]:
        weight.grad = None
        weight.grad_dtype = dtype
        step(_batch(device, 0)[0])
    return weight.grad


def a_draw_that_is_taken_back(device, _):
    def function(x):
        with torch.random.fork_rng(devices=[]):
            return x + torch.rand(())

    torch.manual_seed(0)
    call = _warmed(function, device)
    return torch.rand(1), call()


def a_tangent(device, _):
    f, x = _captured(torch.sin, device), _batch(device, 0)[0]
    with forward_ad.dual_level():
        duals = [x, x, x, *(forward_ad.make_dual(x, x + i) for i in range(3))]
        return [forward_ad.unpack_dual(f(each)).tangent for each in duals]


def a_buffer_that_a_hook_updates(device, _):
    torch.manual_seed(0)
    layer = nn.utils.spectral_norm(_fill(nn.Linear(4, 3), 0)).to(device)
    (last_of(layer, device).sum() + layer.weight.sum()).backward()
    return layer.weight_u, layer.weight_orig.grad


@pytest.mark.parametrize(
    "case",
    [
        a_file,
        a_log_that_is_turned_on,
        a_warning,
        another_class,
        a_patched_method_of_tensors,
        a_patched_op,
        a_class_behind_an_alias,
        the_key_of_an_itemgetter,
        a_container_whose_method_c_code_calls,
        classes_in_a_nested_tuple,
        indices_that_a_sequence_gives,
        the_bound_of_a_deque,
        the_factory_of_a_defaultdict,
        a_field_that_a_tuple_does_not_list,
        what_c_code_prints_and_compares,
        a_context_variable_that_is_set_to_its_default,
        the_order_of_new_keys,
        a_counter_behind_a_ufunc,
        the_exception_that_the_caller_handles,
        the_dtype_of_a_gradient,
        a_draw_that_is_taken_back,
        a_tangent,
        a_buffer_that_a_hook_updates,
    ],
)
def test_what_else_a_call_may_depend_on(case, tmp_path):
    assert_same(case("xla", tmp_path), case("cpu", tmp_path))


@pytest.mark.patches("registrations_are_counted")
@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel")
def test_an_op_that_gets_another_kernel():
    library, x = torch.library.Library("captured", "DEF"), _batch("cpu", 0)[0]
    library.define("wave(Tensor x) -> Tensor")
    library.impl("wave", lambda x: x.sin(), "CompositeImplicitAutograd")
    call = _warmed(lambda x: torch.ops.captured.wave(x), "xla")
    assert_same(call(), x.sin())
    assert replays() > 0
    library.impl("wave", lambda x: x.cos(), "CompositeImplicitAutograd", allow_override=True)
    assert_same(call(), x.cos())
