"""Quantised models, from torchao or written by hand, run on integer kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import ON_XLA, clear_metrics, count, executions, kernels_of, unlowered
from torch import nn
from torchao import quantization as q

pytestmark = pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")
ASYMMETRIC = q.MappingType.ASYMMETRIC
CONFIGS = {
    "int8 weights": q.Int8WeightOnlyConfig(),
    "int8 weights by group": q.Int8WeightOnlyConfig(granularity=q.PerGroup(32)),
    "int8": q.Int8DynamicActivationInt8WeightConfig(),
    "int8 with zero points": q.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ASYMMETRIC),
    "int4 weights": q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32), ASYMMETRIC),
    "intx by row": q.Int8DynamicActivationIntxWeightConfig(torch.int8, q.PerAxis(0)),
    "int4": q.Int8DynamicActivationIntxWeightConfig(torch.int4, q.PerGroup(32)),
    "int4 with zero points": q.Int8DynamicActivationIntxWeightConfig(
        torch.int4, q.PerGroup(32), ASYMMETRIC
    ),
}


def quantized(config, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(96, 160), nn.ReLU(), nn.Linear(160, 50)).to(dtype)
    q.quantize_(model, config)
    return model


def assert_close(got, want):
    """An activation that rounds the other way moves a result by about this much."""
    assert (got.cpu() - want).norm() < 0.01 * want.norm()


def assert_integer_kernels(call, products):
    if not ON_XLA:
        names = [name.split()[0] for name in kernels_of(call)]
        assert names.count("quantized_matmul") >= products and "matmul" not in names


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_torchao_on_the_device(config, dtype):
    model, x = quantized(config, dtype), torch.randn(2, 7, 96).to(dtype)
    moved, given = copy.deepcopy(model).to("xla"), x.to("xla")
    assert_close(moved(given), model(x))
    clear_metrics()
    assert_close(moved(given), model(x))
    assert executions() == 1 and not unlowered()
    assert count("KeptWeights") == count("UnpackedWeights") == 0
    assert_integer_kernels(lambda: moved(given).cpu(), 2)
    for name, weight in moved.state_dict().items():
        if name.endswith("weight"):
            assert torch.equal(weight.cpu().dequantize(), model.state_dict()[name].dequantize())


@torch.no_grad()
@pytest.mark.parametrize("name", ["int8 weights", "int8 with zero points", "int4"])
def test_torchao_compiled_and_frozen(name):
    model, x = quantized(CONFIGS[name]), torch.randn(14, 96)
    compiled = torch.compile(model, backend="tarry", options={"freeze": True})
    for _ in range(3):
        assert_close(compiled(x), model(x))
    assert count("KeptWeights") == 2
    assert_integer_kernels(lambda: compiled(x), 2)


@torch.no_grad()
def test_transformers_loads_a_quantized_model(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    quantizing = transformers.TorchAoConfig(CONFIGS["int4"])
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=quantizing)
    tokens = torch.randint(99, (1, 9))
    want = model(tokens).logits
    model.to("xla")
    assert_close(model(tokens.to("xla")).logits, want)
    if not ON_XLA:
        steps = kernels_of(lambda: model(tokens.to("xla")).logits.cpu())
        # The query, key and value share a step, and so do the gate and the layer beside it.
        assert sum("quantized_matmul" in name for name in steps) == 4
        assert sum("matmul" in name for name in steps) == 5


def two_in_a_byte(packed, zero, scale):
    return (torch.stack([packed & 15, packed >> 4], -1).flatten(1).float() - zero) * scale


BY_HAND = {
    "promoted": lambda w, zero, scale: (w - zero.float()) * scale,
    "in int32": lambda w, zero, scale: scale * (w.int() - zero.int()),
    "wrapping around": lambda w, zero, scale: (w - zero) * scale,
    "with numbers": lambda w, zero, scale: (w.float() - 128) * 0.01,
    "with a computed scale": lambda w, zero, scale: w * scale.exp(),
    "two in a byte": lambda w, zero, scale: two_in_a_byte(w[:, :48], zero % 16, scale),
}


@pytest.mark.parametrize("dequantize", BY_HAND.values(), ids=BY_HAND)
def test_layers_written_by_hand(dequantize):
    w, zero = (torch.randint(256, (70, n), dtype=torch.uint8) for n in (96, 1))
    tensors = [torch.randn(9, 96), w, zero, torch.rand(70, 1)]
    moved = [each.to("xla") for each in tensors]

    def linear(x, *weights):
        return F.linear(x, dequantize(*weights)).cpu()

    for changed in (0, 3, 2, 1):
        for each in (tensors[changed], moved[changed]):
            each.add_(3)
        want = linear(*tensors)
        for _ in range(5):
            torch.testing.assert_close(linear(*moved), want, rtol=0, atol=1e-5 * want.abs().max())
    assert_integer_kernels(lambda: linear(*moved), 1)
    if not ON_XLA:
        assert len(kernels_of(lambda: linear(*moved))) == 1


def test_weights_that_are_computed_in_other_ways_are_packed_apart():
    x, w = torch.randn(9, 96), torch.randint(256, (70, 96), dtype=torch.uint8)
    moved = x.to("xla"), w.to("xla")
    for unpack in (lambda w: w & 15, lambda w: w | 15, lambda w: w & 7, lambda w: w & 15):
        for _ in range(4):
            got = F.linear(moved[0], unpack(moved[1]).float()).cpu()
            torch.testing.assert_close(got, F.linear(x, unpack(w).float()), rtol=1e-4, atol=1e-2)


def test_a_rounding_to_another_precision_is_kept():
    x, w = torch.eye(96), torch.randint(256, (70, 96), dtype=torch.uint8)
    got = F.linear(x.to("xla"), (w.to("xla") * 0.37).bfloat16().float())
    assert torch.equal(got.cpu(), (w * 0.37).bfloat16().float().T)


def test_gradients_pass_through_quantized_weights():
    x, scale = torch.randn(9, 96), torch.rand(70, 1)
    w = torch.randint(-8, 8, (70, 96), dtype=torch.int8)

    def gradients(x, scale, w):
        inputs = x.requires_grad_(), scale.requires_grad_()
        return [g.cpu() for g in torch.autograd.grad(F.linear(x, w * scale).sin().sum(), inputs)]

    got = gradients(*(each.to("xla") for each in (x, scale, w)))
    torch.testing.assert_close(got, gradients(x, scale, w), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("rows,depth,group", [(1, 4096, 32), (7, 2400, 20), (70, 8192, 1024)])
@pytest.mark.parametrize("low,high", [(0, 128), (-8, 8), (3, 16)])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_grouped_products_of_small_activations_keep_their_digits(
    rows, depth, group, low, high, has_zeros
):
    """The offsets of the integers are a hundred times the activations, and must cancel exactly."""
    row_zeros = torch.randint(-100, 100, (rows, 1), dtype=torch.int8)
    a = row_zeros + torch.randint(-1, 2, (rows, depth), dtype=torch.int8)
    b = torch.randint(low, high, (50, depth // group, group), dtype=torch.int8)
    zeros, scales = torch.randint_like(b[..., :1], -3, 3), torch.rand(50, depth // group, 1)

    def product(a, row_zeros, b, zeros, scales):
        weights = (b.int() - zeros.int() if has_zeros else b) * scales
        return ((a.int() - row_zeros.int()).to(scales.dtype) * 0.5) @ weights.flatten(1).T

    want = product(a, row_zeros, b, zeros, scales.double())
    moved = [each.to("xla") for each in (a, row_zeros, b, zeros, scales)]
    for _ in range(3):
        assert (product(*moved).cpu() - want).norm() < 2e-6 * want.norm()
    assert_integer_kernels(lambda: product(*moved).cpu(), 1)
