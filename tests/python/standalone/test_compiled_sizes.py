"""Dynamic dimensions of compiled models."""

import numpy as np
import pytest
import random_sizes
import torch
import torch.nn.functional as F
from compiled_models import Call, allows, assert_agrees, compiled, exported
from torch import nn
from torch.export import Dim

import tarry_runtime


@pytest.mark.parametrize("first", range(0, 12, 4))
def test_random_programs_agree_at_many_sizes(first):
    assert sum(map(random_sizes.check, range(first, first + 4))) > 100


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(12, 412, 5))
def test_more_random_programs_agree_at_many_sizes(first):
    assert sum(map(random_sizes.check, range(first, first + 5))) > 0


def test_every_size_of_a_range_is_served(tmp_path):
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval()
    module = Call(
        lambda m, x: m.layer(x + m.positions[: x.shape[1]]).mean(1),
        layer=layer,
        positions=torch.randn(40, 32),
    )
    dynamic = [{0: Dim("batch", min=1, max=9), 1: Dim("length", min=1, max=40)}]
    model = compiled(tmp_path, module, torch.ones(2, 5, 32), dynamic=dynamic)
    assert model.inputs[0].shape == (range(1, 10), range(1, 41), 32)
    assert model.outputs[0].shape[1] == 32 and isinstance(model.outputs[0].shape[0], range)
    for batch in range(1, 10):
        for length in range(1, 41):
            assert_agrees(model, module, torch.randn(batch, length, 32))


