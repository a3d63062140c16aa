"""torch.compile(backend="tarry"), on CPU tensors and on the device."""

import contextlib
import copy

import custom_ops
import pytest
import torch
import torch.nn.functional as F
from custom_ops import calls_of
from support import (
    ON_XLA,
    assert_same,
    clear_metrics,
    count,
    executions,
    run_python,
    significant_strides,
    twin,
)
from torch.utils._pytree import tree_leaves

import tarry
from tarry._device.observers import Observer, everyone

pytestmark = pytest.mark.every_backend

X = torch.arange(12.0).view(3, 4)


@pytest.fixture(params=["cpu", "xla"])
def device(request):
    torch._dynamo.reset()
    return request.param


def compiled(function, **options):
    return torch.compile(function, backend="tarry", **{"fullgraph": True, **options})


@contextlib.contextmanager
def programs():
    """Collects how many ops each program has."""
    sizes = []

    class Watcher(Observer):
        def ran(self, run):
            sizes.append(run.ops)

    everyone.add(watcher := Watcher())
    try:
        yield sizes
    finally:
        everyone.remove(watcher)


def test_the_backend_is_found_without_an_import_or_a_compiler():
    script = "import torch; f = torch.compile(lambda x: x.sin() + 1, backend='tarry'); "
    script += "print(f(torch.zeros(1)).item())"
    result = run_python("-c", script, PATH="", CXX="/no/compiler")
    assert result.stdout == "1.0\n", result.stderr


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return old


SHAPES_OF_CALL = {
    "mutated": (lambda a: a.mul_(2) + 1, lambda x: [x]),
    "mutated in part": (lambda a: a[0].add_(a[1]).sum(), lambda x: [x[1:, 1:]]),
    "swapped": (swap, lambda x: [x, x + 50]),
    "the same twice": (lambda a, b: a.add_(1) * b, lambda x: [x, x]),
    "overlapping": (lambda a, b: a.add_(1) * b, lambda x: [x[:2], x[1:]]),
    "strided": (lambda a, b: a * b, lambda x: [x.t()[::2], x[:, 1].expand(2, 3)]),
    "returned": (lambda a: (a, a.clone(), a + 1), lambda x: [x]),
    "views": (lambda a: (a[1:], a.t(), (y := a * 2)[0], y.t()), lambda x: [x[1:]]),
    "repeated and None": (lambda a: (None, (y := a + 1), y, a + 1, 3), lambda x: [x]),
    "absolute offsets": (lambda a: a.as_strided((2,), (1,), 5) * 1, lambda x: [x]),
    "empty": (lambda a: (a[:0] + 1, a.new_empty(0), a[:0].sum()), lambda x: [x]),
    "constants": (lambda a: a + torch.tensor([1.0, 2, 3, 4], device=a.device), lambda x: [x]),
    "host tensors": (lambda a: (a * torch.tensor(2.0), a.cpu() + torch.ones(4)), lambda x: [x]),
    "complex": (lambda a: torch.fft.rfft(a).conj().abs(), lambda x: [x]),
}


@pytest.mark.parametrize("name", SHAPES_OF_CALL)
def test_arguments_and_results_behave_as_in_eager(name, device):
    function, arguments_of = SHAPES_OF_CALL[name]
    ours, x, y = compiled(function), X.clone(), twin(X, device)
    for _ in range(3):
        given, wanted = arguments_of(y), arguments_of(x)
        got, want = tree_leaves(ours(*given)), tree_leaves(function(*wanted))
        assert_same((got, given, y), (want, wanted, x))
        # A write to each result shows what it shares memory with.
        for a, b in zip(got, want, strict=True):
            if isinstance(b, torch.Tensor):
                assert significant_strides(a) == significant_strides(b)
                a += 1
                b += 1
        assert_same((got, y), (want, x))


def test_cpu_tensors_are_used_where_they_lie():
    x = torch.zeros(2, 1000)
    address = x.data_ptr()
    y = compiled(lambda row: row.add_(1) * 2)(x[1])
    assert x.data_ptr() == address and x.sum(1).tolist() == [0, 1000] and y.device.type == "cpu"
    assert not {"TransferToDeviceTime", "TransferFromDeviceTime"} & set(
        tarry.metrics.report().split()
    )


def test_a_cached_call_traces_nothing(device):
    function, rows = compiled(lambda x: (x.sin() * 2).sum()), X.to(device)
    for i in range(3):
        assert_same(function(rows[i]), (X[i].sin() * 2).sum())
    assert (count("xla::sin"), executions()) == (1, 3)


def test_a_new_size_costs_a_plan_and_no_kernel(device):
    function = lambda x, w: F.layer_norm(x @ w, (24,)).softmax(-1).sum(0) * x.shape[0]  # noqa: E731
    ours, w = compiled(function, dynamic=True), torch.randn(16, 24)
    for i, rows in enumerate([40, 57, 3, 9, 4, 90, 200]):
        x = torch.randn(rows, 16)
        assert_same(ours(x.to(device), w.to(device)), function(x, w), rtol=1e-4, atol=1e-4)
        assert i == 0 or (count("KernelCompile"), count("DynamoExtractCompiledGraph")) == (0, 0)
        clear_metrics()


def attend(x):
    heads = x.view(len(x), -1, 2, 8).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).reshape(x.shape)
    return F.layer_norm(x + mixed, (16,)) @ x[0, :1].t().expand(16, 16).contiguous()


def convolve(x):
    weight = torch.arange(16 * 16 * 9.0).view(16, 16, 3, 3).sin() / 10
    return F.conv2d(x, weight, padding=1).relu().mean((2, 3))


@pytest.mark.parametrize("first", [3, 11])
@pytest.mark.parametrize(
    "function,shape,largest",
    [
        (lambda x: (x.sin() * 2).sum(), [None], 300_007),
        (lambda x: (x * 2).softmax(-1), [40, None], 50_000),
        (lambda x: x - x.mean(0) * x.sum(1, keepdim=True), [None, 3], 70_001),
        (attend, [4, None, 16], 700),
        (convolve, [None, 16, 5, 5], 300),
    ],
)
def test_no_threshold_costs_a_kernel(function, shape, largest, first, empty_caches):
    torch._dynamo.reset()
    ours = compiled(function)
    for i, size in enumerate([first, 5, 2, 17, 129, largest, 7]):
        x = torch.randn([size if extent is None else extent for extent in shape])
        torch._dynamo.mark_dynamic(x, shape.index(None))
        assert_same(ours(x), function(x), rtol=1e-3, atol=1e-3)
        assert i == 0 or count("KernelCompile") == 0, size
        clear_metrics()


def test_pending_arguments_and_other_pending_work_run_once():
    function = compiled(lambda x: x.add_(1) * 2)
    x, other = X.to("xla"), X.to("xla")
    with programs() as sizes:
        other += 10
        x += 100
        y = function(x)
        other += 10
        z = function(x)
        assert len(sizes) == 3
        assert_same((x, y, z, other), (X + 102, 2 * X + 202, 2 * X + 204, X + 20))
    assert len(sizes) == executions() == 4 and min(sizes) > 0


def test_a_graph_that_only_returns_its_inputs_runs_nothing(device):
    x = twin(X, device)
    assert_same(compiled(lambda x: (x, x.t()))(x), (X, X.t()))
    assert executions() == 0


def test_compiling_draws_no_random_numbers(device):
    function, x = (
        compiled(lambda x: F.dropout(x, 0.5) + torch.rand_like(x)),
        torch.ones(99, device=device),
    )
    results = []
    for _ in range(2):
        torch.manual_seed(3)
        results.append([function(x).cpu(), function(x).cpu(), torch.rand(3, device=device).cpu()])
    assert_same(*results, rtol=0, atol=0)
    assert not torch.equal(*results[0][:2])


def test_ops_without_a_lowering_stay_in_one_program(device):
    def function(x):
        a = x.add_(1).cumprod(0) * 0.01
        return (a + x.lgamma()).median(1).values + custom_ops.twice(a).cummax(1).values.sum()

    ours, x, y = compiled(function), X.clone(), twin(X, device)
    for _ in range(2):
        assert_same((ours(y), y), (function(x), x))
    assert executions() == 2


def test_data_dependent_shapes(device):
    def function(x):
        kept = x[x > 2] * 2
        custom_ops.note(kept, "kept")
        return kept.sum() + (x + kept.max().item()).nonzero().sum(), kept.unique()

    ours = compiled(function)
    for x in (X, X - 3, X * 2):
        assert_same_calls(calls_of(ours, x.to(device)), calls_of(function, x))


def assert_same_calls(got, want):
    assert_same(got[0], want[0])
    assert got[1] == want[1]


def test_control_flow(device):
    function = lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,)) + 1  # noqa: E731
    ours = compiled(function)
    for x in (X, -X):
        assert_same(ours(x.to(device)), (x.sin() if x.sum() > 0 else x * 2) + 1)


def test_each_effect_runs_once_a_call_and_in_order(device):
    want, calls = calls_of(custom_ops.effectful, X)
    del calls[1]  # which is pure, and unused
    ours = compiled(custom_ops.effectful)
    for _ in range(3):
        assert_same_calls(calls_of(ours, X.to(device)), (want, calls))


def test_effects_in_training(device):
    def loss(x):
        custom_ops.note(x.detach(), "forward")
        return custom_ops.twice(x).square().sum()

    def step(function, x):
        return torch.autograd.grad(function(x), x)

    ours = compiled(loss)
    for _ in range(2):
        got = calls_of(step, ours, twin(X, device).requires_grad_())
        assert_same_calls(got, calls_of(step, loss, X.clone().requires_grad_()))


def test_prints_and_assertions(device, capfd):
    def function(x):
        torch.ops.aten._print("before")
        torch._assert_async(x.sum() > 0, "not positive")
        torch.ops.aten._print("after")
        return x + 1

    ours = compiled(function)
    assert_same(ours(X.to(device)), X + 1)
    with pytest.raises(RuntimeError, match="not positive"):
        ours(-X.to(device)).cpu()
    assert capfd.readouterr().out.split() == ["before", "after", "before"]


def test_methods_of_script_objects(device, stack):
    def function(stack, x):
        stack.push(x + 1)
        stack.push(x * 2)
        return stack.pop() - x

    ours = compiled(function)
    for _ in range(2):
        assert_same(ours(stack, X.to(device)), X)
        torch.accelerator.synchronize()
        assert_same(stack.pop(), X + 1)
        assert stack.size() == 0


def test_a_failure_reaches_the_caller_as_itself_and_repeats_no_effect(device):
    def function(x, rows):
        y, _ = custom_ops.logged(x)
        return custom_ops.refuse_negative(y)[rows]

    ours = compiled(function)
    for x, row, error in [(-X, 0, custom_ops.Refusal), (X, 9, IndexError)]:
        custom_ops.calls.clear()
        with pytest.raises(error):
            ours(x.to(device), torch.tensor([row]).to(device)).cpu()
        assert [name for name, _ in custom_ops.calls] == ["logged", "refuse_negative"]
    assert_same(ours(X.to(device), torch.tensor([1]).to(device)), X[1:2] + 1)


def test_within_a_region_it_is_part_of_one_program():
    inner = compiled(lambda x: custom_ops.twice(x).sin())
    outer = tarry.compile(lambda x: inner(x + 1) * 2, full_graph=True, max_different_graphs=1)
    for _ in range(3):
        assert_same(outer(X.to("xla")), (2 * X + 2).sin() * 2)
    assert executions() == 3


def test_a_graph_break_that_reads_the_device():
    function = lambda x: x * (x + 1).sum().item() + x.sinc()  # noqa: E731
    assert_same(compiled(function, fullgraph=False)(X.to("xla")), function(X))


@pytest.mark.parametrize("backend", ["tarry", "aot_eager"])
def test_a_compiled_function_may_hold_the_whole_training_step(device, backend):
    def train(where, wrap):
        w = torch.ones(4).to(where).requires_grad_()
        optimizer = torch.optim.Adam([w], 0.1)

        def step(x):
            optimizer.zero_grad()
            (x @ w).sin().sum().backward()
            optimizer.step()

        wrapped = wrap(step)
        for rows in (3, 3, 2):
            wrapped(X[:rows].to(where))
        return w.detach()

    got = train(device, lambda step: torch.compile(step, backend=backend))
    assert_same(got, train("cpu", lambda step: step), rtol=1e-4, atol=1e-4)


def test_bert_trains_on_fresh_input(device):
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(
        vocab_size=99,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    reference = BertForMaskedLM(config)
    model = copy.deepcopy(reference).to(device)
    sides = [(reference, reference, "cpu"), (compiled(model), model, device)]
    optimizers = [torch.optim.SGD(module.parameters(), 0.1) for _, module, _ in sides]
    for step in range(4):
        ids, losses = torch.randint(99, (2, 8)), []
        clear_metrics()
        for (forward, _, where), optimizer in zip(sides, optimizers, strict=True):
            losses.append(forward(input_ids=ids.to(where), labels=ids.to(where)).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_same(losses[1], losses[0], rtol=1e-4, atol=1e-4)
        # Forward and backward, and on the device also the loss's gradient and the optimizer.
        assert step < 2 or (executions(), count("UncachedCompile")) == (
            4 if device == "xla" else 2,
            0,
        )
        assert step < 2 or not ON_XLA or device == "cpu" or count("PjrtExecute") == 4
    assert_same(
        list(model.parameters()), [p.detach() for p in reference.parameters()], rtol=1e-3, atol=1e-5
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_to_views_of_views(device, dynamic):
    def update(u):
        before = u * 1
        for _ in range(3):
            u[1:-1, 1:][:, ::2] += u[:-2, :-1][:, ::2]
        u[2, 3] = before[1:, 0].sum()
        before[1:][0][2:] = 7
        return before

    want, got = (torch.arange(60.0).view(5, 12).to(d)[:, 1:8] for d in ("cpu", device))
    assert_same((compiled(update, dynamic=dynamic)(got), got), (update(want), want))


@pytest.mark.parametrize("has_cpu_kernel", [False, True])
def test_a_custom_ops_kernel_for_the_device_is_used_there_only(has_cpu_kernel):
    torch._dynamo.reset()
    name = f"tests::by_device{int(has_cpu_kernel)}"
    op = torch.library.custom_op(
        name, lambda x: x + 2, mutates_args=(), device_types="xla", schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    function = compiled(lambda x: op(x * 2) * 3)
    assert_same([op(X.to("xla")), function(X.to("xla"))], [X + 2, (X * 2 + 2) * 3])
    if has_cpu_kernel:
        op.register_kernel("cpu", lambda x: x + 1)
        torch._dynamo.reset()
        assert_same([function(X), function(X.to("xla"))], [(X * 2 + 1) * 3, (X * 2 + 2) * 3])


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_interpolation_stays_whole_unless_sizes_vary(mode, dynamic):
    def run(x):
        return torch.nn.functional.interpolate(x, scale_factor=1.5, mode=mode).square().sum()

    x = torch.randn(2, 3, 5, 6, requires_grad=True)
    compiled = torch.compile(run, backend="tarry", dynamic=dynamic)
    assert_same(torch.autograd.grad(compiled(x), x), torch.autograd.grad(run(x), x))
    assert dynamic or count(f"xla::upsample_{mode}2d_backward") == 1
    assert torch._C.DispatchKey.Autograd in torch.ops.aten.upsample_nearest2d.vec.py_kernels
