#!/usr/bin/env python3
"""Race a compiled model's file against the device, and against other ways to ship a model.

    standalone.py minilm file:f32 captured:f32 aoti:f32 onnxruntime:f32 --json out.json

A contender is ENGINE:PRECISION. Each has its own process, and they take turns.

    Tasks       minilm and bert (128 tokens), resnet (ResNet-50 on one image), whisper (Whisper-tiny
                on 30 s and 32 tokens), smollm (SmolLM2-135M on 128 tokens)
    Engines     file (libtarry, with dynamic dimensions), lazy and captured (the device), aoti
                (AOTInductor with frozen weights and autotuning), onnxruntime. All but the first
                have fixed shapes.
    Precisions  f32, bf16, int8, int4, as in rivals.py

`start` is the time from the start of `tarry-run` to its end, with a warm page cache. For the rivals
it is only the loading and the first call, in a process that has imported their libraries. For the
device it is the first call, with empty caches.
"""

import importlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import contest
import numpy as np
import rivals
import torch
import transformers
from contest import TEXT, milliseconds
from torch import nn
from torch.export import Dim

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert": "google-bert/bert-base-uncased",
    "resnet": "microsoft/resnet-50",
    "whisper": "openai/whisper-tiny",
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
Inputs = tuple[torch.Tensor, ...]
# Loads what was built, and gives the function that runs it.
Loader = Callable[[], Callable[[], np.ndarray]]


class Task(nn.Module):
    """A model with one or two tensors in, and one out."""

    def __init__(self, task: str) -> None:
        super().__init__()
        kind, options = {
            "resnet": (transformers.ResNetForImageClassification, {}),
            "whisper": (transformers.WhisperForConditionalGeneration, {}),
            "smollm": (transformers.AutoModelForCausalLM, {}),
        }.get(task, (transformers.BertModel, {"add_pooling_layer": False}))
        self.task = task
        self.inner = kind.from_pretrained(MODELS[task], dtype=torch.float32, **options)
        for weight in self.parameters():  # out of the mapped file, whose alignment is arbitrary
            weight.data = weight.data.clone()

    def forward(self, x: torch.Tensor, y: torch.Tensor | None = None) -> torch.Tensor:
        if self.task == "resnet":
            return self.inner(x.to(self.inner.dtype))[0].float()
        if self.task == "whisper":
            return self.inner(x.to(self.inner.dtype), decoder_input_ids=y, use_cache=False)[
                0
            ].float()
        if self.task == "smollm":
            return self.inner(x, use_cache=False, logits_to_keep=1)[0].float()
        return self.inner(x, attention_mask=y)[0].float()


def inputs_of(task: str, batch: int = 1) -> Inputs:
    torch.manual_seed(0)
    if task == "resnet":
        return (
            nn.functional.interpolate(torch.randn(batch, 3, 14, 14), size=224, mode="bilinear"),
        )
    ids = transformers.AutoTokenizer.from_pretrained(MODELS[task])(TEXT).input_ids
    tokens = torch.tensor([ids[:128]] * batch)
    if task == "whisper":
        return torch.randn(batch, 80, 3000), tokens[:, :32].clone()
    return (tokens,) if task == "smollm" else (tokens, torch.ones_like(tokens))


def dynamic_shapes(task: str) -> tuple[dict[int, Any], ...]:
    batch = Dim("batch", min=1, max=64)
    tokens = {0: batch, 1: Dim("tokens", min=1, max=448 if task == "whisper" else 512)}
    shapes = {"resnet": ({0: batch},), "whisper": ({0: batch}, tokens), "smollm": (tokens,)}
    return shapes.get(task, (tokens, tokens))


def file(model: Task, inputs: Inputs, folder: str) -> Loader:
    import tarry
    import tarry_runtime

    program = torch.export.export(
        model, inputs_of(model.task, 2), dynamic_shapes=dynamic_shapes(model.task)
    )
    tarry.export(program).compile(f"{folder}/model.tarry")

    def load() -> Callable[[], np.ndarray]:
        instance = tarry_runtime.Model(f"{folder}/model.tarry", torch.get_num_threads()).instance()
        arrays = [each.numpy() for each in inputs]
        return lambda: instance(*arrays)[0]

    return load


def device(model: Any, inputs: Inputs, captures: bool) -> Loader:
    tarry = importlib.import_module("tarry")
    call = tarry.capture(model.to("xla")) if captures else model.to("xla")
    return lambda: lambda: call(*(each.to("xla") for each in inputs)).cpu().numpy()


