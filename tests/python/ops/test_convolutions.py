"""Convolutions keep eager's exact zeros, and ignore the strides of extents of 1."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")

# (inputs, outputs, side). Winograd's method shares the weights in one, and the input in the other.
SIZES = [(32, 32, 16), (130, 100, 8)]
same_size = functools.partial(F.conv2d, padding=1)


def on_device(*tensors):
    return [tensor.to("xla") for tensor in tensors]


def hiding_the_row_below(inputs, outputs, channels):
    """A mask that hides the bottom taps of some input channels."""
    mask = torch.ones(outputs, inputs, 3, 3)
    mask[:, channels, 2] = 0
    return mask


@pytest.mark.parametrize("inputs,outputs,side", SIZES)
@pytest.mark.parametrize("channels", [slice(None), slice(-1, None)], ids=["all", "last"])
@pytest.mark.parametrize("masked_in_graph", [False, True])
def test_hidden_pixels_change_no_bit(inputs, outputs, side, channels, masked_in_graph):
    mask = hiding_the_row_below(inputs, outputs, channels)
    weight = torch.randn(mask.shape)
    x = torch.randn(1, inputs, side, side)
    changed = x.clone()
    changed[:, channels, 5:] *= 1000
    want = same_size(x, weight * mask)[:, :, :5]
    x, changed, weight, mask, masked = on_device(x, changed, weight, mask, weight * mask)
    for _ in range(3):  # until the weights stay packed
        first, second = (
            same_size(image, weight * mask if masked_in_graph else masked).cpu()[:, :, :5]
            for image in (x, changed)
        )
        assert torch.equal(first, second)
        torch.testing.assert_close(first, want, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("inputs,outputs,side", SIZES)
@pytest.mark.parametrize("channels", [slice(None), slice(-1, None)], ids=["all", "last"])
def test_no_gradient_reaches_hidden_pixels(inputs, outputs, side, channels):
    mask = hiding_the_row_below(inputs, outputs, channels)
    x, weight, seed = on_device(
        torch.randn(1, inputs, side, side), torch.randn(mask.shape) * mask, torch.randn(side)
    )
    (same_size(x.requires_grad_(), weight)[:, :, 3:5] * seed).sum().backward()
    gradient = x.grad.cpu()[:, channels]
    assert gradient[:, :, 2:5].all() and not gradient[:, :, 5:].any()


@pytest.mark.parametrize("inputs,outputs,side", SIZES)
@pytest.mark.parametrize("channels", [slice(None), slice(-1, None)], ids=["all", "last"])
@pytest.mark.parametrize("row", [3, 4])
def test_taps_that_meet_only_zeros_get_no_gradient(inputs, outputs, side, channels, row):
    x, seed = torch.randn(3, inputs, side, side), torch.randn(3, outputs, side, side)
    x[:, channels, : row + 1] = 0
    seed[:, :, row + 1 :] = 0

    def weight_gradient(x, seed):
        return torch.nn.grad.conv2d_weight(x, (outputs, inputs, 3, 3), seed, padding=1).cpu()

    got, want = weight_gradient(*on_device(x, seed)), weight_gradient(x, seed)
    assert not got[:, channels, :2].any()
    torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-4)


def with_gradients(convolve, x, weight):
    operands = [x.detach().requires_grad_(), weight.detach().requires_grad_()]
    y = convolve(*operands)
    seed = torch.linspace(1, 2, y.numel()).view(y.shape).to(y)
    return [each.detach().cpu() for each in (y, *torch.autograd.grad(y, operands, seed))]


@pytest.mark.parametrize("inputs,outputs,side", SIZES)
@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_a_value_that_is_not_finite_spreads_as_in_eager(inputs, outputs, side, value):
    x, weight = torch.randn(1, inputs, side, side), torch.randn(outputs, inputs, 3, 3)
    x[0, 1, 3, 4] = value
    got = with_gradients(same_size, *on_device(x, weight))
    want = with_gradients(same_size, x, weight)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3, equal_nan=True)


def with_odd_strides(x, r):
    """`x` on the device, in either memory format, with arbitrary strides at its extents of 1."""
    x = x.to("xla").clone(memory_format=r.choice([torch.contiguous_format, torch.channels_last]))
    pairs = zip(x.shape, x.stride(), strict=True)
    return x.as_strided(x.shape, [r.choice([s, 0, 1, 7]) if n == 1 else s for n, s in pairs])


@pytest.mark.parametrize(
    "dtype,tolerance", [(torch.float32, 1e-5), (torch.float64, 1e-12), (torch.bfloat16, 2e-2)]
)
def test_extents_of_one_may_have_any_stride(dtype, tolerance):
    """The reference is contiguous, since eager itself is wrong for some of these strides."""
    for seed in range(40):
        r = random.Random(seed)
        groups, transposed = r.choice([1, 5, 8]), r.random() < 0.5
        inputs, outputs = r.choice([1, 2, 8]), r.choice([1, 6, 8])
        taps = r.choice([(5, 1), (1, 3), (1, 1), (3, 2)])
        sides = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
        weight = torch.randn(*sides, *taps).to(dtype)
        space = [r.choice([size, 10]) for size in taps]
        x = torch.randn(r.choice([1, 4]), inputs * groups, *space).to(dtype)
        convolve = functools.partial(
            F.conv_transpose2d if transposed else F.conv2d, stride=r.choice([1, 2]), groups=groups
        )
        got = with_gradients(convolve, with_odd_strides(x, r), with_odd_strides(weight, r))
        for ours, exact in zip(
            got, with_gradients(convolve, x.double(), weight.double()), strict=True
        ):
            assert (ours - exact).abs().max() <= tolerance * exact.abs().max(), seed


def test_a_kernel_that_passes_for_either_memory_format(jit):
    x = torch.randint(-2, 3, (2, 42, 4, 6)).float().contiguous(memory_format=torch.channels_last)
    flat = torch.randint(-2, 3, (126,)).float()
    here, there = (each.as_strided((7, 6, 3, 1), (18, 1, 6, 1)) for each in (flat, flat.to("xla")))
    want = F.conv2d(x.contiguous(), here.contiguous(), groups=7)
    assert torch.equal(F.conv2d(x.to("xla"), there, groups=7).cpu(), want)
