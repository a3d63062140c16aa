import copy
import gc
import inspect
import pickle
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same, clear_metrics, count, executions, line_of
from torch import nn

import tarry

LIMIT = "Maximum number of different graphs allowed per function exceeded: "


def ones(*shape):
    return torch.ones(shape).to("xla")


def node(op, size):
    return f"[] aten::{op}, xla_shape=f32[{size}]{{0}}, dynamic_dims: ()"


def refusal(function, *arguments):
    """Return the lines before the stacks, once the refusal is seen to have changed nothing."""
    before = function.num_graphs
    with pytest.raises(tarry.GraphLimitError) as caught:
        function(*arguments)
    assert function.num_graphs == before
    return str(caught.value).split("\n\n")[0].splitlines()


def chain(limit):
    def apply(x, *ops):
        for op in ops:
            x = getattr(x, op)()
        return x

    return tarry.compile(apply, max_different_graphs=limit)


@tarry.compile
def module_level(x):
    return x + 1


def test_earlier_work_runs_first_and_the_region_is_one_program(jit):
    x = ones(3) * 2

    @tarry.compile
    def f(a):
        assert executions() == 1
        return a.sort().values + 1

    y = f(x)
    assert executions() == 2
    assert (y.tolist(), executions()) == ([3, 3, 3], 2)


def test_a_training_step_is_one_program_with_backward_counted():
    model = nn.Linear(3, 2).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @tarry.compile(full_graph=True, max_different_graphs=1)
    def step(x):
        loss = model(x).sum()
        with torch.autograd.set_multithreading_enabled(True):
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach() * 2

    for _ in range(3):
        step(ones(4, 3))
    assert (executions(), step.num_graphs) == (3, 1)
    model.bias.requires_grad_(False)
    assert "aten::sum" in refusal(step, ones(4, 3))[2]


def test_the_wrapper_keeps_name_signature_and_attributes():
    def scale(x, factor=2):
        """Scales."""

    wrapper = tarry.compile(scale)
    assert (wrapper.__name__, wrapper.__doc__) == ("scale", "Scales.")
    assert inspect.signature(wrapper) == inspect.signature(scale)

    model = nn.Linear(3, 2).to("xla")
    compiled = tarry.compile(model)
    assert_same(compiled(ones(3)), model(ones(3)).cpu())
    assert compiled.weight is model.weight
    assert list(inspect.signature(compiled).parameters) == ["input"]
    assert copy.deepcopy(compiled).weight is not model.weight
    assert pickle.loads(pickle.dumps(module_level)) is module_level


def test_methods():
    class Model:
        @tarry.compile(max_different_graphs=1)
        def decorated(self, x):
            return x + 1

        def plain(self, x):
            return x * 2

    model = Model()
    assert model.decorated(ones(2)).tolist() == [2, 2]
    assert (model.decorated.num_graphs, list(inspect.signature(model.decorated).parameters)) == (
        1,
        ["x"],
    )
    tarry.compile(model.plain)(ones(2))
    assert (tarry.compile(model.plain).num_graphs, tarry.compile(Model().plain).num_graphs) == (
        1,
        0,
    )


def test_a_block_counts_its_graphs_by_its_line():
    def run(x):
        with tarry.compile(max_different_graphs=1) as block:
            y = x + x
        assert (block.num_graphs, "aten::add" in tarry.dump(y)) == (1, False)

    run(ones(2))
    run(ones(2))
    with tarry.compile(max_different_graphs=1):
        ones(3).neg_()
    with pytest.raises(tarry.GraphLimitError):
        run(ones(3))


@pytest.mark.parametrize(
    "read,op",
    [
        (lambda x: x.sum().item(), "_local_scalar_dense"),
        (lambda x: x.cpu(), "copy_"),
        (lambda x: (x + 1).nonzero(), "nonzero"),
        (lambda x: x[x > 0], "nonzero"),
        (lambda x: tarry.sync(), "sync"),
    ],
)
def test_full_graph_refuses_reads_by_op_and_line(read, op, capsys):
    x = ones(3)
    with pytest.raises(
        tarry.GraphBreakError, match=rf"{op}.* at .*test_regions.py:{line_of(read)} "
    ):
        tarry.compile(read, full_graph=True)(x)
    assert "Unexpected Execution Analysis: " in capsys.readouterr().err
    assert tarry.compile(read).num_graphs == 0
    tarry.compile(read)(x)


