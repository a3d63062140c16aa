"""What a captured graph could get silently wrong: constants, aliasing, randomness and autocast."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import custom_ops
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same, count, executions, run_python, twin
from torch._higher_order_ops import map as map_op
from torch._higher_order_ops import scan
from torch.utils.checkpoint import checkpoint

import tarry
from _tarry.torch_internals import decompositions

X = torch.arange(1.0, 13).view(3, 4) / 8


@pytest.fixture(params=["cpu", "xla"])
def device(request):
    torch._dynamo.reset()
    return request.param


def compiled(function, **options):
    return torch.compile(function, backend="tarry", fullgraph=True, **options)


def weights(x, first=1.0):
    return x.new_tensor([first, 2, -3, 4])


def branch(x):
    return torch.cond(x.sum() > 0, lambda t: t * weights(t), lambda t: t - weights(t, 7.0), (x,))


def loop(x):
    def test(i, _):
        return i < i.new_tensor([1, 2]).sum()

    return torch.while_loop(test, lambda i, t: (i + 1, branch(t)), (x.new_zeros(()), x))[1]


@torch.compiler.nested_compile_region
def region(x):
    return (x + weights(x)).sin()


CONTROL = {
    "cond": (branch, lambda x: x * weights(x) if x.sum() > 0 else x - weights(x, 7.0)),
    "cond in a loop": (
        loop,
        lambda x: CONTROL["cond"][1](CONTROL["cond"][1](CONTROL["cond"][1](x))),
    ),
    "scan": (
        lambda x: scan(lambda c, t: (c + t * weights(t), c + t), x[0] * 0, x)[1],
        lambda x: (x * weights(x)).cumsum(0) - x * weights(x) + x,
    ),
    "map": (lambda x: map_op(lambda t: t * weights(t), x), lambda x: x * weights(x)),
    "region": (
        lambda x: region(region(x) * weights(x, 5.0)),
        lambda x: ((x + weights(x)).sin() * weights(x, 5.0) + weights(x)).sin(),
    ),
}


@pytest.mark.parametrize("name", CONTROL)
def test_constants_in_subgraphs(name, device):
    function, plain = CONTROL[name]
    ours = compiled(function)
    for x in (X, -X):
        assert_same(ours(x.to(device)), plain(x))


@pytest.mark.parametrize("name", ["cond", "region"])
def test_constants_in_the_gradients_of_subgraphs(name, device):
    function, plain = CONTROL[name]
    x, y = X.clone().requires_grad_(), twin(X, device).requires_grad_()
    got = torch.autograd.grad(compiled(function)(y).square().sum(), y)
    assert_same(got, torch.autograd.grad(plain(x).square().sum(), x))


@pytest.mark.filterwarnings("ignore:This program is not one StableHLO")
@pytest.mark.parametrize("name", CONTROL)
def test_constants_in_exported_subgraphs(name, tmp_path):
    function, plain = CONTROL[name]
    module = type("Function", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()
    tarry.export(torch.export.export(module, (X,))).save(tmp_path / "bundle")
    loaded = tarry.load(tmp_path / "bundle").module()
    for x in (X, -X, X.to("xla")):
        assert_same(loaded(x), plain(x.cpu()))


def test_a_loop_that_never_runs_returns_a_copy(device):
    function = lambda x: torch.while_loop(lambda t: t.sum() < 0, lambda t: (t + 1,), (x,))[0]  # noqa: E731
    x = twin(X, device)
    compiled(function)(x).zero_()
    assert_same(x, X)


def update_both(a, b):
    a += 1
    first = b * 2
    b *= 3
    return first, a + 0


def wrapping(*parts):
    return lambda array: [torch.from_numpy(array[part]) for part in parts]


OVERLAPS = {
    "apart": wrapping(np.s_[:4], np.s_[4:]),
    "in part": wrapping(np.s_[:4], np.s_[2:6]),
    "the other way": wrapping(np.s_[3:7], np.s_[:4]),
    "through DLPack": lambda a: [torch.from_dlpack(a[:4]), torch.from_dlpack(a[1:5])],
    "in one storage": lambda a: [(t := torch.from_numpy(a))[:4], t[2:6]],
    "elsewhere in one storage": lambda a: [(t := torch.from_numpy(a))[3:7], t[:4]],
    "interleaved": wrapping(np.s_[::2], np.s_[1::2]),
    "as another dtype": lambda a: [torch.from_numpy(a)[:4], torch.frombuffer(a, dtype=torch.uint8)],
}


def assert_follows_eager(ours, names):
    for name in names:
        got, want = np.arange(8, dtype=np.float32), np.arange(8, dtype=np.float32)
        results = ours(*OVERLAPS[name](got)), update_both(*OVERLAPS[name](want))
        assert_same((results[0], torch.tensor(got)), (results[1], torch.tensor(want)), msg=name)


@pytest.mark.parametrize("first", ["apart", "in part", "in one storage"])
def test_arguments_that_overlap_otherwise_than_the_first_calls(first):
    torch._dynamo.reset()
    assert_follows_eager(compiled(update_both, dynamic=False), [first, *OVERLAPS])


def test_views_that_overlap_only_in_a_later_call(device):
    ours, x, y = compiled(update_both), X.clone(), twin(X, device)
    for rows in [(0, 1), (2, 2), (1, 0)]:
        assert_same((ours(*(y[i] for i in rows)), y), (update_both(*(x[i] for i in rows)), x))
    # The calls that overlap nothing stay compiled.
    assert device == "xla" or executions() == 2


def test_arguments_of_an_export_that_overlap():
    module = type("Function", (torch.nn.Module,), {"forward": staticmethod(update_both)})()
    program = torch.export.export(module, (torch.ones(4), torch.ones(4)))
    assert_follows_eager(tarry.export(program).module(), list(OVERLAPS)[:-1])
    functional = tarry.export(program.run_decompositions()).module()
    assert_follows_eager(functional, ["apart", "interleaved"])
    with pytest.raises(ValueError, match="writes 'a', which shares memory"):
        assert_follows_eager(functional, ["in part"])


@pytest.mark.parametrize("exported", [False, True])
def test_each_draw_in_a_mixed_graph_follows_its_own_generator(exported, tmp_path):
    def function(x):
        return torch.rand_like(x), x + (
            F.dropout(torch.randn(4), 0.5) + torch.empty(4).uniform_()
        ).to(x.device)

    ours, x = compiled(function), X.to("xla")
    if exported:
        module = type("Function", (torch.nn.Module,), {"forward": staticmethod(function)})()
        tarry.export(torch.export.export(module, (x,))).save(tmp_path / "bundle")
        ours = tarry.load(tmp_path / "bundle").module()
    on_cpu, on_device = torch.get_rng_state(), torch.xla.get_rng_state()
    first = ours(x)
    torch.set_rng_state(on_cpu)
    second = ours(x)
    torch.xla.set_rng_state(on_device)
    third = ours(x)
    same = [[torch.equal(*pair) for pair in zip(first, y, strict=True)] for y in (second, third)]
    assert same == [[False, True], [True, False]]


@torch.library.custom_op("tests::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)


@torch.compiler.nested_compile_region
def dropping_region(x):
    return F.dropout(x, 0.5)


def noisy(x):
    """It is its own gradient, if both passes have the same random numbers."""
    y = F.dropout(x.exp(), 0.3) * torch.randn_like(x) * noise(x.detach())
    return F.dropout(y, 0.2) * torch.empty_like(x).uniform_()


RECOMPUTED = {
    "checkpoint": (lambda x: checkpoint(noisy, x, use_reentrant=False), 1.0),
    "around a region": (
        lambda x: checkpoint(lambda t: dropping_region(t.exp()), x, use_reentrant=False),
        1.0,
    ),
    "no budget": (noisy, 0.0),
    "a small budget": (noisy, 0.1),
}


@pytest.mark.patches("save_no_generator_states", "save_what_was_drawn")
@pytest.mark.parametrize("name", RECOMPUTED)
def test_recomputation_draws_nothing(name, device):
    function, budget = RECOMPUTED[name]
    x = torch.linspace(-1, 1, 99).to(device).requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = compiled(function)(x)
    states = torch.get_rng_state(), torch.xla.get_rng_state()
    y.sum().backward()
    assert_same(x.grad, y.cpu())
    assert_same((torch.get_rng_state(), torch.xla.get_rng_state()), states)


def test_a_checkpoint_keeps_only_its_input_and_its_masks(device):
    def block(x):
        heads = F.dropout(x.sin(), 0.5).square().view(1, 1, 3, 4)
        return F.scaled_dot_product_attention(heads, heads, heads).sin()

    y = compiled(lambda x: checkpoint(block, x, use_reentrant=False))(
        twin(X, device).requires_grad_()
    )
    assert sorted(str(t.dtype) for t in y.grad_fn.saved_tensors) == ["torch.bool", "torch.float32"]
    assert executions() == 1


@pytest.mark.patches("merge_no_draws")
def test_equal_random_calls_draw_apart(device):
    function = lambda x: x * (torch.randn_like(x) - torch.randn_like(x))  # noqa: E731
    assert compiled(function)(twin(X, device).requires_grad_()).cpu().all()


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("recomputed", [False, True])
def test_autocast_switched_inside(device, outside, recomputed):
    def switched(x, w):
        with torch.autocast(x.device.type, enabled=not outside):
            y = x.float() @ w
        return y, x @ w.t().t()

    def function(x, w):
        return checkpoint(switched, x, w, use_reentrant=False) if recomputed else switched(x, w)

    def outcome(function, device):
        x, w = twin(X.sin(), device), twin(X.t().cos(), device).requires_grad_()
        with torch.autocast(device, enabled=outside):
            results = function(x, w)
        exact = results[0 if outside else 1]
        return results, torch.autograd.grad(exact.square().sum(), w)

    assert_same(outcome(compiled(function), device), outcome(function, "cpu"))


def test_threads_share_a_function_that_is_still_being_split(device):
    def function(x, row):
        x[0] += 1
        y = custom_ops.twice(x).cumsum(1)[row]
        return y.masked_select(y > -1).sum() + y

    module = type("Function", (torch.nn.Module,), {"forward": lambda _, *a: function(*a)})()
    shapes = {"a": ({1: torch.export.Dim.AUTO}, None)}
    program = torch.export.export(module, (X.clone(), torch.tensor([1, 2])), dynamic_shapes=shapes)
    ours, start = tarry.export(program).module(), threading.Barrier(4)

    def serve(seed):
        start.wait()
        for i in range(12):
            x, row = torch.full((3, 2 + (seed + i) % 3), float(i)), torch.tensor([0, seed % 3])
            y = twin(x, device)
            assert_same((ours(y, row.to(device)), y), (function(x, row), x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))


def test_captures_past_the_bound_are_made_again():
    ours = compiled(lambda x: x + 1, dynamic=True)
    for size in [*range(2, 262), 261, 2]:
        assert_same(ours(torch.zeros(size)), torch.ones(size))
    assert count("xla::add") == 261


def test_a_refusal_within_a_region_repeats_no_write():
    def function(x):
        x += 1
        return custom_ops.bump(x[1:]), x[x > 2].sum()

    module = type("Function", (torch.nn.Module,), {"forward": staticmethod(function)})()
    ours = tarry.compile(tarry.export(torch.export.export(module, (X.clone(),))).module())
    x, y = X.clone(), twin(X, "xla")
    assert_same((ours(y), y), (function(x), x))


class Alarm(RuntimeError):
    pass


@pytest.mark.parametrize("error", [KeyboardInterrupt, Alarm])
def test_a_signals_exception_is_never_taken_for_a_refusal(error, device):
    """It arrives at every few calls of a Python function, from a capture's start to its end."""
    module = type("F", (torch.nn.Module,), {"forward": lambda _, x: custom_ops.twice(x).sinc()})()
    program = torch.export.export(module, (X,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    ours, remaining = tarry.export(program).module(), 0
    watched = (decompositions.__file__, "_refs/__init__.py", "host_calls.py", "graph/function.py")

    def handler(*_):
        raise error

    def profile(frame, event, _):
        nonlocal remaining
        if event == "call" and frame.f_back.f_code.co_filename.endswith(watched):
            remaining -= 1
            if remaining == 0:
                signal.raise_signal(signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        for moment in range(1, 1000, 3):
            x, remaining = torch.ones(moment + 1, 4, device=device), moment
            sys.setprofile(profile)
            try:
                ours(x)
            except error:
                continue
            finally:
                sys.setprofile(None)
            break
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert moment > 30 and remaining > 0


@pytest.mark.patches("guards_keep_interruptions")
@pytest.mark.parametrize("error", [KeyboardInterrupt, Alarm])
def test_a_signals_exception_is_never_taken_for_a_failed_guard(error):
    torch._dynamo.reset()
    ours, pending = compiled(lambda x: x + 1, dynamic=True), [error]
    ours(X)

    def trace(frame, event, _):
        if frame.f_code.co_name == "guard" and pending:
            raise pending.pop()

    with pytest.raises(error):
        sys.settrace(trace)
        try:
            ours(X)
        finally:
            sys.settrace(None)
    assert_same(ours(X), X + 1)
    assert count("DynamoExtractCompiledGraph") == 1


def test_no_patch_outlasts_a_compile():
    script = """if True:
        import sys, torch
        from torch._dynamo.variables.builder import VariableBuilder
        from torch._functorch import partitioners

        def state():
            kernels = [dict(op.py_kernels) for op in (torch.ops.aten.gru.input,)]
            return dict(vars(VariableBuilder)), dict(vars(partitioners)), kernels

        import torch._decomp.decompositions
        before, net = state(), torch.nn.GRU(2, 2)
        function = torch.compile(lambda x: net(x)[0], backend="tarry", fullgraph=True)
        torch.compiler.reset(), torch.compiler.reset()
        function(torch.ones(3, 2)).sum().backward()
        assert state() == before and "tarry" not in sys.modules
    """
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr
