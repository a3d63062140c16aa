"""A captured function gives what running its Python would, and runs that as seldom as it can."""

import collections
import copy
import dataclasses
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import custom_ops
import pytest
import torch
import torch.nn.functional as F
from support import ASYNCHRONOUS, executions, replays
from torch import nn

import tarry

pytestmark = pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")


def assert_same(got, want):
    torch.testing.assert_close(got, want, equal_nan=True, check_device=False)


class counted:
    """Counting inside the function would be an effect, and stop it from being replayed."""

    def __init__(self, function):
        self.captured, self.calls, self.first = tarry.capture(function), 0, replays()

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return self.captured(*args, **kwargs)

    @property
    def python_runs(self):
        return self.calls - (replays() - self.first)


def data(*shape):
    return torch.randn(*shape).to("xla")


def small_model():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def test_the_third_call_is_one_program_with_fresh_results(jit):
    weight = data(4, 4)
    f = counted(lambda x, *, scale: (x @ weight).tanh() * scale)
    inputs = [data(3, 4) for _ in range(5)]
    results = [f(x, scale=2) for x in inputs]
    before = executions()
    weight.mul_(2)
    tarry.sync()
    last = f(inputs[0], scale=2)
    assert f.python_runs == 2 and executions() == before + 2
    assert_same(results, [(x @ (weight / 2)).tanh() * 2 for x in inputs])
    assert_same(last, (inputs[0] @ weight).tanh() * 2)


def test_what_the_signature_tells_apart():
    def function(a, b, k):
        a.add_(1)
        return (a @ b.to(a.dtype)) * k / k

    f, square = counted(function), data(4, 4)
    calls = [
        lambda x: (x, square, 1),
        lambda x: (x, square, 1.5),
        lambda x: (x, square, 0.0),
        lambda x: (x, square, True),
        lambda x: (x, square, torch.tensor(3.0)),
        lambda x: (x, square, torch.tensor(4.0)),
        lambda x: (x, x, 1),
        lambda x: (x, x.t(), 1),
        lambda x: (x.t(), square, 1),
        lambda x: (x.double(), square, 1),
    ]
    for _ in range(3):
        for arguments in calls:
            x = data(4, 4)
            assert_same(function(*arguments(x.clone())), f(*arguments(x)))
    # The two CPU tensors have one key, and only a key's first call goes untraced.
    assert f.python_runs <= 2 * len(calls)


def test_modes_are_part_of_the_signature():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8)).to("xla")
    twin, f = copy.deepcopy(model), counted(model)
    for _ in range(4):
        for training, grad, casts in [
            (True, False, False),
            (False, False, False),
            (False, True, False),
            (False, False, True),
        ]:
            x = data(5, 6)
            with torch.set_grad_enabled(grad), torch.autocast("xla", enabled=casts):
                model.train(training)
                got, want = f(x), twin.train(training)(x)
            assert_same(got, want)
            assert got.requires_grad == grad
    assert f.python_runs == 7
    assert_same(model.state_dict(), twin.state_dict())


def test_slices_of_one_tensor_replay_wherever_they_start():
    rows, f = data(10, 4), counted(lambda x: (x.sum(0), x[1]))
    for i in range(8):
        assert_same(f(rows[i : i + 2]), (rows[i : i + 2].sum(0), rows[i + 1]))
    assert f.python_runs == 2
    absolute = tarry.capture(lambda x: x.as_strided((4,), (1,), 0) + 1)
    for i in (1, 1, 1, 3, 4):
        assert_same(absolute(rows[i]), rows[0] + 1)


@dataclasses.dataclass
class Cache:
    values: list
    length: torch.Tensor

    @classmethod
    def new(cls):
        return cls(
            [torch.zeros(6, 2, device="xla")], torch.zeros(1, dtype=torch.long, device="xla")
        )

    def add(self, x):
        self.values[0].index_copy_(0, self.length, x)
        self.length += 1


Pair = collections.namedtuple("Pair", "first second")


def test_objects_go_in_and_come_out():
    def function(x, cache):
        cache.add(x)
        y = x * 2
        return {"cache": cache, "pair": Pair(y, [y, x]), "max": y.max(1), "new": Cache([y + 1], x)}

    f, caches = counted(function), [Cache.new(), Cache.new()]
    for cache in caches:
        inputs = [data(1, 2) for _ in range(4)]
        for x in inputs:
            got = f(x, cache)
            assert got["cache"] is cache and got["new"].length is x
            assert got["pair"].first is got["pair"].second[0] and got["pair"].second[1] is x
            assert_same((got["max"].values, got["new"].values), ((2 * x).amax(1), [2 * x + 1]))
        assert_same(cache.values[0][:4], torch.cat(inputs))
    assert f.python_runs == 2


REPLACEMENTS = {
    "parameter": lambda m: setattr(m[0], "weight", nn.Parameter(data(8, 6))),
    "data": lambda m: setattr(m[0].weight, "data", data(8, 6)),
    "buffer": lambda m: setattr(m[1], "running_mean", data(8)),
    "to none": lambda m: setattr(m[3], "bias", None),
    "module": lambda m: m.__setitem__(2, nn.ReLU()),
    "added module": lambda m: m.append(nn.ReLU()),
    "hook": lambda m: m[0].register_forward_hook(lambda _, __, y: -y),
    "loaded": lambda m: m.load_state_dict(small_model().state_dict()),
}


