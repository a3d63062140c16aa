"""Programs as users of other libraries write them, for `race.py --module user_workloads`."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from workloads import Step, Training, Wrap

WORKLOADS: dict[str, Callable[[str, Wrap], Step]] = {}
# Multiplies each workload's graph, batch or table, to show how time and memory grow.
SCALE = int(os.environ.get("WORKLOAD_SCALE", "1"))


def workload(build: Callable[[str, Wrap], Step]) -> Callable[[str, Wrap], Step]:
    WORKLOADS[build.__name__] = build
    return build


def node_classification(model: nn.Module, device: str, wrap: Wrap) -> Step:
    nodes = 10_000 * SCALE
    features, labels = torch.randn(nodes, 128).to(device), torch.randint(16, (nodes,)).to(device)
    edges, is_known = (
        torch.randint(nodes, (2, 10 * nodes)).to(device),
        (torch.rand(nodes) < 0.3).to(device),
    )
    model.to(device)
    forward = wrap(lambda: F.cross_entropy(model(features, edges)[is_known], labels[is_known]))
    return Training(model, forward, lambda _: [])


@workload
def gcn_train(device: str, wrap: Wrap) -> Step:
    from torch_geometric.nn import GCN

    return node_classification(GCN(128, 64, 2, 16), device, wrap)


@workload
def gat_train(device: str, wrap: Wrap) -> Step:
    from torch_geometric.nn import GAT

    return node_classification(GAT(128, 64, 2, 16, heads=4), device, wrap)


@workload
def gin_train(device: str, wrap: Wrap) -> Step:
    """Batches of small graphs, each batch with sizes of its own."""
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GIN, global_add_pool

    def graph(nodes: int) -> Data:
        return Data(
            torch.randn(nodes, 32), torch.randint(nodes, (2, 4 * nodes)), y=torch.randint(4, (1,))
        )

    sizes = torch.randint(10, 60, (24, 128 * SCALE)).tolist()
    batches = [Batch.from_data_list([*map(graph, each)]) for each in sizes]
    model = nn.ModuleList([GIN(32, 64, 3), nn.Linear(64, 4)]).to(device)

    @wrap
    def forward(x: torch.Tensor, edges: torch.Tensor, graphs: torch.Tensor, y: torch.Tensor) -> Any:
        return F.cross_entropy(model[1](global_add_pool(model[0](x, edges), graphs, len(y))), y)

    names = "x", "edge_index", "batch", "y"
    return Training(model, forward, lambda i: [batches[i % 24][name] for name in names])


@workload
def recommender_train(device: str, wrap: Wrap) -> Step:
    """Bags of changing sizes from large tables, whose gradients are sparse."""
    rows, batch = 500_000, 512 * SCALE
    tables = nn.ModuleList(nn.EmbeddingBag(rows, 64, mode="sum", sparse=True) for _ in range(4))
    bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, 64))
    top = nn.Sequential(
        nn.Linear(320, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 1)
    )
    model = nn.ModuleList([bottom, top, tables]).to(device)

    def make_batch() -> list[torch.Tensor]:
        bags = []
        for lengths in torch.randint(1, 40, (len(tables), batch)):
            bags += torch.randint(rows, (int(lengths.sum()),)), lengths.cumsum(0) - lengths
        return [torch.randn(batch, 13), torch.rand(batch, 1).round(), *bags]

    @wrap
    def forward(dense: torch.Tensor, clicks: torch.Tensor, *bags: torch.Tensor) -> torch.Tensor:
        features = [table(*bags[2 * i : 2 * i + 2]) for i, table in enumerate(tables)]
        return F.binary_cross_entropy_with_logits(
            top(torch.cat([bottom(dense), *features], 1)), clicks
        )

    batches = [make_batch() for _ in range(24)]
    step = Training(nn.ModuleList([bottom, top]), forward, lambda i: batches[i % 24])
    step.optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    return step


@workload
def ppo_train(device: str, wrap: Wrap) -> Step:
    """A rollout and ten epochs. The actions are random, so only the count of steps is compared."""
    from stable_baselines3 import PPO

    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=256 * SCALE, device=device, seed=0)

    def step(_: int) -> torch.Tensor:
        return torch.tensor(
            float(agent.learn(agent.n_steps, reset_num_timesteps=False).num_timesteps)
        )

    return step


@workload
def metrics_infer(device: str, wrap: Wrap) -> Step:
    from torchmetrics import MetricCollection, classification

    kinds = (
        classification.MulticlassAccuracy,
        classification.MulticlassF1Score,
        classification.MulticlassConfusionMatrix,
    )
    scores = MetricCollection([kind(100) for kind in kinds]).to(device)
    layers = nn.Linear(256, 512), nn.GELU(), nn.LayerNorm(512), nn.Linear(512, 100)
    model = wrap(nn.Sequential(*layers).to(device).eval())
    rows, labels = torch.randn(8, 256 * SCALE, 256), torch.randint(100, (8, 256 * SCALE))

    @torch.no_grad()
    def step(_: int) -> torch.Tensor:
        scores.reset()
        for x, y in zip(rows, labels, strict=True):
            scores.update(model(x.to(device)).softmax(1), y.to(device))
        return torch.stack([each.float().mean() for each in scores.compute().values()])

    return step


@workload
def small_lstm_train(device: str, wrap: Wrap) -> Step:
    model = nn.ModuleList([nn.LSTM(16, 64, 2, batch_first=True), nn.Linear(64, 1)]).to(device)
    series, targets = torch.randn(4, 32 * SCALE, 50, 16), torch.randn(4, 32 * SCALE, 1)
    forward = wrap(lambda x, y: F.mse_loss(model[1](model[0](x)[0][:, -1]), y))
    step = Training(model, forward, lambda i: [series[i % 4], targets[i % 4]])
    step.optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-4)
    return step


@workload
def diffusion_infer(device: str, wrap: Wrap) -> Step:
    from diffusers import DDIMScheduler, UNet2DModel

    blocks = {
        "block_out_channels": (32, 64, 128),
        "down_block_types": ("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
    }
    model = wrap(UNet2DModel(32, layers_per_block=1, **blocks).to(device).eval())
    scheduler, noise = DDIMScheduler(), torch.randn(2 * SCALE, 3, 32, 32)
    scheduler.set_timesteps(5)

    @torch.no_grad()
    def step(_: int) -> torch.Tensor:
        image = noise.to(device)
        for t in scheduler.timesteps:
            image = scheduler.step(model(image, t).sample, t, image).prev_sample
        return image

    return step
