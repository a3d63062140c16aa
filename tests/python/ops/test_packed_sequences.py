"""Packed sequences, whose lengths are data to the device."""

import copy
import functools
import random

import pytest
import torch
from support import ON_XLA, assert_same, check, count
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import tarry

pytestmark = pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")

KINDS = [nn.LSTM, nn.GRU, nn.RNN, functools.partial(nn.RNN, nonlinearity="relu")]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("features", [(), (3,), (2, 3)])
def test_packing_and_padding(batch_first, features):
    def run(x):
        packed = pack_padded_sequence(x, [4, 2, 2, 1, 1], batch_first)
        padded, lengths = pad_packed_sequence(packed, batch_first, -1.5, 6)
        return packed.data, packed.batch_sizes, padded, lengths, pad_packed_sequence(packed)[0]

    check(run, torch.randn(5, 5, *features))
    check(run, torch.randint(9, (5, 5, *features)))


@pytest.mark.parametrize("seed", range(16))
def test_random_layers(seed, jit):
    r = random.Random(seed)
    settings = {"bidirectional": r.random() < 0.6, "bias": r.random() < 0.7}
    net = KINDS[seed % 4](3, r.choice([1, 5]), r.randint(1, 2), **settings)
    lengths = [r.randint(1, r.choice([3, 18])) for _ in range(r.randint(1, 5))]
    states = torch.randn(2, net.num_layers * (1 + net.bidirectional), len(lengths), net.hidden_size)
    x = torch.randn(max(lengths), len(lengths), 3)
    x[torch.arange(len(x))[:, None] >= torch.tensor(lengths)] = torch.nan

    def run(x, states, weights):
        first = tuple(states) if isinstance(net, nn.LSTM) else states[0]
        packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
        outputs, last = torch.func.functional_call(net, weights, (packed, first))
        return pad_packed_sequence(outputs)[0], last

    check(run, x, states, dict(net.named_parameters()), rtol=1e-4, atol=1e-4)
    assert ON_XLA or count("xla::recur") > 0


@pytest.mark.parametrize("lengths", [[3, 2, 1], [20] + [1] * 9])
def test_second_derivatives(lengths):
    def program(net, x):
        x = x.clone().requires_grad_()
        out, (hidden, memory) = net(pack_padded_sequence(x, lengths))
        loss = out.data.square().sum() + (hidden * memory).sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *net.parameters()])

    net, x = nn.LSTM(2, 2).double(), torch.randn(lengths[0], len(lengths), 2).double()
    assert_same(program(copy.deepcopy(net).to("xla"), x.to("xla")), program(net, x))


@pytest.mark.skipif(ON_XLA, reason="its layers are PyTorch's composites")
def test_other_lengths_of_the_same_total_are_the_same_graph():
    net, x = nn.GRU(3, 4, bidirectional=True).to("xla"), torch.randn(6, 3, 3).to("xla")
    for lengths in [6, 5, 1], [6, 3, 3]:
        tarry.sync()
        tarry.metrics.clear()
        with torch.no_grad():
            pad_packed_sequence(net(pack_padded_sequence(x, lengths))[0])[0].cpu()
    assert count("UncachedCompile") == 0 and count("CachedCompile") == 1


@pytest.mark.parametrize(
    "call,message",
    [
        (lambda x: pack_padded_sequence(x, [1, 2]), "decreasing order"),
        (lambda x: pack_padded_sequence(x, [2, 0]), "greater than 0"),
        (lambda x: pack_padded_sequence(x, [2]), "equal to batch_size"),
        (lambda x: pack_padded_sequence(x[:0], [1, 1]), "empty"),
        (lambda x: pad_packed_sequence(PackedSequence(x, torch.tensor([2, 2]))), "invalid|shape"),
    ],
)
def test_wrong_lengths_get_eagers_errors(call, message):
    for device in ("cpu", "xla"):
        with pytest.raises(RuntimeError, match=message):
            call(torch.zeros(3, 2, 4, device=device))
