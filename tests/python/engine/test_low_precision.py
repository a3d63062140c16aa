"""The kernels for 16-bit floats and 8-bit integers. test_targets.py runs these at every width."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from support import ON_XLA, check, count, kernels_of, twin

pytestmark = pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")
HALVES = [torch.bfloat16, torch.float16]
FLOATS = [torch.float32, *HALVES]


def runs_of(function, *arguments):
    """The result on the device, having seen that packing the weights changes no bit of it."""
    moved = [twin(x, "xla") for x in arguments]
    first, *later = (function(*moved).cpu() for _ in range(4))
    for result in later:
        torch.testing.assert_close(result, first, rtol=0, atol=0, equal_nan=True)
    for given, kept in zip(arguments, moved, strict=True):
        assert torch.equal(kept.cpu(), given)
    return first


def assert_rounded(got, exact, roundings=1):
    """Sums are float32, so the error is that of rounding operands and results."""
    eps = max(torch.finfo(got.dtype).eps * roundings, 2e-5)
    typical = exact.square().mean().sqrt().item()
    torch.testing.assert_close(got.double(), exact, rtol=eps, atol=2 * eps * typical)


def laid_out(r, x):
    """`x` with its last two dimensions in either order, with gaps, or with neither contiguous."""
    kind = r.choice(["rows", "rows", "columns", "columns", "gaps", "scattered"])
    if kind == "columns":
        return x.mT.contiguous().mT
    if kind == "gaps":
        return F.pad(x, (3, 4))[..., 3:-4]
    return torch.stack([x, x], -1)[..., 0] if kind == "scattered" else x


def random_sizes(r):
    return r.choice([1, 2, 3, 5, 7, 17, 33, 150]), r.choice([1, 6, 31, 64, 131]), r.randint(1, 140)


@pytest.mark.parametrize("seed", range(24))
def test_products_of_halves(seed):
    r = random.Random(seed)
    (m, k, n), dtype, batch = random_sizes(r), HALVES[seed % 2], r.choice([(), (), (3,)])
    a, b = (laid_out(r, torch.randn(*batch, *shape).to(dtype)) for shape in [(m, k), (k, n)])
    bias = torch.randn(r.choice([(n,), (m, n), (m, 1)])).to(dtype)
    add_product = torch.baddbmm if batch else torch.addmm
    exact = add_product(bias.double(), a.double(), b.double())
    assert_rounded(runs_of(add_product, bias, a, b), exact)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("m,k,n", [(700, 1100, 70), (130, 9001, 67), (9, 70, 2100)])
def test_products_of_several_blocks(m, k, n, dtype):
    x, weight = torch.randn(m, k).to(dtype), torch.randn(n, k).to(dtype)
    assert_rounded(runs_of(F.linear, x, weight), F.linear(x.double(), weight.double()))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("m", [2, 40])
def test_what_is_not_finite_stays_in_its_row_and_column(m, dtype):
    x, weight = torch.randn(m, 35).to(dtype), torch.randn(70, 35).to(dtype)
    x[1, 34], weight[69, 0], weight[3, 34] = torch.inf, -torch.inf, torch.inf
    got, want = runs_of(F.linear, x, weight), F.linear(x.double(), weight.double())
    assert torch.equal(got.isfinite(), want.isfinite())


def results_and_gradients(function, arguments, device, dtype):
    inputs = [twin(x, device).to(dtype).requires_grad_() for x in arguments]
    result = function(*inputs)
    seed = torch.arange(result.numel()).view(result.shape) % 7 / 4 - 0.75
    gradients = torch.autograd.grad(result, inputs, seed.to(result))
    return [each.detach().cpu() for each in (result, *gradients)]


def check_rounded(function, arguments):
    got = results_and_gradients(function, arguments, "xla", arguments[0].dtype)
    exact = results_and_gradients(function, arguments, "cpu", torch.float64)
    for ours, theirs in zip(got, exact, strict=True):
        assert_rounded(ours, theirs)


@pytest.mark.parametrize("seed", range(16))
def test_convolutions_of_halves(seed):
    r = random.Random(seed)
    rank, groups, transposed = r.choice([1, 2, 2, 3]), r.choice([1, 1, 2, 8]), seed % 4 == 3
    inputs, outputs = (1, 1) if groups == 8 else (r.choice([3, 5, 32]), r.choice([7, 40]))
    sides = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    x = torch.randn(2, inputs * groups, *(r.randint(5, 9) for _ in range(rank)))
    weight = torch.randn(*sides, *(r.randint(1, 3) for _ in range(rank)))
    if r.random() < 0.5:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    convolve = functools.partial(
        getattr(F, f"conv_transpose{rank}d" if transposed else f"conv{rank}d"),
        stride=r.randint(1, 2),
        padding=r.randint(0, 1),
        dilation=r.randint(1, 2),
        groups=groups,
    )
    arguments = [t.to(HALVES[seed % 2]) for t in (x, weight, torch.randn(outputs * groups))]
    check_rounded(convolve, arguments)
    runs_of(convolve, *arguments)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("channels,size,stride", [(3, 7, 2), (32, 3, 1)])
def test_convolutions_that_some_processors_widen(dtype, channels, size, stride):
    convolve = functools.partial(F.conv2d, stride=stride, padding=size // 2)
    shapes = (2, channels, 17, 18), (40, channels, size, size), (40,)
    arguments = [torch.randn(shape).to(dtype) for shape in shapes]
    check_rounded(convolve, arguments)
    x, weight = (each.to("xla") for each in arguments[:2])
    first, *_ = (convolve(x, weight).cpu() for _ in range(5))
    assert torch.equal(convolve(x, weight.neg_()).cpu(), -first)


@pytest.mark.parametrize("seed", range(12))
def test_attention_of_halves(seed):
    r = random.Random(seed)
    dtype, heads, group = HALVES[seed % 2], r.choice([1, 3]), r.choice([1, 2])
    queries, keys, features = r.choice([1, 37, 110]), r.choice([5, 70, 129]), r.choice([7, 40, 64])
    q = torch.randn(1, heads * group, queries, features).to(dtype)
    k, v = torch.randn(2, 1, keys, heads, features).to(dtype).transpose(2, 3)
    visible = torch.rand(queries, keys) < 0.8
    visible[:, 0], visible[:, keys // 2 + 1 :] = True, False

    def attend(q, k, v):
        hiding = [{}, {"is_causal": True}, {"attn_mask": visible.to(q.device)}][seed % 3]
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **hiding)

    # Eager's gradients are taken from a rounded output too, which can cost many roundings.
    runs = [("xla", dtype), ("cpu", dtype), ("cpu", torch.float64)]
    results = (results_and_gradients(attend, [q, k, v], *run) for run in runs)
    for ours, eagers, exact in zip(*results, strict=True):
        rounding = torch.finfo(dtype).eps / 4 * exact.norm() + 1e-6
        assert (ours - exact).norm() < 1.5 * max((eagers - exact).norm(), rounding)


def random_integers(r, shape, dtype, span=256):
    """Half of them are the two extremes."""
    least = torch.iinfo(dtype).min + r.choice([0, (256 - span) // 2, 256 - span])
    return (torch.randint(-span // 2, span * 3 // 2, shape).clamp(0, span - 1) + least).to(dtype)


@pytest.mark.parametrize("seed", range(10))
def test_integer_products_are_exact(seed):
    r = random.Random(seed)
    m, k, n = random_sizes(r)
    a = laid_out(r, random_integers(r, (m, k), r.choice([torch.int8, torch.uint8])))
    b = laid_out(r, random_integers(r, (k, n), torch.int8, r.choice([16, 256])))
    assert torch.equal(runs_of(torch._int_mm, a, b), a.int() @ b.int())


@pytest.mark.parametrize("left,right", [(-128, -128), (127, -128), (127, 127)])
def test_integer_products_do_not_saturate(left, right):
    a = torch.full((7, 4099), left, dtype=torch.int8)
    b = torch.full((4099, 33), right, dtype=torch.int8)
    b[0, 0] = 0
    assert torch.equal(runs_of(torch._int_mm, a, b), a.int() @ b.int())


def dequantized(q, scales, zeros, dtype):
    grouped = q.unflatten(-1, (scales.shape[-1], -1)).to(dtype)
    if zeros is not None:
        grouped = grouped - zeros[..., None].to(dtype)
    return (grouped * scales[..., None].to(dtype)).flatten(-2)


def check_quantized(r, m, group, groups, n, dtype, quantizes_x):
    q = random_integers(
        r, (n, groups * group), r.choice([torch.int8, torch.uint8]), r.choice([16, 256])
    )
    zeros = r.choice([q[:, :groups].contiguous(), torch.zeros(n, groups, dtype=q.dtype), None])
    scales, bias = (torch.rand(n, groups) / 256).to(dtype), torch.randn(n).to(dtype)
    x = random_integers(r, (m, groups * group), r.choice([torch.int8, torch.uint8]))
    row_scales, row_zeros = (torch.rand(m, 1) / 64).to(dtype), x[:, :1].contiguous()
    if not quantizes_x:
        x = torch.randn(x.shape).to(dtype)

    def linear(x, row_scales, row_zeros, bias, q, scales, zeros=None, dtype=dtype):
        x = dequantized(x, row_scales, row_zeros, dtype) if quantizes_x else x.to(dtype)
        return F.linear(x, dequantized(q, scales, zeros, dtype), bias.to(dtype))

    arguments = [x, row_scales, row_zeros, bias, laid_out(r, q), scales]
    arguments += [] if zeros is None else [zeros]
    before = count("KeptWeights")
    assert_rounded(runs_of(linear, *arguments), linear(*arguments, dtype=torch.float64), 2)
    assert ON_XLA or count("KeptWeights") == before + 1


@pytest.mark.parametrize("seed", range(36))
def test_quantized_products(seed):
    r = random.Random(seed)
    m, _, n = random_sizes(r)
    group, groups = r.choice([(32, 5), (64, 2), (7, 9), (20, 3), (131, 1), (64, 1)])
    check_quantized(r, m, group, groups, max(n, 2), FLOATS[seed % 3], seed % 2 == 1)


@pytest.mark.parametrize("quantizes_x", [False, True])
@pytest.mark.parametrize("group,groups", [(96, 100), (9001, 1)])
def test_quantized_products_of_several_blocks(group, groups, quantizes_x):
    check_quantized(random.Random(group), 140, group, groups, 70, torch.float32, quantizes_x)


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("dtype", FLOATS)
def test_atens_packed_products(m, dtype):
    x, scales = torch.randn(m, 128).to(dtype), torch.rand(80).to(dtype)
    q = torch.randint(-128, 128, (80, 128), dtype=torch.int8)
    exact = F.linear(x.double(), q * scales.double()[:, None])
    assert_rounded(runs_of(torch._weight_int8pack_mm, x, q, scales), exact, 2)

    q, pairs = torch.randint(16, (80, 128), dtype=torch.int32), torch.randn(4, 80, 2).to(dtype)
    packed = torch._convert_weight_to_int4pack_for_cpu(q, 1)
    scales, zeros = pairs.double().repeat_interleave(32, 0).permute(2, 1, 0)
    got = runs_of(lambda *t: torch._weight_int4pack_mm_for_cpu(*t[:2], 32, t[2]), x, packed, pairs)
    assert_rounded(got, F.linear(x.double(), (q - 8) * scales + zeros), 2)
    assert ON_XLA or count("KeptWeights") == 2


@pytest.mark.skipif(ON_XLA, reason="the steps are the CPU engine's")
@pytest.mark.parametrize("dtype", FLOATS)
def test_what_follows_a_product_runs_on_its_blocks(dtype):
    x, residual = torch.randn(2, 150, 300).to(dtype)
    weight, bias = (torch.randn(300, 300) / 17).to(dtype), torch.randn(300).to(dtype)
    image = torch.randn(2, 20, 17, 17).to(dtype, memory_format=torch.channels_last)
    kernel, statistics = (torch.randn(70, 20, 3, 2) / 11).to(dtype), torch.rand(4, 70).to(dtype) + 1

    def layer(x, weight, bias, residual):
        return residual + 0.5 * F.gelu(F.linear(x, weight, bias))

    def block(image, kernel, statistics):
        return F.batch_norm(F.conv2d(image, kernel), *statistics).relu()

    for function, *arguments in [
        (layer, x, weight, bias, residual),
        (block, image, kernel, statistics),
    ]:
        exact = function(*(t.double() for t in arguments))
        assert_rounded(runs_of(function, *arguments), exact, 3)
        moved = [t.to("xla") for t in arguments]
        last = kernels_of(lambda: function(*moved).cpu())[-1]  # noqa: B023
        assert last.startswith(("matmul and fused", "convolution and fused"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_epilogue_does_not_overwrite_what_its_product_reads(dtype):
    def update(x, weight):
        x += (x @ weight).tanh()
        weight -= weight @ weight
        return x, weight

    x, weight = torch.randint(-2, 3, (2, 300, 300)).to(dtype)
    check(update, x, weight / 8, grad=False, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize(
    "shape,strides", [((1, 70), (0, 1)), ((1, 70), (3, 1)), ((5, 70), (0, 1)), ((5, 70), (1, 0))]
)
@pytest.mark.parametrize("on_the_left", [True, False])
def test_a_product_of_bytes_takes_any_strides(shape, strides, on_the_left, jit):
    """ATen's own kernel misreads these, so the oracle is a product of wider integers."""
    flat, other = (torch.randint(-128, 128, s, dtype=torch.int8) for s in [(70,), (70, 33)])

    def operands(device):
        odd, usual = flat.to(device).as_strided(shape, strides), other.to(device)
        return (odd, usual) if on_the_left else (usual.T, odd.T)

    a, b = operands("cpu")
    assert torch.equal(torch._int_mm(*operands("xla")).cpu(), a.int() @ b.int())
