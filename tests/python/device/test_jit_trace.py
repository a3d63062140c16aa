"""torch.jit.trace sees every op of the device's, and takes no result for a constant."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, unlowered
from torch import nn
from torch.nn.utils import rnn

import tarry

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")


class Apply(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(self.layer, x) + x.sum()


def call(layer, x):
    return layer(x)


def first(layer, x):
    return layer(x)[0]


def packed(layer, x):
    return rnn.pad_packed_sequence(layer(rnn.pack_padded_sequence(x, [3, 2]))[0])[0]


MODELS = {
    "conv1d": (Apply(call, nn.Conv1d(2, 2, 3)), (1, 2, 6)),
    "conv2d, padded the same": (Apply(call, nn.Conv2d(2, 2, 3, padding="same")), (2, 5, 5)),
    "transposed conv3d": (Apply(call, nn.ConvTranspose3d(2, 2, 2)), (1, 2, 2, 2, 2)),
    "lstm": (Apply(first, nn.LSTM(4, 4)), (3, 2, 4)),
    "packed gru": (Apply(packed, nn.GRU(4, 4)), (3, 2, 4)),
    "lstm cell": (Apply(lambda cell, x: cell(x, (x, -x))[0], nn.LSTMCell(4, 4)), (2, 4)),
    "gru cell": (Apply(lambda cell, x: cell(x, -x), nn.GRUCell(4, 4)), (2, 4)),
    "attention": (Apply(lambda _, x: F.scaled_dot_product_attention(x, x, x)), (1, 2, 3, 4)),
    "encoder": (Apply(call, nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)), (2, 3, 4)),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_trace_follows_its_input_and_runs_on_the_cpu(name, grad):
    model, shape = MODELS[name]
    example, x = torch.randn(2, *shape)
    with torch.set_grad_enabled(grad):
        moved = copy.deepcopy(model.eval()).to("xla")
        traced = torch.jit.trace(moved, example.to("xla"), check_trace=False)
        assert_same(traced(x.to("xla")), model(x), rtol=1e-4, atol=1e-4)
        assert "aten::_convolution" not in unlowered()
        if name not in ("lstm", "packed gru"):  # whose traces name their first state's device
            assert_same(traced.cpu()(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_a_trace_of_an_export_follows_its_input(device):
    model, (example, x) = nn.Linear(4, 4), torch.randn(2, 3, 4)
    module = tarry.export(torch.export.export(model, (example,))).module().to(device)
    traced = torch.jit.trace(lambda x: module.requires_grad_(False)(x) + x, example.to(device))
    assert_same(traced(x.to(device)), model(x) + x)