def test_a_mistake_in_a_full_graph_is_eagers_error():
    with pytest.raises(RuntimeError, match="must match the size"):
        tarry.compile(lambda: ones(3) + ones(4), full_graph=True)()


def test_a_different_shape_raises_at_the_op_with_both_stacks():
    def double(x):
        return x + x

    def first_caller(f):
        return f(ones(10))

    f = tarry.compile(double, max_different_graphs=1)
    first_caller(f)
    assert refusal(f, ones(5)) == [
        f"{LIMIT}1",
        f"Got: {node('add', 5)}",
        f"Expected: {node('add', 10)}",
    ]
    with pytest.raises(RuntimeError) as caught:
        f(ones(5))
    assert traceback.extract_tb(caught.tb)[-1].line == "return x + x"
    _, this_call, expected = str(caught.value).split("\n\n")
    assert f"line {line_of(double) + 1}, in double" in this_call
    assert "first_caller" in expected and "first_caller" not in this_call
    assert "operand 0 has shape [5], not [10]" in expected
    assert f(ones(10)).tolist() == [2] * 10


def test_a_different_op_inside_a_shared_run():
    f = chain(1)
    f(ones(4), "sin", "cos", "exp")
    assert refusal(f, ones(4), "sin", "neg")[1:] == [
        f"Got: {node('neg', 4)}",
        f"Expected: {node('cos', 4)}",
    ]


def test_an_unknown_branch_at_a_fork():
    f = chain(2)
    f(ones(4), "sin", "cos")
    f(ones(4), "sin", "exp")
    assert refusal(f, ones(4), "sin", "neg") == [
        f"{LIMIT}2",
        f"Got: {node('neg', 4)}",
        "Expected either of:",
        f"  - {node('cos', 4)}",
        f"  - {node('exp', 4)}",
    ]
    assert refusal(f, ones(4), "sin")[1] == f"Reached the end of the function at: {node('sin', 4)}"
    f(ones(4), "sin", "cos")


def test_a_trace_that_ends_early_or_runs_on():
    f = chain(1)
    f(ones(4), "sin", "cos")
    assert refusal(f, ones(4), "sin")[1:] == [
        f"Reached the end of the function at: {node('sin', 4)}",
        f"Expected: {node('cos', 4)}",
    ]
    assert refusal(f, ones(4), "sin", "cos", "exp")[1:] == [
        f"Got: {node('exp', 4)}",
        "Expected: the end of the function",
    ]


def test_numbers_are_not_graphs_unless_they_set_a_shape_or_are_specialised():
    x = ones(8)
    scale = tarry.compile(lambda k: x[int(k) : int(k) + 2] * k + torch.rand(2, device="xla"))
    power, fill = tarry.compile(lambda k: x**k), tarry.compile(lambda k: x.new_ones(k))
    for k in (0, 1, 2.5):
        scale(k), power(k), fill(int(k) + 1)
    assert (scale.num_graphs, power.num_graphs, fill.num_graphs) == (1, 3, 3)


def test_other_wiring_is_another_graph():
    f = tarry.compile(lambda a, b: a - b)
    x, y = ones(2), ones(2)
    f(x, y), f(y, x), f(x, x)
    assert f.num_graphs == 2


def test_a_failed_call_is_not_counted():
    @tarry.compile(max_different_graphs=1)
    def pick(x, index, fail=False):
        y = x[torch.tensor([index]).to("xla")]
        if fail:
            raise KeyError
        return y

    with pytest.raises(KeyError):
        pick(ones(2), 0, fail=True)
    with pytest.raises(IndexError):
        pick(ones(3), 7)
    assert pick.num_graphs == 0
    assert pick(ones(4), 0).tolist() == [1]


