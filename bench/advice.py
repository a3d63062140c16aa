"""Programs that each earn one piece of `tarry.explain`'s advice, and what following it saves."""

import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from itertools import count

import torch
import transformers

import tarry
from _tarry import cache
from _tarry.native import C

# Takes whether to follow the advice, and gives the work of one round.
Program = Callable[[bool], Callable[[], object]]


def waves(x: torch.Tensor) -> torch.Tensor:
    for _ in range(40):
        x = x.sin() + 1
    return x.sum()


def padding(follows: bool) -> Callable[[], object]:
    sizes = count(20)

    def work() -> None:
        for size in (next(sizes) for _ in range(30)):
            waves(torch.ones(-(-size // 64) * 64 if follows else size).to("xla")).item()

    return work


def capturing(follows: bool) -> Callable[[], object]:
    step, x = tarry.capture(waves) if follows else waves, torch.ones(8).to("xla")
    return lambda: [step(x).item() for _ in range(40)]


def static_cache(follows: bool) -> Callable[[], object]:
    starts = count(1, 30)

    def grow(keys: torch.Tensor, new: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        keys = torch.cat([keys, new], 1)
        return keys, waves(keys)

    @tarry.capture
    def update(keys: torch.Tensor, new: torch.Tensor, place: torch.Tensor) -> torch.Tensor:
        keys.index_copy_(1, place, new)
        place.add_(1)
        return waves(keys)

    def work() -> None:
        start, new = next(starts), torch.ones(1, 1, 4).to("xla")
        keys, place = (
            torch.zeros(1, 512 if follows else start, 4).to("xla"),
            torch.tensor([start]).to("xla"),
        )
        for _ in range(30):
            keys, total = (keys, update(keys, new, place)) if follows else grow(keys, new)
            total.item()

    return work


def late_read(follows: bool) -> Callable[[], object]:
    model, x = torch.nn.Linear(8, 8).to("xla"), torch.ones(4, 8).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def work() -> None:
        for _ in range(60):
            loss = model(x).square().mean()
            if not follows:
                loss.item()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if follows:
                loss.item()

    return work


def cache_folder(follows: bool) -> Callable[[], object]:
    kept = tempfile.TemporaryDirectory()

    def work() -> None:
        C.clear_caches()
        with tempfile.TemporaryDirectory() as emptied:
            cache.use(kept.name if follows else emptied)
            for _ in range(2):
                waves(torch.ones(8).to("xla")).item()
            cache.use_the_environments()

    return work


def generation(follows: bool) -> Callable[[], object]:
    sizes = {
        "n_layer": 2,
        "n_embd": 32,
        "n_head": 2,
        "vocab_size": 99,
        "eos_token_id": None,
        "bos_token_id": None,
    }
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval().to("xla")
    ids = torch.ones(1, 5, dtype=torch.long).to("xla")
    return lambda: model.generate(ids, max_new_tokens=30, disable_compile=not follows).cpu()


# By the words with which the advice starts.
PROGRAMS: dict[str, Program] = {
    "Pad the inputs": padding,
    "Wrap the step": capturing,
    "Use a static cache": static_cache,
    "Move the read": late_read,
    "Keep the cache folder": cache_folder,
    "Let `generate` replay": generation,
}


def speed_ups(program: Program) -> Iterator[float]:
    ways = program(False), program(True)
    for _ in range(8):
        seconds = []
        for work in ways:
            start = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - start)
        yield seconds[0] / seconds[1]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for words, program in PROGRAMS.items():
        print(f"{words}: {statistics.median(list(speed_ups(program))[1:]):.2f} times as quick")
