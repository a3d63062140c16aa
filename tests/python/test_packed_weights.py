"""Weights that stay packed between runs change no bit of a result, and never go stale."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import ON_XLA, count

import tarry
from _tarry.native import C

pytestmark = [
    pytest.mark.filterwarnings("ignore:Tarry keeps recompiling"),
    pytest.mark.skipif(ON_XLA, reason="only the CPU engine packs weights"),
]


def copies_made():
    return count("KeptWeights")


def settled(function, *arguments):
    """Give the result of the sixth call, having seen that it is the second's."""
    results = [function(*arguments).cpu() for _ in range(6)]
    for later in results[2:]:
        assert torch.equal(later, results[1])
    return results[-1]


def check_packed(function, *arguments):
    before = copies_made()
    got = settled(function, *(x.to("xla") for x in arguments))
    want = function(*arguments)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5 * want.abs().max().item())
    return copies_made() - before


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "m,k,n", [(13, 130, 131), (35, 1100, 200), (64, 2100, 70), (200, 100, 333), (383, 1300, 90)]
)
def test_linear_layers(m, k, n, dtype):
    x, weight, bias = (torch.randn(shape, dtype=dtype) for shape in [(m, k), (n, k), (n,)])
    assert check_packed(F.linear, x, weight, bias) == 1


def test_parts_of_one_tensor_are_packed_apart():
    def products(x, both):
        return x @ both[0] + x @ both[1] + x @ both[1].t()

    assert check_packed(products, torch.randn(70, 150), torch.randn(2, 150, 150)) == 3


def test_one_copy_serves_every_length():
    weight = torch.randn(300, 200)
    on_device, before = weight.to("xla"), copies_made()
    for length in (20, 77, 130, 41):
        x = torch.randn(length, 200)
        got = settled(F.linear, x.to("xla"), on_device)
        torch.testing.assert_close(got, F.linear(x, weight), rtol=1e-4, atol=1e-3)
    assert copies_made() == before + 1


def test_random_convolutions():
    made = 0
    for seed in range(24):
        r = random.Random(seed)
        inputs, outputs = r.choice([5, 21, 70, 150]), r.choice([21, 70, 150])
        groups, size, stride = r.choice([(1, 3, 1), (1, 3, 1), (1, 3, 2), (2, 4, 1), (1, 1, 2)])
        transposed = r.random() < 0.3
        sides = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
        convolve = functools.partial(
            F.conv_transpose2d if transposed else F.conv2d, stride=stride, groups=groups
        )
        x = torch.randn(r.randint(1, 2), inputs * groups, r.choice([7, 30]), r.choice([9, 31]))
        weight, bias = torch.randn(*sides, size, size), torch.randn(outputs * groups)
        made += check_packed(convolve, x, weight, bias) > 0
    assert made >= 12


CHANGES = {
    "in place": lambda w: w.mul_(2),
    "through a view": lambda w: w[3].zero_(),
    "through data": lambda w: w.data.add_(1),
    "from the host": lambda w: w.copy_(torch.ones(w.shape)),
    "part from the host": lambda w: w[:2].copy_(torch.ones(w.shape[1:])),
    "by a host call": lambda w: w.renorm_(2, 0, 0.5),
    "at once": lambda w: w.masked_scatter_(w > 0, w[w > 0] * 3),
}


@pytest.mark.parametrize("mode", ["always", "never"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("function,space", [(F.linear, ()), (F.conv2d, (3, 3))])
def test_a_change_is_seen(function, space, change, mode):
    x, weight = torch.randn(30, 130, *(2 * n for n in space)), torch.randn(140, 130, *space)
    arguments, before = (x.to("xla"), weight.to("xla")), copies_made()
    settled(function, *arguments)
    assert copies_made() == before + 1
    C.set_jit_mode(C.JitMode.__members__[mode])
    change(arguments[1])
    tarry.sync()
    C.set_jit_mode(C.JitMode.always)
    change(weight)
    got = settled(function, *arguments)
    torch.testing.assert_close(got, function(x, weight), rtol=1e-4, atol=2e-3)


def test_a_compiled_call_sees_what_numpy_wrote():
    x, weight = torch.randn(30, 130), torch.randn(140, 130)
    linear = torch.compile(F.linear, backend="tarry")
    settled(linear, x, weight)
    weight.numpy()[:] = 1
    torch.testing.assert_close(linear(x, weight), F.linear(x, weight), rtol=1e-4, atol=1e-3)


def test_threads_share_a_program_and_its_weights():
    """Neither losing the packed copies in mid-run nor running without a team changes a bit."""
    kernel, matrix = torch.randn(32, 32, 3, 3).to("xla"), torch.randn(200, 144).to("xla")
    images = torch.randn(4, 2, 32, 12, 12)

    def serve(request):
        if request % 16 == 15:
            torch.accelerator.empty_cache()
        features = F.conv2d(images[request % 4].to("xla"), kernel, padding=1)
        return F.linear(features.flatten(2).tanh(), matrix).softmax(-1).cpu()

    alone, before = [serve(request) for request in range(4)], copies_made()
    with ThreadPoolExecutor(4) as pool:
        for request, result in enumerate(pool.map(serve, range(200))):
            assert torch.equal(result, alone[request % 4])
    assert copies_made() > before


def test_training_packs_nothing():
    model = torch.nn.Linear(200, 200).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x, before = torch.randn(30, 200).to("xla"), copies_made()
    for _ in range(6):
        loss = model(x).square().mean()
        loss.item()
        loss.backward()
        optimizer.step()
        tarry.sync()
    assert copies_made() == before
