"""What `generate()` costs besides the model's steps, on SmolLM2-135M in bfloat16."""

import itertools
import os
import statistics
import tempfile
from typing import Any

import stock
import torch
from stock import Clock

import tarry
from _tarry import cache
from tarry import metrics

TOKENS = 100
SAMPLING = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2}


def token_ms(clock: Clock) -> float:
    return 1e3 * statistics.median(b - a for a, b in itertools.pairwise(clock.times[1:]))


def timed(model: Any, ids: list[int], tokens: int, **options: Any) -> Clock:
    options = {"do_sample": False, "max_new_tokens": tokens, "min_new_tokens": tokens} | options
    model.generate(torch.tensor([ids]).to(tarry.device()), streamer=(clock := Clock()), **options)
    return clock


def running_ms() -> float:
    return (metrics.metric_data("ExecuteTime") or (0, 0))[1] / 1e6


def main() -> None:
    model, ids = stock.load("long").bfloat16().to("xla"), stock.Inputs("long").ids
    first, second = (timed(model, ids[:length], 8).times for length in (3000, 3001))
    print(
        f"The first prompt of 3,000 tokens, from an empty cache: "
        f"{first[1] - first[0]:.1f} s, and {second[1] - second[0]:.1f} s for the next"
    )
    print(f"The next four tokens, which trace and compile the step: {first[5] - first[1]:.2f} s")

    ways = {
        "": {},
        "Top-p with a repetition penalty": SAMPLING,
        "The same with no top-k": SAMPLING | {"top_k": 0},
    }
    rounds = [
        {name: token_ms(timed(model, ids[:256], TOKENS, **ways[name])) for name in ways}
        for _ in range(6)
    ][1:]
    for name in list(ways)[1:]:
        extra = statistics.median(each[name] - each[""] for each in rounds)
        print(f"{name}: {extra:z.2f} ms a token more than greedy search")
    before, times = running_ms(), timed(model, ids[:256], TOKENS).times
    outside = 1e3 * (times[-1] - times[0]) - (running_ms() - before)
    print(f"All but the programs, with the prompt's Python: {outside / TOKENS:.2f} ms a token")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TARRY_CACHE_DIR"] = folder
        cache.use_the_environments()
        main()
