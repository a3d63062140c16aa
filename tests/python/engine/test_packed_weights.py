"""Weights that stay packed between runs change no bit of a result, and never go stale."""

import functools
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
    "m,k,n", [(13, 130, 131), (35, 1100, 200), (65, 2100, 70), (200, 100, 333), (383, 1300, 90)]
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_that_is_read_both_ways_is_seldom_unpacked(dtype):
    x, weight = torch.randn(30, 130).to(dtype), torch.randn(140, 130).to(dtype)
    moved = x.to("xla"), weight.to("xla")
    first = settled(F.linear, *moved)
    for _ in range(40):
        assert torch.equal((-moved[1]).cpu(), -weight)
        assert torch.equal(F.linear(*moved).cpu(), first)
    assert 1 <= count("UnpackedWeights") <= 2


def test_autocast_rounds_a_weight_once():
    layer, x = torch.nn.Linear(130, 140).to("xla"), torch.randn(30, 130).to("xla")

    def forward():
        with torch.no_grad(), torch.autocast("xla"):
            y = layer(x)
        return y

    for copies in (1, 2):
        want = F.linear(*(t.detach().cpu().bfloat16() for t in (x, layer.weight, layer.bias)))
        torch.testing.assert_close(settled(forward), want)
        assert copies_made() == copies
        layer.weight.data.mul_(2)


@torch.no_grad()
def test_frozen_weights_stay_packed():
    def forward(layer, x):
        return layer(x)

    compiled = torch.compile(forward, backend="tarry", options={"freeze": True})
    layers, x = [torch.nn.Linear(130, 140) for _ in range(2)], torch.randn(30, 130)
    for step in range(8):
        if step == 5:
            layers[0].weight.mul_(2)
        x.numpy()[:] += 1
        torch.testing.assert_close(
            compiled(layers[step % 2], x), layers[step % 2](x), rtol=0, atol=1e-4
        )
    assert copies_made() == 3


@pytest.mark.parametrize(
    "options,cause", [({"frozen": True}, "frozen"), ({"freeze": "no"}, "'no'")]
)
def test_other_options_are_refused(options, cause):
    with pytest.raises(Exception, match=f"'freeze'.*{cause}"):
        torch.compile(lambda x: x + 1, backend="tarry", options=options)(torch.ones(2))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_packed_nibbles_take_the_place_of_their_bytes():
    layers, n, x = 40, 2048, torch.randn(1, 2048).to("xla")
    integers = torch.randint(-8, 8, (n, n // 32, 32), dtype=torch.int8)
    scales = torch.rand(n, n // 32, 1)

    def forward(weights):
        return sum(F.linear(x, (q * scale).flatten(1)) for q, scale in weights).cpu()

    forward([(integers.to("xla"), scales.to("xla")) for _ in range(layers)])
    torch.accelerator.empty_cache()
    before = resident_bytes()
    weights = [(integers.to("xla"), scales.to("xla")) for _ in range(layers)]
    forward(weights)
    assert resident_bytes() - before < 1.3 * layers * (integers.nbytes // 2 + scales.nbytes)
    assert torch.equal(weights[-1][0].cpu(), integers)
