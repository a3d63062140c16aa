"""cuDNN's fused attention, against eager's on the CPU in float32."""

import pytest
import torch
import torch.nn.functional as F
from support import count, run

HALVES = [torch.bfloat16, torch.float16]


def check_attention(dtype, queries=96, keys=96, features=64, key_heads=4, mask=None, **options):
    """A query whose gradient is left out is one for which eager's own is meaningless."""
    counted = options.pop("counted", torch.ones(()))

    def attend(q, k, v):
        bias = mask if mask is None or mask.dtype == torch.bool else mask.to(q.dtype)
        bias = bias if bias is None else bias.to(q.device)
        out = F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True, **options)
        return out.detach(), out * counted.to(out)

    shapes = [(2, 4, queries, features), *[(2, key_heads, keys, features)] * 2]
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    outputs, _, gradients = run(attend, inputs, "xla", True)
    exact_outputs, _, exact_gradients = run(attend, [x.float() for x in inputs], "cpu", True)
    for got, exact in zip((*outputs, *gradients), (*exact_outputs, *exact_gradients), strict=True):
        error = (got.detach().cpu().float() - exact.detach()).abs().max()
        assert error <= 2 * torch.finfo(dtype).eps * exact.abs().max()
    assert count("PjrtCudnnRefusal") == 0


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "key_heads": 2, "queries": 517, "keys": 517},
        {"is_causal": True, "queries": 33, "keys": 200},
        {"is_causal": True, "queries": 200, "keys": 33},
        {"features": 8, "queries": 2, "keys": 3, "key_heads": 1},
        {"features": 80, "scale": 0.3},
        {"features": 128, "is_causal": True},
        {"features": 256},
        {"features": 20},
        {"queries": 1},
    ],
    ids=str,
)
def test_shapes(options, dtype):
    check_attention(dtype, **options)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "shape", [(96, 96), (2, 1, 1, 96), (1, 4, 96, 96), (2, 4, 96, 96)], ids=str
)
def test_a_bias(shape, dtype):
    check_attention(dtype, mask=torch.randn(shape).to(dtype), key_heads=2)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("hidden", ["false", "-inf", "least", "-1e9"])
def test_left_padding_leaves_queries_with_no_key(hidden, dtype):
    """Whole blocks of keys are hidden, before those that are not."""
    positions = torch.arange(400)
    is_token = positions >= torch.tensor([300, 0]).view(2, 1, 1, 1)
    mask = is_token & (positions <= positions[:, None])
    counted = torch.ones(())
    if hidden != "false":
        value = torch.finfo(dtype).min if hidden == "least" else float(hidden)
        mask = torch.where(mask, 0, value).to(dtype)
        counted = counted if mask.min().isinf() else is_token.mT
    check_attention(dtype, 400, 400, mask=mask, counted=counted)
