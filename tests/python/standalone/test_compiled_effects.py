"""Mutations, checks, random numbers and custom ops in compiled models."""

import functools

import custom_ops
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiled_models import Call, assert_agrees, compiled, exported, outputs_of
from support import line_of
from torch import nn
from torch.export import Dim

import tarry_runtime


@torch.library.custom_op("tests::described", mutates_args=())
def described(
    xs: list[torch.Tensor],
    sizes: list[int],
    scale: float,
    flag: bool,
    text: str,
    absent: torch.Tensor | None = None,
) -> torch.Tensor:
    raise NotImplementedError


described.register_fake(lambda xs, *_: torch.empty_like(xs[0]))


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache, self.steps = nn.Buffer(torch.zeros(500, 8)), nn.Buffer(torch.tensor(3))

    def forward(self, x, place):
        self.steps += 1
        self.cache.index_copy_(0, place, x)
        return self.cache.sum(0) + self.steps


def test_buffers_belong_to_an_instance_until_it_is_reset(tmp_path):
    n = Dim("n", min=1, max=20)
    model = compiled(
        tmp_path, Remembering(), torch.ones(2, 8), torch.arange(2), dynamic=[{0: n}] * 2
    )
    pairs = [(model.instance(), Remembering()) for _ in range(2)]
    for step in range(9):
        if step == 6:
            pairs[0][0].reset()
            pairs[0] = pairs[0][0], Remembering()
        assert_agrees(
            *pairs[step % 3 % 2], torch.randn(step + 1, 8), torch.randperm(500)[: step + 1]
        )


def test_a_failed_run_names_the_line_and_changes_nothing(tmp_path):
    module = Remembering()
    model = compiled(tmp_path, module, torch.ones(2, 8), torch.arange(2))
    where = f"aten::index_copy_ at test_compiled_effects.py:{line_of(Remembering.forward) + 2} "
    for place in 500, -1, 2**62:
        assert_agrees(model, module, torch.randn(2, 8), torch.randperm(500)[:2])
        with pytest.raises(tarry_runtime.Error, match=where + ".*out of range") as caught:
            model(np.ones((2, 8), "f"), np.array([4, place]))
        assert caught.value.status == 4
    assert_agrees(model, module, torch.randn(2, 8), torch.arange(2))