def aoti(model: Task, inputs: Inputs, folder: str) -> Loader:
    if model.task == "resnet":
        model.to(memory_format=torch.channels_last)
    with torch._inductor.config.patch(freezing=True, max_autotune=True):
        program = torch.export.export(model, inputs)
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")

    def load() -> Callable[[], np.ndarray]:
        compiled = torch._inductor.aoti_load_package(path)
        return lambda: compiled(*inputs).numpy()

    return load


def onnxruntime(model: Task, inputs: Inputs, folder: str, precision: str) -> Loader:
    import onnxruntime as ort

    if precision not in ("f32", "int8"):
        raise ValueError("ONNX Runtime is raced in f32 and int8")
    path, names = f"{folder}/model.onnx", ["x", "y"][: len(inputs)]
    torch.onnx.export(model, inputs, path, input_names=names, external_data=False, verbose=False)
    if precision == "int8":
        path = rivals.quantized_onnx(path)

    def options(**settings: Any) -> Any:
        made = ort.SessionOptions()
        for name, value in {"intra_op_num_threads": torch.get_num_threads(), **settings}.items():
            setattr(made, name, value)
        return made

    # It starts most quickly from a model that it has optimised already.
    ort.InferenceSession(path, options(optimized_model_filepath=f"{folder}/optimised.onnx"))

    def load() -> Callable[[], np.ndarray]:
        level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = ort.InferenceSession(
            f"{folder}/optimised.onnx", options(graph_optimization_level=level)
        )
        feed = {name: each.numpy() for name, each in zip(names, inputs, strict=True)}
        return lambda: session.run(None, feed)[0]

    return load


def in_a_new_process(inputs: Inputs, folder: str) -> dict[str, float]:
    """What `tarry-run` takes to give its first answer."""
    files = [f"{folder}/input{i}.npy" for i in range(len(inputs))]
    for name, each in zip(files, inputs, strict=True):
        np.save(name, each.numpy())
    command = [Path(sys.executable).with_name("tarry-run"), f"{folder}/model.tarry", *files]
    start = milliseconds(lambda: subprocess.run([*command, "-o", folder], check=True), 5)
    report = subprocess.check_output([*command, "--repeat", "1"], text=True)
    (peak,) = re.findall(r"peak memory: (\S+) MB", report)
    return {
        "start s": start / 1e3,
        "peak MB": float(peak),
        "file MB": os.path.getsize(command[1]) / 1e6,
    }


@torch.no_grad()
def serve(task: str, contender: str, folder: str, pipe: Connection) -> None:
    engine, precision = contender.split(":")
    os.environ.update(TARRY_CACHE_DIR=folder, TORCHINDUCTOR_CACHE_DIR=folder)
    model, inputs = Task(task).eval().requires_grad_(False), inputs_of(task)
    exact = model(*inputs).numpy()

    def error_of(output: np.ndarray) -> float:
        return float(np.linalg.norm(output - exact) / np.linalg.norm(exact))

    row = {"weights MB": sum(each.nbytes for each in model.parameters()) / 1e6}
    if engine != "onnxruntime":
        rivals.reduce_precision(model, precision)
    allowed = 1.5 * error_of(model(*inputs).numpy()) + 1e-3
    began = time.perf_counter()
    load = {
        "file": lambda: file(model, inputs, folder),
        "lazy": lambda: device(model, inputs, False),
        "captured": lambda: device(model, inputs, True),
        "aoti": lambda: aoti(model, inputs, folder),
        "onnxruntime": lambda: onnxruntime(model, inputs, folder, precision),
    }[engine]()
    row["build s"] = time.perf_counter() - began
    if engine in ("aoti", "onnxruntime"):
        contest.keep_freed_memory()
    began = time.perf_counter()
    (run := load())()
    row["start s"] = time.perf_counter() - began
    if engine == "file":
        row |= in_a_new_process(inputs, folder)
    error = max(error_of(run()) for _ in range(5))
    agrees = error <= allowed or contender == "onnxruntime:int8"
    calls = max(3, int(300 / milliseconds(run)))
    contest.take_turns(
        pipe, row | {"error": error, "agrees": agrees}, lambda: {"ms": milliseconds(run, calls)}
    )


if __name__ == "__main__":
    sys.exit(contest.main(serve, list(MODELS), __doc__))
