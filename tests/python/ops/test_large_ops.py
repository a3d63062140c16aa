"""Ops that take another way once they are large give the same results as eager there too."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import ON_XLA, assert_same, check, count, kernels_of

import tarry
from _tarry.native import C

pytestmark = pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")

ON_THE_HOST = {
    "flip": (lambda x: x.flip(-1), (130, 131)),
    "reflection_pad2d": (lambda x: F.pad(x, (1, 2, 3, 0), "reflect"), (2, 3, 60, 61)),
    "_adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 7), (2, 3, 60, 61)),
    "_pdist_forward": (F.pdist, (200, 9)),
    "convolution": (
        lambda x: F.conv_transpose1d(x, x[:1, :, :9].transpose(0, 1), stride=4),
        (2, 30, 300),
    ),
    "grid_sampler_2d": (
        lambda x: F.grid_sample(x, x[:, :9, :7, :2], align_corners=False),
        (2, 24, 80, 81),
    ),
    "multilabel_margin_loss_forward": (
        lambda x: F.multilabel_margin_loss(x, (3 - torch.arange(900, device=x.device)).clamp(-1)),
        (900,),
    ),
    "exp2": (lambda x: x.clone()[1:].exp2_(), (130, 131)),
}


@pytest.mark.parametrize("name", ON_THE_HOST)
def test_a_quicker_kernel_of_the_host_is_used(name):
    op, shape = ON_THE_HOST[name]
    x = torch.randn(shape)
    check(lambda x: op(x.sin()) * 2, x, lowered=False, rtol=1e-3, atol=1e-3)
    assert count(f"xla::{name}") or count(f"xla::{name}_")
    steps = kernels_of(lambda: op(x.to("xla")).cpu())
    assert ON_XLA or any(step.startswith(f"aten::{name}") for step in steps)


@pytest.mark.skipif(ON_XLA, reason="XLA sums floats in another order, and not as doubles")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("shape", [(3, 50, 9), (2, 7, 1100), (1, 300, 300)])
def test_running_sums_down_columns(shape, dtype):
    check(lambda x: x.cumsum(1), (torch.randn(shape) * 9).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_a_transpose_in_strips(dtype):
    x = (torch.rand(3, 333, 130) * 99).to(dtype)
    check(lambda x: (x.mT.contiguous(), x.mT.flatten(1) + x.flatten(1)), x, grad=False)


@pytest.mark.skipif(ON_XLA, reason="XLA flushes subnormal numbers")
def test_remainders_are_exact():
    special = torch.tensor(
        [0, -0.0, 1, -3, 0.1, 1e-42, 3e38, math.inf, math.nan, 2**27, 2**28 + 32]
    )
    a, b = (torch.randn(2, 4000) * 10 ** (torch.rand(2, 4000) * 9)).unbind()
    for x, y in [(a, b), (b * 7, b), torch.cartesian_prod(special, special).unbind(1)]:
        want = torch.tensor(
            [
                math.fmod(p, q) if q and math.isfinite(p) else math.nan
                for p, q in zip(x.tolist(), y.tolist(), strict=True)
            ]
        )
        got = x.to("xla").fmod(y.to("xla")).cpu()
        assert_same(got, want, rtol=0, atol=0)
        assert torch.equal(got.signbit()[want == 0], want.signbit()[want == 0])


@pytest.mark.parametrize("size", [1, 2, 300, 5000, 300_000])
def test_a_permutation_sorts_uniform_draws(size, jit):
    torch.manual_seed(size)
    got = torch.randperm(size, device="xla").cpu()
    torch.manual_seed(size)
    keys = torch.rand(size, dtype=torch.float64, device="xla").cpu()
    assert torch.equal(got, keys.argsort(stable=True))


def test_normal_floats_are_the_doubles_rounded():
    draws = []
    for dtype in (torch.float32, torch.float64):
        torch.manual_seed(1)
        draws.append(torch.randn(200_001, dtype=dtype, device="xla").cpu().double())
    # Near 1, a float's rounding of the uniform draw shows in its logarithm.
    assert_same(*draws, rtol=1e-5, atol=1e-4)
    assert (draws[0] - draws[1]).abs().mean() < 3e-7


@pytest.mark.skipif(ON_XLA, reason="there every graph is compiled")
@pytest.mark.parametrize("length,is_planned", [(10, False), (100_000, True)])
def test_new_sizes_are_planned_at_once_only_if_that_pays(length, is_planned, empty_caches):
    C.set_jit_mode(C.JitMode.auto)

    def is_fused(length):
        x = torch.ones(length).to("xla")
        return any("fused" in step for step in kernels_of(lambda: (x.sin() * 2).cpu()))

    tarry.sync()
    assert [is_fused(length + i) for i in (0, 1, 1)] == [False, is_planned, True]