def swap(m, x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(m.kept)
    m.kept.copy_(old)
    return old, m.kept


@pytest.mark.parametrize(
    "function",
    [
        swap,
        lambda m, x, y: x.mul_(2) + y[1:].add_(m.kept[1:]).sum(),
        lambda m, x, y: m.kept.copy_(x + y),
        lambda m, x, y: (m.kept + 1, m.kept.copy_(y), x.zero_()),
    ],
)
def test_mutations_of_arguments_and_buffers_stay_apart(tmp_path, function):
    module = Call(function, kept=torch.randn(5000))
    model = compiled(tmp_path, module, torch.ones(5000), torch.ones(5000))
    for _ in range(3):
        assert_agrees(model, module, torch.randn(5000), torch.randn(5000))


def test_a_weight_that_is_mutated_is_not_packed_once(tmp_path):
    module = Call(lambda m, x: (x @ m.weight, m.weight.mul_(0.5))[0], weight=torch.randn(200, 200))
    model = compiled(tmp_path, module, torch.ones(9, 200))
    for _ in range(6):
        assert_agrees(model, module, torch.randn(9, 200), atol=1e-4, rtol=1e-4)


def test_a_written_argument_must_be_writable_and_apart(tmp_path):
    model = compiled(tmp_path, Call(lambda m, x, y: x.add_(y) * 2), torch.ones(4), torch.ones(4))
    assert [each.is_written for each in model.inputs] == [True, False]
    x = np.ones(8, "f")
    with pytest.raises(tarry_runtime.Error, match="shares memory with the input"):
        model(x[:4], x[2:6])
    with pytest.raises(ValueError, match="must be a writable, contiguous array"):
        model(x[::2], np.ones(4, "f"))
    assert (x == 1).all()


def test_an_assertion_gives_its_message_and_line(tmp_path):
    class Positive(nn.Module):
        def forward(self, x):
            torch._assert_async((x > 0).all(), "it must be positive")
            return x.sqrt()

    model = compiled(tmp_path, Positive(), torch.ones(3))
    assert model(np.full(3, 4, "f"))[0].tolist() == [2, 2, 2]
    with pytest.raises(
        tarry_runtime.Error, match=f"py:{line_of(Positive.forward) + 1} failed: it must be positive"
    ):
        model(np.zeros(3, "f"))


def test_random_ops_draw_what_the_device_draws_from_that_seed(tmp_path):
    module = Call(
        lambda m, x: (F.dropout(x, 0.3) + torch.randn_like(x), torch.randint(9, (3, x.shape[0])))
    )
    program = exported(module, torch.ones(5), dynamic=[{0: Dim("n", min=1)}])
    program.compile(tmp_path / "model")
    model = tarry_runtime.Model(tmp_path / "model")
    instance = model.instance(seed=2**40 + 7)
    torch.manual_seed(2**40 + 7)
    for x in map(torch.ones, (100, 100, 1, 777)):
        torch.testing.assert_close(
            outputs_of(instance, x), [y.cpu() for y in program.module()(x.to("xla"))]
        )
    assert (model.instance()(x.numpy())[0] != model.instance()(x.numpy())[0]).any()


def register_custom_ops(model):
    def call(name, x, *rest):
        return getattr(custom_ops, name)(torch.from_numpy(x), *rest)

    for name in "note", "twice", "logged", "bump", "refuse_negative":
        model.register(f"tests::{name}", functools.partial(call, name))


@pytest.mark.parametrize("dynamic", [None, [{0: Dim("n", min=3)}]])
def test_custom_ops_are_called_once_and_in_order(tmp_path, dynamic):
    module = Call(lambda m, x: custom_ops.effectful(x.T).T)
    program = exported(module, torch.ones(4, 3), dynamic=dynamic)
    program.compile(tmp_path / "model")
    model, x = (
        tarry_runtime.Model(tmp_path / "model"),
        torch.randint(9, (9 if dynamic else 4, 3)).float(),
    )
    model.register(
        "tests::note", lambda *_: pytest.fail("it is called before the others are found")
    )
    with pytest.raises(
        tarry_runtime.Error, match=r"calls tests::bump at \S+py:\d+, for which no function"
    ):
        model(x.numpy())
    register_custom_ops(model)
    got, calls = custom_ops.calls_of(outputs_of, model, x)
    want, wanted_calls = custom_ops.calls_of(program.module(), x)
    assert calls == wanted_calls and len(calls) == 7
    torch.testing.assert_close(got, [want])


def test_a_custom_op_gets_all_its_arguments(tmp_path):
    module = Call(lambda m, x: described([x, x[0]], [x.shape[0], 2], 0.5, True, 'a "text"'))
    model = compiled(tmp_path, module, torch.ones(3, 2), dynamic=[{0: Dim("n", min=2)}])
    seen = []
    model.register(
        "tests::described", lambda *arguments: seen.extend(arguments) or arguments[0][0] + 1
    )
    assert (model(np.ones((6, 2), "f"))[0] == 2).all()
    xs, sizes, scale, flag, *rest = seen
    assert [x.shape for x in xs] == [(6, 2), (2,)]
    assert (sizes.tolist(), scale.item(), flag.item(), rest) == (
        [6, 2],
        0.5,
        True,
        ['a "text"', None],
    )
    model.register("tests::described", lambda *_: np.ones(2, "f"))
    with pytest.raises(
        ValueError, match=r"shape \(2,\), but the op gives float32 of shape \(6, 2\)"
    ):
        model(np.ones((6, 2), "f"))


def test_a_custom_op_may_fail_or_come_back_in(tmp_path):
    module = Call(
        lambda m, x: custom_ops.refuse_negative(x) + m.count.add_(1), count=torch.zeros(1)
    )
    model = compiled(tmp_path, module, torch.ones(2))
    register_custom_ops(model)
    with pytest.raises(custom_ops.Refusal, match="tests::refuse_negative at"):
        model(-np.ones(2, "f"))
    assert model(np.ones(2, "f"))[0].tolist() == [2, 2]
    model.register("tests::refuse_negative", lambda x: model(x)[0])
    with pytest.raises(tarry_runtime.Error, match="running already"):
        model(np.ones(2, "f"))


def test_print_prints(tmp_path, capfd):
    module = Call(lambda m, x: (torch.ops.aten._print("100%s sure"), x + 1)[1])
    model = compiled(tmp_path, module, torch.ones(2))
    capfd.readouterr()
    model(np.ones(2, "f"))
    assert capfd.readouterr().out == "100%s sure\n"


@pytest.mark.parametrize(
    "function,name",
    [
        (lambda m, x: torch.linalg.inv(x), "linalg_inv"),
        (lambda m, x: torch.fft.rfft(x).abs(), "fft"),
        (lambda m, x: x.nonzero(), "nonzero"),
        (lambda m, x: x * x.sum().item(), "item"),
        (lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "cond"),
    ],
)
def test_an_op_that_needs_aten_or_values_is_refused_by_name(tmp_path, function, name):
    with pytest.raises(NotImplementedError, match=rf"cannot be compiled: .*{name}\S* at \S+:\d+"):
        compiled(tmp_path, Call(function), torch.eye(4))
    assert not [*tmp_path.iterdir()]


def test_a_dtype_that_c_lacks_is_refused_by_name(tmp_path):
    with pytest.raises(NotImplementedError, match="input 'input' has dtype ComplexFloat"):
        compiled(tmp_path, nn.Identity(), torch.ones(2, dtype=torch.complex64))
