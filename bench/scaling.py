"""What compiling and tracing cost as graphs grow and shapes change, and decoding in bfloat16."""

import copy
import os
import statistics
import tempfile
import time
import warnings
from typing import Any

import torch
from transformers import BertConfig, BertModel, GPT2Config, GPT2LMHeadModel

import tarry
from _tarry import cache
from _tarry.native import C
from tarry import metrics


def seconds_in(metric: str) -> float:
    return (metrics.metric_data(metric) or (0, 0))[1] / 1e9


def compile_seconds(layers: int) -> float:
    sizes = {"hidden_size": 96, "intermediate_size": 192, "vocab_size": 100}
    model = BertModel(BertConfig(num_hidden_layers=layers, **sizes)).to("xla")
    tarry.sync()
    C.clear_caches()
    metrics.clear()
    with tempfile.TemporaryDirectory() as folder:
        cache.use(folder)
        model(torch.randint(100, (2, 32)).to("xla")).last_hidden_state.square().sum().backward()
        tarry.sync()
    cache.use_the_environments()
    return seconds_in("CompileTime")


def growth() -> None:
    C.set_jit_mode(C.JitMode.always)
    _, few, many = map(compile_seconds, (1, 4, 40))
    print(
        f"Compiling 40 layers of BERT, forward and backward: "
        f"{many:.2f} s, {many / few:.1f} times as long as 4"
    )


class Tokens:
    """A streamer that notes how many kernels there were after each token."""

    def __init__(self) -> None:
        self.kernels: list[int] = []

    def put(self, _: torch.Tensor) -> None:
        self.kernels.append(metrics.counter_value("KernelCompile") or 0)

    def end(self) -> None:
        self.put(torch.empty(0))


def generate(model: Any, tokens: int, streamer: Tokens | None = None) -> float:
    prompt, start = torch.arange(16)[None].to(model.device), time.perf_counter()
    settings = {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 50256}
    model.generate(prompt, streamer=streamer, **settings).cpu()
    return time.perf_counter() - start


def decoding() -> None:
    eager = GPT2LMHeadModel(GPT2Config()).eval()
    model = copy.deepcopy(eager).to("xla")
    tarry.sync()
    metrics.clear()
    seconds = generate(model, 64, tokens := Tokens())
    planning = (seconds_in("CompileTime") - seconds_in("KernelCompileTime")) / seconds
    rest = 1 - (seconds_in("CompileTime") + seconds_in("ExecuteTime")) / seconds
    print(
        "GPT-2's first `generate()` of 64 tokens, from an empty cache: "
        f"{tokens.kernels[-1] - tokens.kernels[4]} kernels compiled after the fourth; "
        f"planning {planning:.1%} of the time, and the model's Python with tracing {rest:.1%}; "
        f"{generate(eager, 64) / seconds:.2f} times eager's speed"
    )
    halves = copy.deepcopy(model).bfloat16()
    ratios = [generate(model, 16) / generate(halves, 16) for _ in range(4)]
    print(
        f"Generating 16 tokens in bfloat16: "
        f"{statistics.median(ratios[1:]):.2f} times float32's speed"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TARRY_CACHE_DIR"] = folder
        cache.use_the_environments()
        decoding()
        growth()
