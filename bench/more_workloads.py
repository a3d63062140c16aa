"""Programs of other kinds than `workloads`, to show that no tuning is particular to those.

Run them with `race.py --module more_workloads`.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from workloads import Step, Training, Wrap

WORKLOADS: dict[str, Callable[[str, Wrap], Step]] = {}


def workload(build: Callable[[str, Wrap], Step]) -> Callable[[str, Wrap], Step]:
    WORKLOADS[build.__name__] = build
    return build


def training(
    model: nn.Module,
    loss_of: Callable[..., torch.Tensor],
    batches: list[torch.Tensor],
    optimizer: torch.optim.Optimizer,
) -> Step:
    step = Training(model, loss_of, lambda i: [each[i % 4] for each in batches])
    step.optimizer = optimizer
    return step


def classifying(model: nn.Module, shape: tuple[int, ...], device: str, wrap: Wrap) -> Step:
    model.to(device).eval()
    images = torch.randn(4, *shape)
    forward = wrap(lambda x: model(x).logits)
    return torch.no_grad()(lambda i: forward(images[i % 4].to(device)))


def mobilenet() -> nn.Module:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    config = MobileNetV2Config(num_labels=37, classifier_dropout_prob=0.0, initializer_range=0.2)
    return MobileNetV2ForImageClassification(config)


@workload
def mobile_infer(device: str, wrap: Wrap) -> Step:
    """MobileNetV2, with its depthwise convolutions, on one 224 x 224 image."""
    return classifying(mobilenet(), (1, 3, 224, 224), device, wrap)


@workload
def convnext_train(device: str, wrap: Wrap) -> Step:
    """A small ConvNeXt (7 x 7 depthwise), batch 6 x 3 x 100 x 100, SGD with momentum."""
    from transformers import ConvNextConfig, ConvNextForImageClassification

    config = ConvNextConfig(
        hidden_sizes=[40, 80, 160, 320], depths=[2] * 4, num_labels=37, layer_scale_init_value=0.5
    )
    model = ConvNextForImageClassification(config).to(device).train()
    images, labels = torch.randn(4, 6, 3, 100, 100), torch.randint(0, 37, (4, 6))
    forward = wrap(lambda x, y: F.cross_entropy(model(x).logits, y))
    return training(
        model,
        forward,
        [images, labels],
        torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9),
    )


@workload
def vit_infer(device: str, wrap: Wrap) -> Step:
    """A six-layer vision transformer on three images of 197 patches."""
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=6, intermediate_size=1536
    )
    return classifying(ViTForImageClassification(config), (3, 3, 224, 224), device, wrap)


@workload
def t5_train(device: str, wrap: Wrap) -> Step:
    """A small T5 on padded batches of 5 x 83 and 5 x 29 tokens, RMSprop."""
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=5003, d_model=312, d_kv=52, d_ff=1000, num_layers=3, num_heads=6, dropout_rate=0
    )
    config.decoder_start_token_id = 0
    model = T5ForConditionalGeneration(config).to(device).train()
    ids, labels = torch.randint(1, 5003, (4, 5, 83)), torch.randint(1, 5003, (4, 5, 29))
    masks = (torch.arange(83) < torch.randint(30, 83, (4, 5, 1))).long()
    forward = wrap(lambda x, m, y: model(x, attention_mask=m, labels=y, use_cache=False).loss)
    return training(
        model,
        forward,
        [ids, masks, labels],
        torch.optim.RMSprop(model.parameters(), lr=1e-5),
    )


@workload
def masked_infer(device: str, wrap: Wrap) -> Step:
    """Four DistilBERT layers on a padded batch of 3 x 301 tokens."""
    from transformers import DistilBertConfig, DistilBertModel

    config = DistilBertConfig(dim=360, n_heads=9, hidden_dim=1100, n_layers=4)
    model = DistilBertModel(config).to(device).eval()
    ids = torch.randint(0, 30522, (4, 3, 301))
    masks = (torch.arange(301) < torch.randint(100, 301, (4, 3, 1))).long()
    forward = wrap(lambda x, m: model(x, attention_mask=m).last_hidden_state[:, 0])
    return torch.no_grad()(lambda i: forward(ids[i % 4].to(device), masks[i % 4].to(device)))


@workload
def lstm_train(device: str, wrap: Wrap) -> Step:
    """A two-layer LSTM language model, 35 steps of batch 20, with clipping and Adam."""
    parts = [nn.Embedding(3001, 300), nn.LSTM(300, 300, 2), nn.Linear(300, 3001)]
    model = nn.ModuleList(parts).to(device)
    tokens = torch.randint(0, 3001, (4, 36, 20))

    @wrap
    def forward(ids: torch.Tensor) -> torch.Tensor:
        logits = model[2](model[1](model[0](ids[:-1]))[0])
        return F.cross_entropy(logits.flatten(0, 1), ids[1:].flatten())

    def clip(*_: object) -> None:
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    optimizer.register_step_pre_hook(clip)
    return training(model, forward, [tokens], optimizer)


@workload
def gru_infer(device: str, wrap: Wrap) -> Step:
    """A bidirectional GRU over 60 steps of batch 7."""
    model = nn.GRU(90, 250, bidirectional=True, batch_first=True).to(device).eval()
    signals = torch.randn(4, 7, 60, 90)
    forward = wrap(lambda x: model(x)[0])
    return torch.no_grad()(lambda i: forward(signals[i % 4].to(device)))


@workload
def unet_train(device: str, wrap: Wrap) -> Step:
    """A two-level U-Net with group norms, batch 2 x 3 x 92 x 76, Adagrad."""

    def block(inputs: int, outputs: int) -> nn.Module:
        sizes = [(inputs, outputs), (outputs, outputs)]
        layers = [(nn.Conv2d(*s, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU()) for s in sizes]
        return nn.Sequential(*(layer for three in layers for layer in three))

    up = nn.ConvTranspose2d(72, 36, 2, stride=2)
    parts = [block(3, 36), block(36, 72), up, block(72, 36), nn.Conv2d(36, 3, 1)]
    model = nn.ModuleList(parts).to(device)
    images = torch.randn(4, 2, 3, 92, 76)

    @wrap
    def forward(x: torch.Tensor) -> torch.Tensor:
        fine = model[0](x)
        coarse = model[2](model[1](F.max_pool2d(fine, 2)))
        return F.mse_loss(model[4](model[3](torch.cat([fine, coarse], 1))), x)

    optimizer = torch.optim.Adagrad(model.parameters(), lr=1e-4)
    return training(model, forward, [images], optimizer)