def test_the_record_and_the_limit_belong_to_the_function():
    def make():
        return lambda x: x + 1

    f, g = make(), make()
    tarry.compile(f, max_different_graphs=1)(ones(1))
    unlimited = tarry.compile(g)
    unlimited(ones(2)), unlimited(ones(3))
    assert (tarry.compile(f).num_graphs, unlimited.num_graphs) == (1, 2)
    assert refusal(tarry.compile(f), ones(2))[0] == f"{LIMIT}1"
    tarry.compile(f, max_different_graphs=2)(ones(2))


def test_the_record_dies_with_the_function():
    for size in range(1, 30):
        wrapper = tarry.compile(lambda x: x + 1, max_different_graphs=1)
        wrapper(ones(size))
        gone = [weakref.ref(wrapper.__wrapped__), weakref.ref(wrapper._trie)]
        del wrapper
        gc.collect(0)
        assert [reference() for reference in gone] == [None, None]


def test_nested_regions_are_one_program_and_each_count():
    inner = tarry.compile(lambda x: x * 2, max_different_graphs=1)
    outer = tarry.compile(lambda x: inner(inner(x + 1)) - 1)
    assert outer(ones(2)).tolist() == [7, 7]
    assert (executions(), inner.num_graphs, outer.num_graphs) == (1, 1, 1)
    refusal(outer, ones(3))
    with pytest.raises(tarry.GraphBreakError):
        tarry.compile(lambda x: tarry.compile(torch.Tensor.tolist)(x), full_graph=True)(ones(2))


def test_recursion():
    @tarry.compile
    def power(x, n):
        return x if n == 0 else power(x, n - 1) * 2

    for _ in range(2):
        assert (power(ones(1), 3).item(), power.num_graphs) == (8, 4)


def test_threads_do_not_see_each_others_ops():
    gate = threading.Barrier(4, timeout=60)
    shared = ones(3)

    @tarry.compile(max_different_graphs=2)
    def f(k):
        y = shared + 1
        gate.wait()
        return y.sin() if k % 2 else y.cos()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(f, range(16)))
    assert f.num_graphs == 2
    assert_same(results[:2], [torch.full((3,), 2.0).cos(), torch.full((3,), 2.0).sin()])


def test_threads_cannot_race_past_the_limit():
    gate = threading.Barrier(2, timeout=60)

    @tarry.compile(max_different_graphs=1)
    def f(size):
        y = ones(size) + 1
        gate.wait()
        return y

    with ThreadPoolExecutor(2) as pool:
        errors = [future.exception() for future in [pool.submit(f, 2), pool.submit(f, 3)]]
    assert sorted(type(error).__name__ for error in errors) == ["GraphLimitError", "NoneType"]
    assert f.num_graphs == 1


@pytest.mark.parametrize(
    "limit,kind", [(0, ValueError), (-1, ValueError), (1.5, TypeError), (True, TypeError)]
)
def test_a_bad_limit_names_the_allowed_values(limit, kind):
    with pytest.raises(kind, match="None or an integer of at least 1"):
        tarry.compile(max_different_graphs=limit)


def test_only_what_runs_when_called_can_be_compiled():
    for wrong in (3, lambda: (yield)):
        with pytest.raises(TypeError, match=r"tarry\.compile"):
            tarry.compile(wrong)


def test_eager_mode_runs_each_op_but_keeps_regions_whole():
    x = ones(3) + 1
    tarry.eager_mode(True)
    try:
        y = x * 2 + 1
        assert "aten::" not in tarry.dump(y)
        assert tarry.metrics.metric_data("EagerOpExecuteTime")[0] == 2
        with pytest.raises(IndexError):
            y[torch.tensor([3]).to("xla")]
        clear_metrics()
        z = tarry.compile(lambda: y * 2 + 1)()
        assert (executions(), tarry.metrics.metric_data("EagerOpExecuteTime")) == (1, None)
    finally:
        tarry.eager_mode(False)
    assert "aten::neg" in tarry.dump(-z)
    assert (z.tolist(), count("MarkStep")) == ([11] * 3, 0)
