"""Races the training of BERT and Llama in bfloat16, beside eager CUDA and Inductor.

    gpu_race.py [--rehearse] [--models ...] [--contenders ...]

Each contender has a process of its own, and the card to itself: XLA and Inductor choose their
kernels by timing them. Eager and Inductor have the fused AdamW, and Inductor has CUDA graphs. The
models are written out here, so that only PyTorch is needed. With --rehearse they are tiny, and the
peers run on the CPU.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CONTENDERS = ("eager", "inductor", "lazy", "captured")
WARM_UP, ROUNDS, TIMED = 5, 3, 20
MOST_SECONDS = 150
# Contenders round their bfloat16 in different places.
LOSS_TOLERANCE = 0.02


class Size(NamedTuple):
    words: int
    width: int
    layers: int
    heads: int
    batch: int
    length: int


SIZES = {"bert": Size(30528, 768, 12, 12, 32, 128), "llama": Size(32000, 1024, 8, 16, 8, 512)}
TINY = Size(128, 64, 2, 4, 2, 16)


def by_head(x: Tensor, size: Size) -> Tensor:
    return x.unflatten(-1, (-1, size.width // size.heads)).transpose(1, 2)


class BertLayer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size, width = size, size.width
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (by_head(each(x), self.size) for each in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.first(x + self.out(mixed))
        return self.second(x + self.down(F.gelu(self.up(x))))


class LlamaLayer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size, width, inner = size, size.width, size.width * 11 // 4
        self.q, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, width // 4, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)
        self.first, self.second = nn.RMSNorm(width), nn.RMSNorm(width)
        rates = 10000 ** -torch.linspace(0, 1, width // size.heads // 2)
        self.angles = nn.Buffer(torch.arange(size.length)[:, None] * rates)

    def rotated(self, x: Tensor) -> Tensor:
        (a, b), cos, sin = x.chunk(2, -1), self.angles.cos(), self.angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.first(x)
        q, k, v = (by_head(each(normed), self.size) for each in (self.q, self.k, self.v))
        q, k = self.rotated(q), self.rotated(k)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.second(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Model(nn.Module):
    def __init__(self, name: str, size: Size) -> None:
        super().__init__()
        is_bert = name == "bert"
        self.words = nn.Embedding(size.words, size.width)
        self.positions = nn.Parameter(torch.zeros(size.length, size.width)) if is_bert else 0.0
        layer, norm = (BertLayer, nn.LayerNorm) if is_bert else (LlamaLayer, nn.RMSNorm)
        self.layers = nn.Sequential(*(layer(size) for _ in range(size.layers)), norm(size.width))
        self.head = nn.Linear(size.width, size.words, bias=is_bert)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            logits = self.head(self.layers(self.words(tokens) + self.positions))
        return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def step_of(name: str, contender: str, rehearse: bool) -> Callable[[int], Tensor]:
    is_ours = contender in ("lazy", "captured")
    if is_ours:
        import tarry
    device = "xla" if is_ours else "cpu" if rehearse else "cuda"
    size = TINY if rehearse else SIZES[name]
    torch.manual_seed(0)
    model = Model(name, size).to(device)
    batches = [
        [each.to(device) for each in pair]
        for pair in torch.randint(size.words, (4, 2, size.batch, size.length))
    ]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=None if is_ours else True)
    forward: Any = (
        torch.compile(model, mode="reduce-overhead") if contender == "inductor" else model
    )

    def update(tokens: Tensor, labels: Tensor) -> Tensor:
        loss = forward(tokens, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # CUDA graphs reuse the memory of their results.
        return loss.detach().clone() if contender == "inductor" else loss.detach()

    run = tarry.capture(update) if contender == "captured" else update
    return lambda i: run(*batches[i % len(batches)])


def contend(name: str, contender: str, rehearse: bool) -> None:
    step, start = step_of(name, contender, rehearse), time.perf_counter()
    for i in range(WARM_UP):
        step(i).item()
    warm_up, rounds = time.perf_counter() - start, []
    for first in range(WARM_UP, WARM_UP + ROUNDS * TIMED, TIMED):
        start = time.perf_counter()
        loss = [step(first + i) for i in range(TIMED)][-1].item()
        rounds.append((time.perf_counter() - start) / TIMED)
    print(json.dumps([warm_up, statistics.median(rounds), loss]))


def race(name: str, contenders: list[str], rehearse: bool) -> bool:
    """Whether all of them finish, with the first one's loss."""
    reference, is_sound = None, True
    for contender in contenders:
        command = [sys.executable, __file__, "--as", name, contender, *["--rehearse"] * rehearse]
        try:
            printed = subprocess.check_output(command, text=True, timeout=MOST_SECONDS)
        except subprocess.SubprocessError as error:
            late = isinstance(error, subprocess.TimeoutExpired)
            print(f"{name:<7}{contender:<10} {'TIMED OUT' if late else 'FAILED'}", flush=True)
            is_sound = False
            continue
        warm_up, seconds, loss = json.loads(printed.splitlines()[-1])
        reference = reference or (seconds, loss)
        agrees = abs(loss - reference[1]) <= LOSS_TOLERANCE * reference[1]
        is_sound &= agrees
        print(
            f"{name:<7}{contender:<10}{seconds * 1e3:>9.2f}{reference[0] / seconds:>10.2f}"
            f"{warm_up:>11.1f}{loss:>9.4f}{'' if agrees else '  DIFFERS'}",
            flush=True,
        )
    return is_sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--models", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--as", dest="role", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        return contend(*options.role, options.rehearse)
    print("model  contender   step ms  speed-up  warm-up s     loss", flush=True)
    outcomes = [race(name, options.contenders, options.rehearse) for name in options.models]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
