"""Teams that are larger than the machine give eager's results, with little scratch memory."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import ON_XLA, assert_same, check, check_accuracy

import tarry
from _tarry.native import C

pytestmark = [
    pytest.mark.filterwarnings("ignore:Tarry keeps recompiling"),
    pytest.mark.skipif(ON_XLA, reason="these are the CPU engine's threads"),
]


@pytest.fixture(params=[3, 16, 64])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    C.clear_caches()
    yield request.param
    torch.set_num_threads(before)
    C.clear_caches()


def whole(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape).to(dtype)


def counters_of(function):
    def run():
        result = function()
        tarry.sync(wait=True)
        return result

    return C.profile_teams(run)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("m,k,n", [(1, 3000, 700), (3, 9000, 20), (20, 20000, 30), (130, 300, 770)])
def test_matmuls(m, k, n, dtype, threads):
    def both_layouts(a, b, bias):
        return torch.addmm(bias, a, b).relu(), F.linear(a, b.t().contiguous(), bias)

    check_accuracy(both_layouts, *(whole(*s, dtype=dtype) for s in [(m, k), (k, n), (n,)]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size,stride", [(1, 1), (3, 1), (3, 2)])
def test_convolutions(size, stride, dtype, threads):
    x, weight = whole(3, 32, 30, 31, dtype=dtype), whole(40, 32, size, size, dtype=dtype)
    check_accuracy(lambda x, weight: F.conv2d(x, weight, None, stride, 1), x, weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("queries,causal", [(1, False), (2, False), (150, False), (150, True)])
def test_attention(queries, causal, dtype, threads):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    shapes = [(1, 4, queries, 40), (1, 2, 1100, 40), (1, 2, 1100, 40)]
    check_accuracy(attend, *(torch.randn(shape).to(dtype) for shape in shapes))


@pytest.mark.parametrize("visible", [slice(0), slice(3), slice(700, 1500), slice(-1, None)])
@pytest.mark.parametrize("poison", [None, math.nan, math.inf])
def test_decoding_in_parts_with_hidden_keys(visible, poison, threads):
    q, k, v = (torch.randn(1, 2, length, 64) for length in (1, 2000, 2000))
    mask = torch.full((1, 1, 1, 2000), -math.inf)
    mask[..., visible] = 0
    if poison is not None:
        v[0, 1, 1800, 5] = poison
    check(F.scaled_dot_product_attention, q, k, v, mask, grad=False)


def test_decoding_in_parts_with_a_static_cache(threads):
    def step(cache, place, q, new):
        for each in cache:
            each.index_copy_(2, place, new)
        mask = torch.where(torch.arange(3000, device=q.device) <= place, 0, -math.inf)
        return F.scaled_dot_product_attention(q, *cache, mask.expand(1, 1, 1, -1))

    cache = [torch.randn(1, 1, 3000, 64) for _ in range(2)]
    ours = [each.to("xla") for each in cache]
    for place in (0, 1, 5, 900, 2999):
        given = torch.tensor([place]), torch.randn(1, 1, 1, 64), torch.randn(1, 1, 1, 64)
        assert_same(step(ours, *(x.to("xla") for x in given)), step(cache, *given))


def test_decoding_divides_the_keys(threads):
    q, k = (torch.randn(1, 1, length, 64).to("xla") for length in (1, 32768))
    assert counters_of(lambda: F.scaled_dot_product_attention(q, k, k))["tasks"] >= threads


def test_a_small_step_wakes_few_threads(threads):
    """Work is counted in vectors, so with 128-bit ones a small step has fewer elements."""
    x = torch.randn(min(C.host_target().vector_bytes, 32) << 12).to("xla")
    assert 1 <= counters_of(lambda: x + 1)["wake_ups"] < 16


def test_attentions_gradients_take_little_scratch(threads):
    x = torch.randn(8, 12, 128, 64).to("xla").requires_grad_()
    y = F.scaled_dot_product_attention(x, x, x)
    counters = counters_of(lambda: torch.autograd.grad(y, x, y))
    assert 0 < counters["scratch_bytes"] < 30e6