@torch.no_grad()
@pytest.mark.parametrize("replace", REPLACEMENTS.values(), ids=REPLACEMENTS)
@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_replacement_is_noticed(replace, is_hidden):
    model, x = small_model().to("xla").eval(), data(5, 6)
    reference = weakref.ref(model)
    f = counted((lambda x: reference()(x)) if is_hidden else model)
    kept = [each.detach() for each in model.state_dict().values()]
    for _ in range(3):
        f(x)
    replace(model)
    for _ in range(4):
        assert_same(f(x), model(x))
    assert f.python_runs <= 4 and kept


def test_what_a_function_closes_over_is_watched():
    first, on_host, table = data(3), torch.ones(3), {"bias": data(3)}
    kept = first, table["bias"]

    def function(x):
        return x * first + on_host.to("xla") + table["bias"]

    f = tarry.capture(function)
    for step in range(16):
        x = first if step < 3 else data(3)
        assert_same(f(x), function(x))
        if step == 6:
            first = data(3)
        if step == 9:
            on_host.numpy()[0] = 5
        if step == 12:
            table["bias"] = data(3)
    assert kept


def test_random_numbers_are_those_of_an_uncaptured_call():
    def function(x):
        return F.dropout(x) + torch.randn_like(x), torch.multinomial(x.exp(), 1)

    f, x, runs = counted(function), data(4, 50), []
    for call in (function, f):
        torch.manual_seed(1)
        runs.append([call(x) for _ in range(5)])
    assert_same(*runs)
    assert f.python_runs == 2


def test_a_failed_launch_loses_nothing():
    table, total = data(5, 2), torch.zeros(2, device="xla")
    f = counted(lambda i: total.add_(F.embedding(i, table).sum(0)) * 2)
    for _ in range(3):
        f(torch.tensor([1], device="xla"))
    with pytest.raises(IndexError):
        f(torch.tensor([7], device="xla"))
        tarry.sync(wait=True)
    assert_same(f(torch.tensor([1], device="xla")), 8 * table[1])
    assert f.python_runs <= 3


def test_effects_run_at_each_launch():
    f, x = counted(lambda x: custom_ops.note(x * 2, "seen")), torch.ones(2, device="xla")
    custom_ops.calls.clear()
    for _ in range(4):
        f(x.add_(1))
    tarry.sync(wait=True)
    assert custom_ops.calls == [("seen", 4.0 * i) for i in range(2, 6)] and f.python_runs == 3


def test_assertions_run_at_each_launch():
    f = counted(lambda x: torch._assert_async(x.sum() > 0))
    for _ in range(3):
        f(torch.ones(2, device="xla"))
    with pytest.raises(RuntimeError, match="nonzero"):
        f(torch.zeros(2, device="xla"))
        tarry.sync(wait=True)
    assert f.python_runs <= 3


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01),
    "adam by tensor": lambda p: torch.optim.Adam(p, 0.01, foreach=False),
    "fused adam": lambda p: torch.optim.Adam(p, 0.01, fused=True),
    "radam": lambda p: torch.optim.RAdam(p, 0.01),
    "nadam": lambda p: torch.optim.NAdam(p, 0.01),
    "adagrad": lambda p: torch.optim.Adagrad(p, 0.01, lr_decay=0.1),
}


