"""PyTorch's own attention layers reach the engine's routines, with eager's results."""

import copy

import pytest
import torch
from support import ON_XLA, assert_same, kernels_of, unlowered
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")
NEAR = {"rtol": 1e-4, "atol": 1e-5}
PADDING = torch.arange(7) >= torch.tensor([[7], [4], [0]])
CAUSAL = torch.ones(7, 7, dtype=torch.bool).triu(1)
MASKS = {
    "none": (None, None),
    "padding": (None, PADDING),
    "causal": (CAUSAL, None),
    "both": (CAUSAL, PADDING),
    "floats": (CAUSAL * -0.5, None),
    "by head": (torch.rand(3 * 4, 7, 7, generator=torch.Generator().manual_seed(0)) < 0.3, None),
}


@torch.no_grad()
def compare(layer, call, masks):
    for weight in layer.eval().parameters():
        weight.normal_(std=0.3)
    given = torch.randn(3, 7, 16), *masks
    ours = copy.deepcopy(layer).to("xla"), *(x if x is None else x.to("xla") for x in given)
    assert_same(call(*ours), call(layer, *given), **NEAR)
    assert not unlowered()
    return kernels_of(lambda: call(*ours)[0].cpu())


@pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("activation,norm_first", [("relu", False), ("gelu", True)])
def test_an_encoder_layer(activation, norm_first, masks):
    options = {"activation": activation, "norm_first": norm_first, "batch_first": True}
    steps = compare(nn.TransformerEncoderLayer(16, 4, 24, **options), nn.Module.__call__, masks)
    assert ON_XLA or "attention" in steps


@pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("needs_weights,averages", [(False, True), (True, True), (True, False)])
def test_multi_head_attention(needs_weights, averages, masks):
    def call(layer, x, mask, padding):
        return layer(x, x, x, padding, needs_weights, mask, averages)

    compare(nn.MultiheadAttention(16, 4, batch_first=True), call, masks)


def attend(q, k, v, slopes, blocks):
    def with_slopes(score, batch, head, i, j):
        return score - (i - j) * slopes[head]

    return flex_attention(q, k, v, with_slopes, blocks, enable_gqa=True)


@pytest.mark.patches("flex_attention_runs")
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("compiles", [False, True])
def test_flex_attention_and_its_gradients(compiles):
    given = [torch.randn(2, heads, 32, 16, requires_grad=True) for heads in (4, 2, 2)]
    slopes, distance = torch.rand(4), torch.arange(32)[:, None] - torch.arange(32)
    bias = (-distance * slopes[:, None, None]).masked_fill(distance < 0, -torch.inf)
    want = nn.functional.scaled_dot_product_attention(*given, bias[None], enable_gqa=True)
    ours = [each.detach().to("xla").requires_grad_() for each in given]
    blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, 32, 32, device="xla")
    call = torch.compile(attend, backend="tarry", fullgraph=True) if compiles else attend
    got = call(*ours, slopes.to("xla"), blocks)
    assert_same(got, want, **NEAR)
    gradients = [torch.autograd.grad(y.sin().sum(), x) for y, x in ((got, ours), (want, given))]
    assert_same(*gradients, **NEAR)
