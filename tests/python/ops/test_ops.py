"""Each lowering against eager: values, strides and gradients, with no host call."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import ON_XLA, check, unlowered

pytestmark = pytest.mark.pjrt_in_sweep

torch.manual_seed(0)
R = torch.randn
X, Y = R(5, 37), R(5, 37)
POSITIVE = X.abs() + 0.1
UNIT = torch.rand(5, 37) * 1.8 - 0.9
IMAGES = R(3, 6, 9, 10)
LAST = IMAGES.contiguous(memory_format=torch.channels_last)
INTS = torch.randint(-50, 50, (5, 37))
DIVISORS = torch.tensor([-7, -1, 1, 3, 11]).view(5, 1)
MASK = X > 0
ROWS = torch.tensor([4, 0, 0, 2])
LABELS = torch.tensor([3, -100, 36, 0, 3])
HEADS = R(2, 9, 4, 8).transpose(1, 2)
SPECIAL = torch.tensor(
    [0.0, -0.0, 1, -1, 1e-42, -1e-42, 3e38, 88.8, -104, math.inf, -math.inf, math.nan]
)

# XLA's CPU plugin flushes subnormal numbers to zero.
SPECIAL = SPECIAL[(SPECIAL == 0) | ~(SPECIAL.abs() < 1e-38)] if ON_XLA else SPECIAL

UNARY = "neg abs exp expm1 tanh erf sin cos atan sinh cosh sigmoid relu floor ceil round trunc frac"
UNARY += " sign reciprocal square isnan isinf isposinf isneginf isfinite logical_not"
BINARY = (
    "add sub mul div maximum minimum atan2 eq ne lt le gt ge logical_and logical_or logical_xor"
)
REDUCING = "sum mean prod amax amin argmax argmin var std var_mean max min logsumexp cumsum softmax"
REDUCING += " log_softmax"
ACTIVATIONS = "gelu silu leaky_relu elu softplus hardtanh relu6"


def batch_norm(x, training):
    mean, variance = x.new_zeros(6), x.new_ones(6)
    scale = torch.arange(6, dtype=x.dtype, device=x.device) + x.mean()
    return F.batch_norm(x, mean, variance, scale, -scale, training), mean, variance


def attention(q, k, v, **options):
    return F.scaled_dot_product_attention(q, k, v, **options)


CASES = {
    "hardshrink": (F.hardshrink, X),
    "sort": (lambda x: (x.sort(0, descending=True), x.topk(3, largest=False)), X),
    "average_pools": (lambda x: (F.avg_pool2d(x, 3, 2, 1), F.adaptive_avg_pool2d(x, (4, 5))), LAST),
    "max_pool3d_indices": (
        lambda x: F.max_pool3d(x, (1, 3, 2), 2, (0, 1, 1), return_indices=True),
        IMAGES,
    ),
    "average_pool_gaps": (lambda x: F.avg_pool2d(x, (2, 3), (3, 2), 1, True, False), IMAGES),
    "constant_pads": (lambda x: [F.pad(x, (2, -1, -2, 3), value=1.5), F.pad(x, (0, -1))], LAST),
    "nearest_doubled": (lambda x: F.interpolate(x, scale_factor=(2, 3)), IMAGES),
    "bilinear_mixed": (lambda x: F.interpolate(x, (3, 11), mode="bilinear"), IMAGES),
    "bilinear_same_size": (
        lambda x: F.interpolate(1 / x.detach().round(), x.shape[2:], mode="bilinear"),
        IMAGES,
    ),
    "max_pool3d": (lambda x: F.max_pool3d(x, 2, padding=1), IMAGES),
    "pads_of_nothing": (lambda x: [F.pad(x[:0], (1, 1, 2, 0)), F.pad(x, (-37, 2), value=3)], INTS),
    "pads_that_replace_a_column": (lambda x: F.pad(x[..., :1, :1], (-1, 1, 1, 0)), IMAGES),
    "triangles_of_one_element": (lambda x: [x[:1, :1].tril(-1), x[:1, :1].triu(-1)], X),
    "pads": (lambda x: [F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate")], IMAGES),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w, -w), IMAGES, R(6)),
    "scatter_amax": (
        lambda x, i: x.detach().scatter_reduce(0, i % 5, x.detach() * 2, "amax"),
        X,
        INTS,
    ),
    "spectrum": (lambda x: torch.fft.irfft(torch.fft.rfft(x.detach()), norm="ortho"), X[:, :36]),
    **{name: (getattr(torch, name), X) for name in UNARY.split()},
    **{
        name: (getattr(torch, name), POSITIVE)
        for name in ("sqrt", "rsqrt", "log", "log1p", "log2", "log10")
    },
    **{name: (getattr(torch, name), UNIT) for name in ("tan", "asin", "acos")},
    **{name: (getattr(torch, name), X, Y[0]) for name in BINARY.split()},
    **{name: (getattr(F, name), X * 3) for name in ACTIVATIONS.split()},
    **{
        f"{name}_{dim}": (lambda x, name=name, dim=dim: getattr(torch, name)(x, dim), IMAGES)
        for name in REDUCING.split()
        for dim in (0, 1, 3)
    },
    "hard_activations": (lambda x: (F.hardswish(x.detach()), F.hardsigmoid(x.detach())), X * 3),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), X),
    "threshold": (lambda x: F.threshold(x, 0.2, -3.0), X),
    "scalars": (lambda x: (2 - x, x * 3, 1.5 / x, torch.add(x, x, alpha=-0.3)), X),
    "powers": (lambda x: [x**e for e in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 2.7)], POSITIVE + 1),
    "tensor_power": (lambda x, y: (x**y, 2**y), POSITIVE + 1, UNIT),
    "integer_power": (lambda x: x**5, INTS),
    "integer_division": (
        lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b),
        INTS,
        DIVISORS,
    ),
    "float_division": (lambda a, b: (a.detach() // b, a % b, a.fmod(b)), X * 20, DIVISORS),
    "bits": (lambda a, b: (a & b, a | 5, a ^ b, ~a), INTS, DIVISORS),
    "promotion": (
        lambda x, i, m: (x + i, i * m, m + m, i.int() + i, x.double() * x, i * 0.5),
        X,
        INTS,
        MASK,
    ),
    "casts": (
        lambda x: [
            x.detach().to(t)
            for t in (torch.half, torch.bfloat16, torch.int8, torch.bool, torch.long)
        ],
        X * 30,
    ),
    "clamp": (lambda x, y: (x.clamp(-1, 0.5), x.clamp(min=0), x.clamp(y - 1, y + 1)), X, Y),
    "where": (lambda m, x, y: (torch.where(m, x, y), x.masked_fill(m, -7)), MASK, X, Y[0]),
    "lerp": (lambda x, y: (x.lerp(y, 0.1), x.lerp(y, 0.9), x.lerp(y, x)), X, Y),
    "addc": (lambda x, y: (x.addcmul(x, y, value=2), x.addcdiv(x, y, value=-1)), X, POSITIVE + 1),
    "transposed_operand": (lambda x, y: (x.t() + 1, x.t() * y.t().contiguous()), X, Y),
    "channels_last": (lambda x: (x + 1).relu() * x.mean((2, 3), keepdim=True), LAST),
    "whole_reductions": (lambda x: (x.sum(), x.mean(), x.max(), x.min(), x.argmax(), x.norm()), X),
    "norms": (lambda x: [torch.linalg.vector_norm(x, p, 1) for p in (1, 2, math.inf)], X),
    "truth": (lambda m: (m.any(), m.all(0), m.any((0, 1)), m.sum(1), m.cumsum(1)), MASK),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (9, 10), w, b), IMAGES, R(9, 10), R(9, 10)),
    "bare_layer_norm": (lambda x: F.layer_norm(x, (37,)), X),
    "batch_norm": (lambda x: batch_norm(x, True), IMAGES),
    "batch_norm_last": (lambda x: batch_norm(x, True), LAST),
    "batch_norm_eval": (lambda x: batch_norm(x, False), IMAGES),
    **{
        f"cross_entropy_{how}": (
            lambda x, y, w, how=how: F.cross_entropy(x, y, w.detach(), reduction=how),
            X,
            LABELS,
            POSITIVE[0],
        )
        for how in ("mean", "sum", "none")
    },
    "mse_loss": (F.mse_loss, X, Y),
    "embedding": (lambda i, w: F.embedding(i.view(2, 2), w, padding_idx=2), ROWS, X),
    "index_select": (lambda x, i: (x.index_select(0, i), x.index_select(1, i)), X, ROWS),
    "gather": (lambda x, i: x.gather(1, i.abs() % 37), X, INTS),
    "index": (lambda x, i: (x[i - 4], x[:, i], x[i, i], x[i[:, None], i]), X, ROWS),
    "index_apart": (lambda x, i: x[i % 3, :, i], IMAGES, ROWS),
    "index_put": (lambda x, i, y: x.index_put((i,), y[:4], accumulate=True), X, ROWS, Y),
    "mask_put": (lambda x, m: x.detach().index_put((m,), torch.tensor(2, dtype=x.dtype)), X, MASK),
    "index_add": (lambda x, i, y: x.index_add(0, i, y[:4], alpha=2), X, ROWS, Y),
    "index_copy": (lambda x, i, y: x.detach().index_copy(0, i[:2], y[:2].detach()), X, ROWS, Y),
    "scatter_corner": (
        lambda x, y: x.detach().scatter_add(1, (y[:2, :3] > 0).long(), y.detach()),
        X,
        Y,
    ),
    "isin": (
        lambda i: (
            torch.isin(i, i[0, :3]),
            torch.isin(i.t(), i[1, :2].float(), invert=True),
            torch.isin(i[0, 0], i[0, 0].short()),
        ),
        INTS,
    ),
    "roll": (lambda x: (x.roll((2, -40), (0, -1)), x.roll(7), x.detach().half().roll(1, 1)), X),
    "scatter": (
        lambda x, i, y: (x.scatter(1, i.abs() % 37, 2.0), x.scatter_add(1, i.abs() % 37, y)),
        X,
        INTS,
        Y,
    ),
    "cat": (lambda x, y: (torch.cat([x, y[:2], x.new_empty(0)]), torch.stack([x, y], 2)), X, Y),
    "cat_last": (lambda x: torch.cat([x, x], 1), LAST),
    "slices": (lambda x: (x[1:, ::3] * 2, x[2] + 1, F.pad(x, (1, 2)), x.repeat(2, 1)), X),
    "flip": (lambda x: x.flip((0, -1)), IMAGES),
    "flip_of_views": (lambda x: (x.flip(1), x[:, ::2].flip(2), x.mT.flip((0, 3))), LAST),
    "triangles_of_views": (lambda x: (x.T.tril(), x[:, ::2].triu(2), x[0].expand(3, -1).tril()), X),
    "max_pool_of_a_view": (lambda x: F.max_pool2d(x[0].permute(2, 0, 1), 2), IMAGES),
    "triangles": (lambda x: (x.tril(), x.triu(2)), X),
    "factories": (
        lambda x: (
            torch.arange(2, 30, 3, device=x.device),
            torch.full_like(x, 2.5),
            x.new_zeros(3),
        ),
        X,
    ),
    "linear": (F.linear, IMAGES, R(7, 10), R(7)),
    "matmuls": (
        lambda x, y: (
            x @ y.t(),
            x @ y[0],
            x[0] @ y[0],
            torch.addmm(x[:, :5], x, y.t(), beta=2, alpha=3),
        ),
        X,
        Y,
    ),
    "bmm": (lambda x: x @ x.mT, IMAGES),
    "conv1d": (F.conv1d, IMAGES[0], R(4, 9, 3)),
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, 2, 1, groups=2), IMAGES, R(4, 3, 3, 3), R(4)),
    "conv2d_last": (F.conv2d, LAST, R(4, 6, 3, 3)),
    "conv_transpose": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1), IMAGES, R(6, 2, 3, 3)),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGES),
    "max_pool_wide": (lambda x: F.max_pool2d(x, 4, 1, 2, return_indices=True), IMAGES),
    "max_pool_ties": (
        lambda x: F.max_pool2d(x.detach().round().log(), 3, 2, 1, return_indices=True),
        IMAGES + 1,
    ),
    "max_pool_last": (lambda x: F.max_pool2d(x, 2, return_indices=True), LAST),
    "attention": (lambda q: attention(q, q * 0.5, q + 1, is_causal=True), HEADS),
    "attention_masked": (
        lambda q, m: attention(q, q, q, attn_mask=m),
        HEADS.contiguous(),
        R(9, 9) > -1,
    ),
    "attention_grouped": (lambda q: attention(q, q[:, :2], q[:, 2:], enable_gqa=True), HEADS),
}


@pytest.mark.parametrize("name", CASES)
def test_float32(name):
    check(*CASES[name], rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", CASES)
def test_float64(name):
    function, *arguments = CASES[name]
    check(function, *[t.double() if t.is_floating_point() else t for t in arguments])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", [*UNARY.split(), *BINARY.split(), "scalars", "sum_1", "softmax_3"])
def test_halves(name, dtype):
    function, *arguments = CASES[name]
    check(function, *[t.to(dtype) for t in arguments], grad=False)


@pytest.mark.skipif(ON_XLA, reason="of the CPU engine's own functions")
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf", "sin", "cos", "sigmoid"])
def test_vector_math_is_within_a_few_ulp_over_every_magnitude(name):
    bits = torch.randint(-(2**31), 2**31, (200_000,)).int()
    x = torch.cat([bits.view(torch.float32), R(100_000) * 4, SPECIAL])
    function = getattr(torch, name)
    got, want = function(x.to("xla")).cpu(), function(x.double()).float()
    torch.testing.assert_close(got, want, rtol=3e-7, atol=1e-38, equal_nan=True)
    assert torch.equal(got[want == 0].signbit(), want[want == 0].signbit())


def test_arithmetic_is_bit_exact():
    def chain(x, y):
        return ((x * y + x) / y - x * 0.1).reciprocal()

    check(chain, R(1000), R(1000), grad=False, rtol=0, atol=0)


@pytest.mark.parametrize("name", BINARY.split())
def test_special_values(name):
    check(getattr(torch, name), SPECIAL[:, None], SPECIAL, grad=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.median(1),
        lambda x: x.cumprod(1),
        lambda x: torch.linalg.qr(x.t()).R,
        lambda x: torch.fft.rfft(x).abs(),
        lambda x: x[x > 0],
        lambda x: x.detach().round().unique(return_counts=True),
        lambda x: F.interpolate(x[None, None], 9, mode="bilinear", antialias=True),
        lambda x: x.detach().clone().lgamma_(),
        lambda x: torch.cummax(x, 0),
    ],
)
def test_ops_without_a_lowering_work(function, jit):
    check(lambda x: function(x * 2), X, lowered=False, rtol=1e-4, atol=1e-4)
    assert unlowered()


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@pytest.mark.parametrize("length,start,count", [(17, 6, 7), (130, 8, 95)])
def test_a_slice_is_written_from_one_that_overlaps_it(length, start, count, dtype):
    def shift(x):
        x.copy_(x.flip(0))
        x.narrow(0, start, count).copy_(-x.narrow(0, 0, count))
        return x

    check(shift, torch.arange(length).to(dtype), grad=False)


def test_sums_and_products_of_nothing_are_lowered():
    check(lambda x: (x[:, :0].sum(1), x[:0].sum(), x[:0].prod(0)), X, grad=False)
