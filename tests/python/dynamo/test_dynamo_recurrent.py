"""nn.LSTM, nn.GRU and nn.RNN under torch.compile, which PyTorch's own backends leave to eager."""

import copy

import pytest
import torch
from support import assert_same, count, significant_strides
from torch import nn
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def outcome(function, net, x):
    x = x.clone().requires_grad_(torch.is_grad_enabled())
    results = tree_leaves(function(net, x))
    if not any(result.requires_grad for result in results):
        return results, []
    loss = sum(result.float().sin().sum() for result in results)
    return results, torch.autograd.grad(loss, [x, *net.parameters()], materialize_grads=True)


def compare(function, net, *inputs, device="cpu", fullgraph=True, tolerances=CLOSE):
    compiled = torch.compile(function, backend="tarry", fullgraph=fullgraph)
    moved = net if device == "cpu" else copy.deepcopy(net).to(device)
    for x in inputs:
        got, want = outcome(compiled, moved, x.to(device)), outcome(function, net, x)
        assert_same(got, want, **tolerances)
        assert [*map(significant_strides, got[0])] == [*map(significant_strides, want[0])]


def call(net, x):
    return net(x)


@pytest.mark.parametrize(
    "net,device",
    [
        (nn.LSTM(3, 5, 2, bidirectional=True, batch_first=True), "cpu"),
        (nn.LSTM(3, 5, bias=False), "xla"),
        (nn.GRU(3, 5, bidirectional=True), "cpu"),
        (nn.RNN(3, 5, nonlinearity="relu"), "cpu"),
        (nn.RNN(3, 5, 2, dropout=1.0), "cpu"),
    ],
)
@pytest.mark.patches("admit_recurrent_modules", "trace_in_the_backends_context")
def test_layers_are_part_of_the_graph(net, device):
    compare(call, net, torch.randn(18, 4, 3), device=device)
    assert count("xla::recur") > 0 and count("xla::recur_backward") > 0


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_one_graph_serves_every_length_and_batch(mode):
    def function(net, x):
        net.flatten_parameters()
        return net(x.flip(0), net(x)[1])[0][-1]

    net = nn.GRU(3, 5)
    with torch._dynamo.config.patch(recompile_limit=2), mode():
        compare(function, net, *(torch.randn(n, b, 3) for n, b in [(4, 2), (7, 6), (19, 4)]))


def test_an_input_with_no_batch():
    compare(call, nn.LSTM(3, 4).double(), torch.randn(5, 3).double())


def test_a_module_on_its_own_follows_its_weights():
    net, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
    compiled = torch.compile(net, backend="tarry")
    for _ in range(2):
        assert_same(compiled(x), net(x))
        net.weight_hh_l0 = nn.Parameter(torch.randn(12, 4))
    assert count("xla::recur") > 0


def packed(net, x):
    sequences = rnn.pack_padded_sequence(x.sin(), [5, 3])
    states = net(sequences)[1]
    return rnn.pad_packed_sequence(net(sequences, states)[0])[0].cos()


def in_bfloat16(net, x):
    with torch.autocast("cpu"):
        return net(x)[0].float()


def transformed(net, x):
    return torch.func.grad(lambda x: net(x)[0].square().sum())(x.detach()).detach()


def checkpointed(net, x):
    return checkpoint(lambda x: net(x)[0].relu(), x, use_reentrant=False)


@pytest.mark.parametrize(
    "function,net",
    [
        (packed, nn.LSTM(3, 4)),
        (call, nn.LSTM(3, 4, proj_size=2)),
        (call, nn.utils.parametrizations.weight_norm(nn.GRU(3, 4), "weight_hh_l0")),
        (in_bfloat16, nn.GRU(3, 4)),
        (transformed, nn.GRU(3, 4)),
        (checkpointed, nn.GRU(3, 4)),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_unusual_calls(function, net):
    compare(function, net, torch.randn(5, 2, 3), fullgraph=False)


def test_a_wrong_input_gets_eagers_error():
    with pytest.raises(RuntimeError, match="Expected 3, got 7"):
        torch.compile(call, backend="tarry")(nn.GRU(3, 4), torch.randn(5, 2, 7))


def test_other_backends_and_export_are_as_they_were():
    net, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
    compare(call, net, x)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN, GRU, or LSTM"):
        torch.compile(lambda x: net(x), backend="eager", fullgraph=True)(x)
    assert "tarry" not in str(torch.export.export(net, (x,)).run_decompositions().graph)