def train(make_optimizer, wrap, clears_first=False, schedules_inside=False):
    torch.manual_seed(0)
    model = small_model().to("xla")
    optimizer = make_optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)

    def step(x, y):
        if clears_first:
            optimizer.zero_grad()
        loss = F.cross_entropy(F.dropout(model(x), 0.1), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        if not clears_first:
            optimizer.zero_grad()
        if schedules_inside:
            schedule.step()
        return loss

    step, losses = wrap(step), []
    for _ in range(14):
        losses.append(step(data(5, 6), torch.randint(3, (5,)).to("xla")).item())
        if not schedules_inside:
            schedule.step()
    # A bias before a batch norm has only rounding for a gradient, which Adam magnifies.
    weights = [
        (p, p.grad, optimizer.state[p]) for name, p in model.named_parameters() if name != "0.bias"
    ]
    return step, (losses, weights, optimizer.state_dict()["param_groups"][0]["lr"])


@pytest.mark.parametrize("clears_first", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_whole_training_step(name, clears_first):
    step, got = train(OPTIMIZERS[name], counted, clears_first)
    assert_same(got, train(OPTIMIZERS[name], tarry.compile, clears_first)[1])
    # RAdam changes its formula after five steps.
    assert step.python_runs <= (5 if name == "radam" else 3)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_a_whole_training_step_under_a_default_device(name):
    with torch.device("xla"):
        step, got = train(OPTIMIZERS[name], counted)
        assert_same(got, train(OPTIMIZERS[name], tarry.compile)[1])
    # PyTorch 2.11 makes Adam's count on the default device, and reads its value in every step.
    _, weights, _ = got
    reads_count = any("step" in state and not state["step"].is_cpu for _, _, state in weights)
    assert step.python_runs <= 3 or reads_count


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_counts_of_steps_may_differ_and_be_changed(kind):
    def run(wrap):
        torch.manual_seed(0)
        model = nn.Linear(6, 3).to("xla")
        optimizer = kind(model.parameters(), 0.01)

        @wrap
        def step(x):
            model(x).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        for i in range(20):
            step(data(5, 6))
            if i in (0, 8):
                optimizer.state[model.bias]["step"] += 3
            if i == 12:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return model.state_dict(), optimizer.state_dict()["state"]

    assert_same(run(tarry.capture), run(tarry.compile))


def test_a_schedule_inside_the_step_keeps_running():
    runs = [
        train(OPTIMIZERS["sgd"], wrap, schedules_inside=True) for wrap in (counted, tarry.compile)
    ]
    assert_same(runs[0][1], runs[1][1])


def test_gradients_accumulate_across_launches():
    model = nn.Linear(6, 3).to("xla")
    twin, f = copy.deepcopy(model), counted(lambda x: model(x).sin().sum().backward())
    for step in range(12):
        f(x := data(5, 6))
        twin(x).sin().sum().backward()
        assert_same(model.weight.grad, twin.weight.grad)
        if step % 3 == 2:
            model.zero_grad(), twin.zero_grad()
    assert f.python_runs == 3


def test_a_failed_step_is_not_counted():
    table = nn.Embedding(5, 2).to("xla")
    optimizer = torch.optim.Adam(table.parameters())

    @tarry.capture
    def step(i):
        table(i).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(4):
        step(torch.tensor([1], device="xla"))
    before = table.weight.detach().cpu()
    with pytest.raises(IndexError):
        step(torch.tensor([7], device="xla"))
        tarry.sync(wait=True)
    assert ASYNCHRONOUS or optimizer.state[table.weight]["step"] == 4
    assert_same(table.weight, before)


def test_results_are_differentiated_from_outside():
    model, head = small_model().to("xla"), data(3, 3).requires_grad_()

    def function(x):
        y = model(x)
        return y.sigmoid(), (y @ head).sum(1), y.argmax(1), y * 2

    f = counted(function)
    for used in [(0,), (1,), (0, 1, 3), (0,), (1, 3), (0, 1, 3)]:
        x, gradients = data(5, 6).requires_grad_(), []
        for call in (f, function):
            # Two calls are in flight, and the argument depends on a weight that they use too.
            results = [call(x * model[0].weight[0] * k) for k in (1, 2)]
            loss = sum(each[i].sin().sum() for each in results for i in used)
            inputs = [x, head, *model.parameters()]
            gradients.append(torch.autograd.grad(loss, inputs, allow_unused=True))
        assert_same(*gradients)
    assert f.python_runs == 2


def test_a_change_before_the_backward_pass_is_refused_as_in_eager():
    layer = nn.Linear(4, 4).to("xla")
    f, x = counted(layer), data(2, 4).requires_grad_()
    for _ in range(3):
        f(x).relu_().sum().backward()
    y = f(x)
    with torch.no_grad():
        layer.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    assert f.python_runs == 2


def test_captures_are_bounded_and_die_with_their_model():
    model = nn.Linear(4, 4).to("xla").requires_grad_(False)
    model.forward = tarry.capture(model.forward)
    f, x = counted(lambda x, k: model(x) * k), data(2, 4)
    for k in [*range(257), 0]:
        f(x, k), f(x, k), f(x, k)
    assert f.python_runs == 2 * 258
    for _ in range(3):
        model(x)
    weight = weakref.ref(model.weight)
    model = f = None
    gc.collect()
    assert weight() is None


def test_tracing_backs_off_while_it_gains_nothing_and_then_recovers():
    scale, x = [0], data(3)
    f = counted(lambda x: x * scale[0])
    with tarry.explain() as report:
        for scale[0] in range(40):
            assert_same(f(x), x * scale[0])
        scale[0] = -1
        for _ in range(70):
            f(x)
    assert "`scale[0]` has changed" in str(report)
    assert 41 < f.python_runs < 106


def test_threads_share_a_capture():
    model = small_model().to("xla").eval().requires_grad_(False)
    f, inputs = counted(model), torch.randn(60, 5, 6)
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda x: f(x.to("xla")).cpu(), inputs))
    assert_same(got, [model(x.to("xla")) for x in inputs])
    assert f.python_runs < 20


class Scaled(nn.Linear):
    @tarry.capture
    def forward(self, x):
        return super().forward(x) * 2


def test_a_method_serves_each_instance_and_pickles():
    layers, x = [Scaled(4, 4).to("xla") for _ in range(2)], data(2, 4)
    layers.append(pickle.loads(pickle.dumps(tarry.capture(layers[0]))))
    for layer in layers * 4:
        assert_same(layer(x), F.linear(x, layer.weight, layer.bias) * 2)
    with pytest.raises(TypeError, match=r"tarry\.capture needs a function or module, not int"):
        tarry.capture(3)
