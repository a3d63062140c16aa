"""Convolutional networks, within which the engine may keep the channels last."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import check_accuracy

pytestmark = pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")


def max_pool(x, *settings):
    return getattr(F, f"max_pool{x.dim() - 2}d")(x, *settings)


def update_a_slice(x):
    x = x.clone()
    x[:, 1::2, 1:] += x[:, :1, :-1].tanh()
    return x


def batch_norm(x):
    return F.batch_norm(x, None, None, training=True)


def layer_norm(x):
    return F.layer_norm(x.movedim(1, -1), x.shape[1:2]).movedim(-1, 1)


BETWEEN = [
    batch_norm,
    layer_norm,
    update_a_slice,
    F.silu,
    lambda x: F.group_norm(x, 2),
    lambda x: F.pad(x, (1, 2), value=0.5),
    lambda x: F.pad(x, (1, 1) * (x.dim() - 2), mode="replicate"),
    lambda x: F.interpolate(x[..., :5], scale_factor=2.0) if x.shape[2] < 12 else x,
    lambda x: max_pool(x, 3, 1, 1),
    lambda x: max_pool(x, 4, 1, 2),
    lambda x: x * x.mean(list(range(2, x.dim())), keepdim=True).sigmoid(),
    lambda x: x.softmax(1) + x.sum(-1, keepdim=True) / 9,
    lambda x: torch.cat([x.cos(), x[:, 2:18]], 1),
    lambda x: torch.cat([torch.ones_like(x[:, :, :1]), x], 2),
    lambda x: x.transpose(2, -1).flip(1),
    lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
    lambda x: x.flatten(1).roll(1, 1).view_as(x),
    lambda x: x.cumsum(2) / 9,
]


def network(seed):
    def run(x):
        r, noise = random.Random(seed), torch.Generator().manual_seed(seed)
        rank, seen = x.dim() - 2, []
        for _ in range(4):
            inputs, size = x.shape[1], r.choice([1, 3, 3])
            groups = r.choice([1, inputs])
            outputs = inputs if groups > 1 else r.choice([16, 32, 38])
            shape = outputs, inputs // groups, *[size] * rank
            weight = torch.randn(shape, generator=noise) / (shape[1] * size**rank) ** 0.5
            y = getattr(F, f"conv{rank}d")(x, weight.to(x), None, 1, size // 2, 1, groups)
            x = x + y if x.shape == y.shape and r.random() < 0.5 else y
            for step in r.sample(BETWEEN, r.randint(0, 2)):
                x = step(x)
            seen += [x] if r.random() < 0.1 else []
        return x.sum(1), seen

    return run


def check_network(seed):
    shape = [(2, 16, 9, 8), (1, 32, 10, 10), (3, 18, 21), (1, 16, 4, 5, 6)][seed % 4]
    x = torch.randn(shape)
    check_accuracy(network(seed), x, grad=seed % 3 == 0, lowered=False)


@pytest.mark.parametrize("seed", range(24))
def test_random_networks(seed):
    check_network(seed)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(24, 200))
def test_more_random_networks(seed):
    check_network(seed)


def test_training_with_images_whose_sums_are_shared():
    def run(x, first, second):
        y = batch_norm(F.conv2d(x, first, padding=1)).tanh()
        return batch_norm(F.conv2d(y, second, padding=1, groups=32)).square().sum(1)

    weights = torch.randn(32, 16, 3, 3) / 12, torch.randn(32, 1, 3, 3)
    check_accuracy(run, torch.randn(3, 16, 40, 38), *weights)
