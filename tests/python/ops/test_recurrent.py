"""nn.LSTM, nn.GRU and nn.RNN, which the device records many steps at a time."""

import copy
import functools

import pytest
import torch
from support import assert_same, check, count
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tarry

pytestmark = pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")

KINDS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": functools.partial(nn.RNN, nonlinearity="relu"),
}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


def on_both(program, net, x, **tolerances):
    got, want = (program(copy.deepcopy(net).to(d), x.to(d)) for d in ("xla", "cpu"))
    assert_same(got, want, **tolerances)


@pytest.mark.parametrize(
    "steps,batch,width,settings",
    [
        (1, 1, 1, {}),
        (19, 3, 7, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (16, 2, 5, {"bias": False, "dtype": torch.float64}),
        (9, 13, 150, {}),
    ],
)
def test_states_and_gradients(kind, steps, batch, width, settings):
    net = kind(6, width, **settings)
    dtype = settings.get("dtype")
    x = torch.randn(*((batch, steps) if net.batch_first else (steps, batch)), 6, dtype=dtype)
    states = torch.randn(2, net.num_layers * (1 + net.bidirectional), batch, width, dtype=dtype)

    def run(x, states, weights):
        first = tuple(states) if isinstance(net, nn.LSTM) else states[0]
        return torch.func.functional_call(net, weights, (x, first))

    check(run, x, states, dict(net.named_parameters()), rtol=1e-4, atol=1e-4)
    assert count("xla::recur") > 0 and count("xla::recur_backward") > 0


def test_steps_of_training_in_every_tier(jit, kind):
    def program(net, x):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            net(x)[0].square().mean().backward()
            optimizer.step()
        return list(net.parameters())

    on_both(program, kind(3, 140), torch.randn(8, 7, 3))


def test_few_ops_are_recorded(kind):
    net = kind(4, 5).to("xla")
    with torch.inference_mode():
        net(torch.randn(160, 2, 4).to("xla"))
    names = [name for name in tarry.metrics.counter_names() if name.startswith("xla::")]
    assert sum(map(count, names)) < 30


def test_second_derivatives(kind):
    def program(net, x):
        x = x.clone().requires_grad_()
        out = net(x, net(x)[1])[0]
        (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *net.parameters()])

    on_both(program, kind(3, 4, bidirectional=True).double(), torch.randn(4, 2, 3).double())


def test_transforms_see_plain_ops():
    def program(net, x):
        def last(x):
            return net(x)[0][-1]

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(last(forward_ad.make_dual(x, x + 1))).tangent
        batched = torch.autograd.functional.jacobian(last, x, vectorize=True)
        return tangent, batched, torch.func.grad(lambda x: last(x).sum())(x)

    on_both(program, nn.GRU(3, 2), torch.randn(3, 1, 3))


def test_checkpoints_frozen_weights_and_updates_in_place():
    def program(net, x):
        net.weight_hh_l0.requires_grad_(False)
        checkpoint(lambda x: net(x)[0].relu_(), x, use_reentrant=False).sum().backward()
        return [p.grad for p in net.parameters()]

    on_both(program, nn.GRU(3, 4, 2), torch.randn(5, 2, 3))


def test_dropout_is_between_layers_and_only_in_training(kind):
    def program(net, x):
        return net.train()(x), net.eval()(x)

    on_both(program, kind(3, 4, 2, dropout=1.0), torch.randn(5, 2, 3))


def test_projections():
    on_both(lambda net, x: net(x), nn.LSTM(3, 4, proj_size=2), torch.randn(5, 2, 3))


def test_wrong_weights_are_refused():
    net = nn.GRU(3, 4).to("xla")
    net.weight_hh_l0 = nn.Parameter(torch.zeros(12, 5, device="xla"))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        net(torch.zeros(2, 1, 3, device="xla"))
