"""Requests a second from four threads that share one model, beside eager's four.

In the second race, one thread sends only bad indices. Every answer is compared with eager's.
"""

import argparse
import copy
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from transformers import BertConfig, BertModel

from tarry import metrics

THREADS = 4
VOCABULARY = 1000


def bert(width: int, layers: int) -> nn.Module:
    config = BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=width // 32,
        intermediate_size=4 * width,
    )
    return BertModel(config)


def pooled(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return model(ids).pooler_output


def scorer() -> nn.Module:
    blocks = [(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(4)]
    return nn.Sequential(nn.Embedding(VOCABULARY, 256), *sum(blocks, ()), nn.Linear(256, 10))


Forward = Callable[[nn.Module, torch.Tensor], torch.Tensor]
# A model, how to call it, and the shape of one request.
SERVICES: dict[str, tuple[Callable[[], nn.Module], Forward, tuple[int, int]]] = {
    "scorer": (scorer, lambda model, ids: model(ids).mean(1).softmax(-1), (4, 32)),
    "small_bert": (lambda: bert(128, 2), pooled, (1, 64)),
    "minilm": (lambda: bert(384, 6), pooled, (1, 64)),
}


class Service:
    def __init__(self, name: str) -> None:
        make, self.forward, shape = SERVICES[name]
        model = make().eval()
        self.models = {"cpu": model, "xla": copy.deepcopy(model).to("xla")}
        self.requests = torch.randint(VOCABULARY, (8, *shape))
        self.expected = [self.answer("cpu", ids) for ids in self.requests]
        # Two calls compile, and three more leave the weights packed.
        for ids in self.requests:
            self.answer("xla", ids)

    @torch.no_grad()
    def answer(self, device: str, ids: torch.Tensor) -> torch.Tensor:
        return self.forward(self.models[device], ids.to(device)).cpu()

    def client(self, device: str, is_bad: bool, until: float) -> list[torch.Tensor | None]:
        """Return each answer, or None where there was an error."""
        answers: list[torch.Tensor | None] = []
        while time.perf_counter() < until:
            ids = self.requests[len(answers) % len(self.requests)]
            try:
                answers.append(self.answer(device, ids + VOCABULARY if is_bad else ids))
            except (IndexError, RuntimeError):
                answers.append(None)
                time.sleep(0.002)
        return answers

    def rate(self, device: str, bad_threads: int, seconds: float, tally: Counter[str]) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(THREADS) as pool:
            clients = [
                pool.submit(self.client, device, i < bad_threads, start + seconds)
                for i in range(THREADS)
            ]
        elapsed = time.perf_counter() - start
        good = [client.result() for client in clients[bad_threads:]]
        for answers in good:
            for i, got in enumerate(answers):
                want = self.expected[i % len(self.expected)]
                is_right = got is not None and torch.allclose(got, want, rtol=1e-3, atol=1e-4)
                tally["right" if is_right else "raised" if got is None else "wrong"] += 1
        return sum(map(len, good)) / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("services", nargs="*", help=f"any of {', '.join(SERVICES)}")
    parser.add_argument("--seconds", type=float, default=1.5, help="of each round")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.services) - set(SERVICES):
        parser.error(f"there is no service {unknown.pop()!r}")
    torch.manual_seed(0)
    for name in args.services or SERVICES:
        service = Service(name)
        for bad_threads in (0, 1):
            metrics.clear()
            tally: Counter[str] = Counter()
            rounds = [
                (
                    service.rate("xla", bad_threads, args.seconds, tally),
                    service.rate("cpu", bad_threads, args.seconds, Counter()),
                )
                for _ in range(args.rounds)
            ]
            print(
                f"Serving `{name}`{', with one thread failing' * bad_threads}: "
                f"{statistics.median(a for a, _ in rounds):.0f} a second, "
                f"{statistics.median(a / b for a, b in rounds):.2f} times eager; "
                f"{tally['right']} right, {tally['raised']} raised, {tally['wrong']} wrong; "
                f"{metrics.counter_value('UncachedCompile') or 0} cache misses",
                flush=True,
            )


if __name__ == "__main__":
    main()
