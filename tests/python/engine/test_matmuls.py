"""Matrix products, convolutions and attention, on every path through the engine's routines."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import ON_XLA, check, check_accuracy

pytestmark = [
    pytest.mark.every_backend,
    pytest.mark.filterwarnings("ignore:Tarry keeps recompiling"),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layout", ["ab", "Ab", "aB", "AB"])
@pytest.mark.parametrize(
    "m,k,n",
    [
        (1, 1, 1),
        (1, 70, 201),
        (2, 300, 9),
        (5, 33, 130),
        (7, 1100, 67),
        (11, 301, 1030),
        (35, 130, 300),
        (301, 70, 1),
        (263, 1030, 530),
    ],
)
def test_matmul_paths(m, k, n, layout, dtype):
    def draw(*shape):
        return torch.randint(-4, 5, shape).to(dtype)

    a = draw(k, m).t() if "A" in layout else draw(m, k)
    b = draw(n, k).t() if "B" in layout else draw(k, n)

    def products(a, b, bias, full):
        return a @ b, torch.addmm(bias, a, b), torch.addmm(full, a, b), a[:, ::2] @ b[::2]

    check(products, a, b, draw(n), draw(m, n), grad=False, rtol=0, atol=0)


@pytest.mark.parametrize("m,k,n", [(3, 3, 4), (1, 1, 1), (2, 30, 7), (40, 1, 33)])
def test_batches_of_tiny_matrices(m, k, n):
    def products(a, b, bias):
        return a @ b, torch.baddbmm(bias, a, b[:1].expand_as(b)), a.bfloat16() @ b.bfloat16()

    a, b, bias = (torch.randint(-2, 3, s).float() for s in [(131, k, m), (131, k, n), (n,)])
    check(products, a.mT, b, bias, grad=False, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_attention_and_convolutions_of_halves(dtype):
    def run(x, weight):
        y = F.conv2d(x, weight, padding=1)
        return F.scaled_dot_product_attention(y, x, x, is_causal=True)

    x, weight = torch.randn(2, 16, 9, 8) / 2, torch.randn(16, 16, 3, 3) / 12
    check_accuracy(run, x.to(dtype), weight.to(dtype))


@pytest.mark.parametrize("thin", [False, True])
@pytest.mark.parametrize("seed", range(8 if ON_XLA else 80))
def test_random_convolutions(seed, thin):
    r = random.Random(seed)
    rank, groups, transposed = (
        r.choice([1, 2, 2, 2, 3]),
        r.choice([1, 1, 1, 2, 5]),
        r.random() < 0.25,
    )
    inputs, outputs = (
        r.choice([1, 1, 3, 8, 17, 70, 140][: 8 - rank - (groups > 1)]) for _ in range(2)
    )
    if thin:
        groups, inputs, outputs = r.choice([9, 16, 35]), *r.choices([1, 2, 3, 4, 8], k=2)
    size, stride, padding, dilation = (
        [r.randint(*b) for _ in range(rank)] for b in [(1, 4), (1, 3), (0, 2), (1, 2)]
    )
    space = [
        d * (k - 1) + 1 + 2 * p + r.randrange(40 // rank**2 + 1)
        for k, p, d in zip(size, padding, dilation, strict=True)
    ]
    extra = [r.randrange(s) * transposed for s in stride]

    def draw(*shape):
        x = torch.randint(-2, 3, shape).to(torch.float64 if seed % 5 == 0 else torch.float32)
        return (
            x.movedim(1, -1).contiguous().movedim(-1, 1)
            if len(shape) == 4 and r.random() < 0.4
            else x
        )

    def convolve(x, weight, bias):
        return torch.convolution(
            x, weight, bias, stride, padding, dilation, transposed, extra, groups
        )

    weight = (
        draw(inputs * groups, outputs, *size)
        if transposed
        else draw(outputs * groups, inputs, *size)
    )
    x = draw(r.randint(1, 3), inputs * groups, *space)
    check(convolve, x, weight, draw(outputs * groups), strides=False, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("m,k,n", [(1, 70, 201), (3, 33, 17), (8, 1, 5), (40, 30, 1), (35, 50, 60)])
def test_products_of_halves(m, k, n, dtype):
    def draw(*shape):
        return torch.randint(-2, 3, shape).to(dtype)

    def products(a, b, transposed, bias):
        repeated = bias[0].expand(m, k)
        return a @ b, F.linear(a, transposed, bias), a[:, ::2] @ b[::2], repeated @ b

    check(products, draw(m, k), draw(k, n), draw(n, k), draw(n), grad=False, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(8 if ON_XLA else 60))
def test_random_attention(seed):
    r = random.Random(seed)
    batch, key_heads, group = r.choice([1, 1, 3]), r.choice([1, 1, 2, 5]), r.choice([1, 1, 2, 3])
    queries, keys = (r.choice([1, 1, 2, 7, 33, 100, 215]) for _ in range(2))
    features = r.choice([1, 8, 20, 64, 83])
    dtype = torch.float64 if seed % 5 == 0 else torch.float32

    def draw(heads, length):
        x = torch.randn(batch, length, heads, features, dtype=dtype).transpose(1, 2)
        return x.contiguous() if r.random() < 0.5 else x

    kind, mask = r.choice(["none", "causal", "added", "hidden"]), None
    if kind in ("added", "hidden"):
        shape = [r.choice([1, n, n]) for n in (batch, key_heads * group, queries, keys)]
        mask = torch.randn(shape[::-1], dtype=dtype).permute(3, 2, 1, 0)
        mask = r.choice([mask, mask.contiguous(), mask[0, 0]])
        mask = mask > -0.3 if kind == "hidden" else mask

    def attend(q, k, v):
        given = mask if mask is None else mask.to(q.device)
        return F.scaled_dot_product_attention(
            q, k, v, given, is_causal=kind == "causal", enable_gqa=True
        )

    arguments = draw(key_heads * group, queries), draw(key_heads, keys), draw(key_heads, keys)
    check(attend, *arguments, strides=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("poison", [None, 1, 2])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_padding(causal, poison):
    mask = torch.arange(130) < torch.tensor([130, 71, 1, 0]).view(4, 1, 1, 1)
    mask = mask & torch.ones(130, 130, dtype=torch.bool).tril() if causal else mask
    qkv = [torch.randn(4, 2, 130, 12) for _ in range(3)]
    if poison:
        qkv[poison][1, 0, 100, 3] = math.nan

    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)

    check(attend, *qkv, mask, grad=not poison, strides=False, rtol=1e-4, atol=1e-4)


def whole_numbers(r, *shape):
    x = torch.randint(-2, 3, shape).float()
    return (
        x.movedim(1, -1).contiguous().movedim(-1, 1) if len(shape) > 1 and r.random() < 0.3 else x
    )


@pytest.mark.parametrize("seed", range(3 if ON_XLA else 30))
def test_three_by_three_convolutions(seed):
    r = random.Random(seed)
    inputs, outputs = (r.choice([16, 21, 64, 70, 150]) for _ in range(2))
    padding = [r.randint(0, 2), r.randint(0, 2)]
    x = whole_numbers(r, r.randint(1, 3), inputs, r.randint(5, 30), r.choice([5, 6, 19, 34]))
    transposed = r.random() < 0.2
    weight = whole_numbers(r, *((inputs, outputs) if transposed else (outputs, inputs)), 3, 3)
    weight[weight == 0] = 3  # Winograd's method declines a kernel with zeros
    convolve = functools.partial(F.conv_transpose2d if transposed else F.conv2d, padding=padding)
    check(convolve, x, weight, whole_numbers(r, outputs), strides=False, rtol=0, atol=0)


def test_a_convolution_keeps_infinities():
    x, weight = (torch.randint(1, 5, s).float() for s in [(1, 16, 12, 12), (16, 16, 3, 3)])
    x[0, 3, 5, 6], x[0, 4, 10, 1] = math.inf, math.nan
    check(F.conv2d, x, weight, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(3 if ON_XLA else 30))
def test_depthwise_convolutions(seed):
    r = random.Random(seed)
    rank, channels = r.choice([1, 2, 2, 3]), r.choice([4, 16, 37, 256])
    size, stride, padding, dilation = (
        [r.randint(*b) for _ in range(rank)] for b in [(1, 9 - 2 * rank), (1, 3), (0, 3), (1, 2)]
    )
    space = [d * k + r.randrange(50 // rank**2) for k, d in zip(size, dilation, strict=True)]
    shapes = (r.randint(1, 3), channels, *space), (channels, 1, *size), (channels,)

    def convolve(*arrays):
        return torch.convolution(*arrays, stride, padding, dilation, False, [0] * rank, channels)

    arrays = (whole_numbers(r, *shape) for shape in shapes)
    check(convolve, *arrays, strides=False, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_recurrent_layers_join_their_products(kind):
    layers = kind(70, 66, 2, bidirectional=True, batch_first=True)

    def run(x, *weights):
        named = dict(zip(dict(layers.named_parameters()), weights, strict=True))
        return torch.func.functional_call(layers, named, x)[0]

    check(run, torch.randn(3, 6, 70), *layers.parameters(), strides=False, rtol=1e-4, atol=1e-4)


def test_products_are_joined_only_where_independent():
    def run(xs, w, bias):
        apart = [torch.addmm(bias, x, w) for x in xs]
        chain, total = xs[0], w
        for x in xs:
            chain = (chain @ w).tanh()
            total = total.add(x.t() @ chain, alpha=0.5)
        return torch.stack(apart), chain, total, [x @ w for x in apart]

    xs = [torch.randn(3, 70) for _ in range(6)]
    check_accuracy(run, xs, torch.randn(70, 70) / 8, torch.randn(70), strides=False)