def test_an_image_may_have_any_height_and_width(tmp_path):
    module = nn.Sequential(
        *(nn.Conv2d(3, 16, 7, 2, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(16, 16, 3, 1, 1), nn.Conv2d(16, 32, 3, 2, 1), nn.Conv2d(32, 20, 1)),
        nn.AdaptiveAvgPool2d(1),
    ).eval()
    dynamic = [{2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
    model = compiled(tmp_path, module, torch.ones(1, 3, 50, 70), dynamic=dynamic)
    for height, width in [*((h, 81 - h) for h in range(17, 65)), (64, 64), (224, 224), (17, 300)]:
        assert_agrees(model, module, torch.randn(1, 3, height, width))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.norm(x),
        lambda m, x: F.interpolate(x, (16, 12)),
        lambda m, x: F.interpolate(x, (16, 12), mode="area"),
        lambda m, x: F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=True),
        lambda m, x: F.interpolate(F.max_pool2d(x, 2), x.shape[2:]),
        # Its result is huge where its operand is small.
        lambda m, x: F.interpolate(m.positions, x.shape[2:], mode="bicubic"),
        lambda m, x: F.scaled_dot_product_attention(x, x, x) + x.var((2, 3), keepdim=True),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is 1, then")
def test_an_op_may_compute_with_the_sizes(tmp_path, function):
    module = Call(function, norm=nn.BatchNorm2d(4), positions=torch.randn(1, 4, 7, 7))
    dynamic = [{2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
    model = compiled(tmp_path, module, torch.ones(2, 4, 22, 18), dynamic=dynamic)
    for size in (9, 9), (16, 12), (32, 24), (33, 61), (100, 14), (224, 224), (7, 7):
        assert_agrees(model, module, torch.randn(2, 4, *size), atol=2e-4, rtol=2e-4)


def scrambled(x):
    x = x.clone()
    x[:, :1] += 1
    batch, length, width = x.shape
    return x.transpose(0, 1).reshape(width, length, batch)[:, :1].expand(-1, batch, -1)[:, ::2]


@pytest.mark.parametrize(
    "function,example,most",
    [
        # Its views compose only if the length leaves a remainder of 1 by 3.
        (scrambled, (6, 35), (9, 40)),
        (lambda x: (x + 1).transpose(0, 1).flatten().view(3, -1)[:, 0] * 2, (5, 17), (44, 50)),
        # These depend on which size is the larger.
        (lambda x: x.roll(x.shape[0], 1), (5, 17), (12, 20)),
        (lambda x: x.roll(x.shape[0] % x.shape[1], 1)[..., ::2], (7, 17), (9, 64)),
        (lambda x: (x + 1).transpose(0, 1).flatten(0, 1)[: x.shape[1]] * 2, (5, 17), (44, 50)),
    ],
)
def test_a_plan_serves_no_sizes_that_it_is_wrong_for(tmp_path, function, example, most):
    module = Call(lambda m, x: function(x))
    dynamic = [{dim: Dim.DYNAMIC(max=size) for dim, size in enumerate(most)}]
    program = exported(module, torch.ones(*example, 3), dynamic=dynamic)
    program.compile(tmp_path / "model")
    model = tarry_runtime.Model(tmp_path / "model")
    inputs = (torch.randn(b + 1, n + 1, 3) for b in range(most[0]) for n in range(most[1]))
    allowed = [x for x in inputs if allows(program, x)]
    assert len(allowed) > 50
    for x in allowed:
        assert_agrees(model, module, x, rtol=0, atol=0)


def test_huge_sizes_that_need_too_many_programs_are_left_out(tmp_path):
    module = Call(lambda m, x: torch.searchsorted(x.sort()[0], x))
    dynamic = [dict.fromkeys(range(3), Dim.DYNAMIC)]
    with pytest.warns(UserWarning, match="those of 65536 or more need too many"):
        model = compiled(tmp_path, module, torch.ones(2, 3, 9), dynamic=dynamic)
    for length in 2, 17, 1024, 60_000:
        assert_agrees(model, module, torch.randn(2, 2, length))


def test_remainders_may_need_plans_of_their_own(tmp_path):
    def function(m, x):
        padded = F.pad(F.avg_pool2d(x, 3, 1, 1), (0, 0, 0, -x.shape[1] % 4))
        return padded, padded[:, torch.arange(x.shape[0]) % padded.shape[1]]

    dynamic = [{0: Dim.DYNAMIC(max=24), 1: Dim.DYNAMIC(max=150)}]
    model = compiled(tmp_path, Call(function), torch.ones(5, 17, 1), dynamic=dynamic)
    for length in range(5, 151):
        assert_agrees(model, Call(function), torch.randn(2 + length % 23, length, 1))


def test_one_size_may_have_to_exceed_another(tmp_path):
    module = Call(lambda m, x, mask: x * mask[x.shape[0] :].amax())
    dynamic = [{0: Dim.DYNAMIC}] * 2
    model = compiled(tmp_path, module, torch.ones(3), torch.ones(9), dynamic=dynamic)
    for length, more in (2, 2), (60, 4), (5000, 3), (7, 5000), (70_000, 80_000):
        assert_agrees(model, module, torch.randn(length), torch.randn(length + more))


@pytest.mark.parametrize("step", [1, -1])
def test_sizes_may_have_a_fixed_sum(tmp_path, step):
    module = Call(lambda m, *xs: torch.cat(xs[::step]) * m.scales, scales=torch.randn(22))
    examples = [torch.ones(5), torch.ones(17)][::step]
    model = compiled(tmp_path, module, *examples, dynamic=[{0: Dim.DYNAMIC}] * 2)
    for length in range(2, 21):
        assert_agrees(model, module, torch.randn(length), torch.randn(22 - length))
    with pytest.raises(tarry_runtime.Error, match=r"is 1[01], but expected 1[12]"):
        model(np.ones(10, "f"), np.ones(11, "f"))


def test_a_row_may_outgrow_the_scratch(tmp_path):
    module = Call(
        lambda m, x: F.layer_norm(x.exp(), x.shape[1:]).softmax(1) + x.var(1, keepdim=True)
    )
    model = compiled(tmp_path, module, torch.ones(2, 9), dynamic=[{1: Dim("n", min=3)}])
    for length in 3, 32768, 32769, 3_000_000:
        assert_agrees(model, module, torch.randn(2, length))


def test_sizes_may_be_empty(tmp_path):
    module = Call(
        lambda m, past, x: (m.linear(x), torch.cat([past, x]) * 2), linear=nn.Linear(4, 3)
    )
    dynamic = [{0: Dim("past")}, {0: Dim("new")}]
    model = compiled(tmp_path, module, torch.ones(3, 4), torch.ones(5, 4), dynamic=dynamic)
    for past, new in (0, 0), (0, 7), (7, 0), (1, 0):
        assert_agrees(model, module, torch.randn(past, 4), torch.randn(new, 4))


def test_integers_may_be_dynamic_inputs_and_outputs(tmp_path):
    module = Call(lambda m, x, n, scale: (x.repeat(n) * scale / n**0.5, x.shape[0] + n, None))
    model = compiled(tmp_path, module, torch.ones(3), 4, 2.5, dynamic=[None, Dim.DYNAMIC, None])
    assert [each.dtype for each in model.inputs] == ["float32", "int64"]
    for n in 1, 2, 50:
        repeated, total = model(np.ones(3, "f"), n)
        np.testing.assert_allclose(repeated, np.full(3 * n, 2.5 / n**0.5), rtol=1e-6)
        assert total == 3 + n


def test_sizes_are_checked_against_each_other(tmp_path):
    module = Call(lambda m, x, y, z: x[1:].sum() + y.view(-1, 2).sum(1) + z.view(-1, 3).sum())
    n = Dim("n", min=3, max=20)
    examples = torch.ones(6), torch.ones(10), torch.ones(9)
    model = compiled(
        tmp_path, module, *examples, dynamic=[{0: n + 1}, {0: 2 * n}, {0: Dim.DYNAMIC}]
    )
    assert_agrees(model, module, torch.randn(21), torch.randn(40), torch.randn(300))
    for sizes, message in [
        ((22, 42, 9), "'arguments_0' is 22, but expected at least 4 and at most 21"),
        ((3, 4, 9), "is 3, but expected at least 4"),
        ((6, 12, 9), "is 12, but expected 10 to go with .*'arguments_0'"),
        ((6, 10, 10), r"expected .*% 3.*, but .*'arguments_2' is 10"),
    ]:
        with pytest.raises(tarry_runtime.Error, match=message):
            model(*(np.ones(size, "f") for size in sizes))


def test_a_size_at_which_eager_raises_is_an_error(tmp_path):
    module = Call(lambda m, x: x.amax(0) + x[1])
    model = compiled(tmp_path, module, torch.ones(4, 2), dynamic=[{0: Dim.DYNAMIC}])
    with pytest.raises(
        tarry_runtime.Error, match=r"no program for these sizes: if .* is 1, then .*out of range"
    ):
        model(np.ones((1, 2), "f"))


@pytest.mark.filterwarnings("error:.*no program")
def test_a_size_that_eagers_kernel_refuses_gets_no_warning(tmp_path):
    model = compiled(tmp_path, nn.AvgPool1d(2), torch.ones(3, 8), dynamic=[{1: Dim.DYNAMIC}])
    assert_agrees(model, nn.AvgPool1d(2), torch.randn(3, 5))


def test_an_op_without_a_meta_kernel_is_refused_by_name(tmp_path):
    with pytest.raises(NotImplementedError, match=r"aten::cummax at \S+:\d+.* would need ATen"):
        compiled(tmp_path, Call(lambda m, x: x.cummax(0)), torch.ones(3), dynamic=[[Dim.DYNAMIC]])


def test_too_many_symbols_are_refused(tmp_path):
    module = Call(lambda m, *xs: sum(x.sum() for x in xs))
    program = exported(
        module, *(torch.ones(2 + i) for i in range(7)), dynamic=[{0: Dim.DYNAMIC}] * 7
    )
    with pytest.raises(
        NotImplementedError, match="7 independent dynamic sizes, and the limit is 6"
    ):
        program.compile(tmp_path / "model")
