"""The ops that choose a token."""

import math

import pytest
import torch
import transformers as hf
from support import ON_XLA, assert_same, check, unlowered

import tarry
from tarry._integrations.generation import filters

pytestmark = pytest.mark.every_backend


def scores_like(kind, length):
    x = torch.randn(3, length) * 3
    if kind == "ties":
        return x.round()
    return x.masked_fill(x < x.median(), -math.inf) if kind == "masked" else x


@pytest.mark.parametrize("kind", ["plain", "ties", "masked"])
@pytest.mark.parametrize("length", [1, 7, 5000])
def test_top_p_keeps_the_scores_that_transformers_does(kind, length, jit):
    scores = scores_like(kind, length)
    for top_p in (0, 0.3, 0.9):
        warper = hf.TopPLogitsWarper(top_p)
        got, want = warper(None, scores.to("xla")).cpu(), warper(None, scores)
        # Which of some equal scores go is up to the sort.
        assert torch.equal(got.sort().values, want.sort().values)
        assert torch.equal(got[got > -math.inf], scores[got > -math.inf])


@pytest.mark.parametrize("kind", ["plain", "ties", "masked"])
def test_a_top_k_for_each_row(kind):
    scores, counts = scores_like(kind, 300), torch.tensor([[1], [40], [1000]])
    got = filters.outside_top_k(scores.to("xla"), counts.to("xla")).cpu()
    edges = scores.sort(descending=True).values.gather(1, counts.clamp(max=300) - 1)
    assert torch.equal(got, scores < edges)


def test_marking_the_least_of_odd_keys():
    keys = torch.tensor([0.0, math.nan, -0.0, math.inf, -math.inf, 1e-37, -1e-37, 0.0, -math.nan])
    keys, limits = keys.expand(12, -1), torch.arange(-1.0, 11)[:, None]
    for weights in (torch.ones(12, 9), torch.randint(3, (9, 12)).float().t()):
        check(torch.ops.tarry.mark_least, keys, weights, limits, grad=False, strides=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_one_sample_follows_its_weights(dtype, jit):
    weights = torch.tensor([0, 1, 0, 2, 5, 0], dtype=dtype)
    samples = torch.multinomial(weights.expand(40_000, -1).to("xla"), 1).cpu()
    assert samples.shape == (40_000, 1) and samples.dtype == torch.int64 and not unlowered()
    shares = samples.flatten().bincount(minlength=6) / 40_000
    assert_same(shares, weights.float() / 8, rtol=0.05, atol=0)
    assert torch.multinomial(weights[:2].to("xla"), 1).tolist() == [1]


@pytest.mark.parametrize("weights", [[1, -1, 3], [0, 0, 0], [1, math.nan, 1], [1, math.inf, 1]])
def test_bad_weights_raise_eagers_error(weights):
    weights = torch.tensor(weights, dtype=torch.float32)
    with pytest.raises(RuntimeError) as eagers:
        torch.multinomial(weights, 1)
    with pytest.raises(RuntimeError) as ours:
        torch.multinomial(weights.to("xla"), 1).item()
    assert str(eagers.value) in str(ours.value)


def test_a_generator_of_ones_own():
    weights = torch.rand(50, 20).to("xla")
    first, second = (
        torch.multinomial(weights, 1, generator=torch.Generator("xla").manual_seed(3))
        for _ in range(2)
    )
    tarry.sync()
    assert torch.equal(first, second)


@pytest.mark.skipif(ON_XLA, reason="XLA's sort leaves equal elements in another order")
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("length", [1, 9, 40, 700, 4096, 9000])
def test_equal_elements_are_sorted_as_in_eager(dtype, length):
    x = torch.randint(-9, 9, (3, length)).to(dtype)
    if dtype == torch.float32:
        x[1, ::7], x[2, ::3] = math.nan, -0.0

    def orders(x):
        for descending in (False, True):
            yield from (x.sort(descending=descending, stable=stable) for stable in (False, True))
            yield x[0].sort(descending=descending)
            for count in {1, min(8, length), max(length // 3, 1), length}:
                yield from (x.topk(count, largest=descending, sorted=s) for s in (False, True))

    check(lambda x: list(orders(x)), x, grad=False)
