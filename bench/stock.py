#!/usr/bin/env python3
"""Race stock calls, with nothing but `.to("xla")`, against the runtime made for each job.

    stock.py chat lazy:bf16 llama.cpp:bf16 eager:bf16
    stock.py speech lazy:bf16 ctranslate2:int8 --json out.json

    chat     SmolLM2-360M: generate() on about 256 tokens, of a new length each round, then 48 more
    long     SmolLM2-135M: the same on about 3,000 tokens
    experts  Granite 3.1 1B-A400M, a mixture of experts: as chat, with 24 more tokens
    serve    SmolLM2-135M: generate_batch() of 16 new prompts of 40 to 400 tokens, 48 more each
    embed    all-MiniLM-L6-v2: 128 texts of 8 to 200 tokens, in sorted batches of new lengths
    speech   Whisper base: 30 seconds of sound, then 48 tokens

    Engines  eager and lazy; llama.cpp for the first four, openvino and onnxruntime for embed,
             and ctranslate2 for speech

`error` is against float32 eager: the mean KL divergence of the next token over a text, or for embed
the distance as a share of the norm. A PyTorch contender is WRONG if that is over twice eager's own
at the same precision. `make .venv/rivals` installs the rivals.
"""

import ctypes
import importlib
import itertools
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import contest
import numpy as np
import rivals
import torch
import transformers
from contest import Built, milliseconds
from llama_cpp_peer import LlamaCpp
from torch.nn.utils import parametrize

MODELS = {
    "chat": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "long": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "experts": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "serve": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "speech": "openai/whisper-base",
}
JUDGED_TOKENS, REQUESTS, TEXTS, BATCH = 56, 16, 128, 16
SPEECH_PROMPT = [50258, 50259, 50359, 50363]  # transcribe English, with no times


class Inputs:
    """What each round is given. Lengths change from round to round, as a user's do."""

    def __init__(self, task: str) -> None:
        self.task, self.rounds = task, itertools.count()
        self.new_tokens = 24 if task == "experts" else 48
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[task])
        self.ids: list[int] = tokenizer(contest.TEXT * 10, verbose=False).input_ids
        self.judged = self.ids[:JUDGED_TOKENS]
        seconds = np.arange(480_000) / 16_000
        self.sound = np.sin(900 * seconds * (1 + np.sin(3 * seconds))).astype(np.float32)

    def prompts(self) -> list[list[int]]:
        number = next(self.rounds)
        random = np.random.default_rng(number)
        if self.task == "serve":  # a first token of their own, so that none shares a prefix
            lengths = np.linspace(40, 400, REQUESTS).astype(int) + random.integers(8, size=REQUESTS)
            return [[1000 + 50 * number + i, *self.ids[: n - 1]] for i, n in enumerate(lengths)]
        if self.task == "embed":
            lengths = np.linspace(8, 190, TEXTS).astype(int) + random.integers(11)
            return [self.ids[:n] for n in lengths]
        return [self.ids[: (3000 if self.task == "long" else 250) + number]]

    def batches(self) -> list[dict[str, np.ndarray]]:
        texts, batches = self.prompts(), []
        for start in range(0, TEXTS, BATCH):
            rows = texts[start : start + BATCH]
            ids = np.array([row + [0] * (len(rows[-1]) - len(row)) for row in rows])
            batches.append({"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64)})
        return batches

    def features(self) -> np.ndarray:
        extractor = transformers.WhisperFeatureExtractor.from_pretrained(MODELS["speech"])
        return extractor(self.sound, sampling_rate=16_000, return_tensors="np").input_features


class Embedder(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0].float()
        return (states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


def load(task: str) -> Any:
    kinds = {"embed": transformers.AutoModel, "speech": transformers.AutoModelForSpeechSeq2Seq}
    kind = kinds.get(task, transformers.AutoModelForCausalLM)
    model = kind.from_pretrained(MODELS[task], dtype=torch.float32)
    for weight in model.parameters():  # out of the mapped file, whose alignment is arbitrary
        weight.data = weight.data.clone()
    return (Embedder(model) if task == "embed" else model).eval()


class QuantizedExperts(torch.nn.Module):
    """A parametrization that keeps a stack of matrices as integers, in groups of 32."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.levels = 2**bits - 1

    def right_inverse(self, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        groups = weights.unflatten(-1, (-1, 32))
        low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=1e-8)
        scales = (high - low) / self.levels
        zeros = (-low / scales).round()
        integers = (groups / scales + zeros).round().clamp(0, self.levels)
        return integers.byte(), scales, zeros.byte()

    def forward(self, integers: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> Any:
        return ((integers.float() - zeros.float()) * scales).flatten(-2)


def reduce_precision(task: str, model: Any, precision: str) -> None:
    """Quantise a language model so that it is about as accurate as llama.cpp's."""
    if task in ("embed", "speech") or precision not in ("int8", "int4"):
        return rivals.reduce_precision(model, precision)
    from torchao import quantization as q

    for module in list(model.requires_grad_(False).modules()):
        for name in [
            name for name, each in module.named_parameters(recurse=False) if each.dim() == 3
        ]:
            parametrize.register_parametrization(module, name, QuantizedExperts(int(precision[3:])))
    if precision == "int8":
        return q.quantize_(model, q.Int8WeightOnlyConfig())
    config, shifted = q.Int8DynamicActivationIntxWeightConfig, q.MappingType.ASYMMETRIC
    q.quantize_(model.model, config(torch.int4, q.PerGroup(32), weight_mapping_type=shifted))
    q.quantize_(model, config(torch.int8, q.PerAxis(0)), lambda _, name: name == "lm_head")


class Clock(transformers.generation.BaseStreamer):
    """Notes when the prompt is given, and then when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def timed_generation(inputs: Inputs, generate: Callable[..., Any]) -> contest.Round:
    def one_batch() -> dict[str, float]:
        first = milliseconds(lambda: generate(inputs.prompts(), 1))
        whole = milliseconds(lambda: generate(inputs.prompts(), inputs.new_tokens + 1))
        return {"ms": whole, "step ms": (whole - first) / inputs.new_tokens}

    # One call gives both figures: two calls' prompts can differ by more than all the tokens take.
    def one_call() -> dict[str, float]:
        prompts, clock, start = inputs.prompts(), Clock(), time.perf_counter()
        generate(prompts, inputs.new_tokens + 1, clock)
        first, rest = clock.times[1] - start, time.perf_counter() - clock.times[1]
        return {"prompt ms": 1e3 * first, "token ms": 1e3 * rest / inputs.new_tokens}

    return one_batch if inputs.task == "serve" else one_call


def timed_embedding(inputs: Inputs, embed: Callable[[dict[str, np.ndarray]], np.ndarray]) -> Built:
    judged = Inputs("embed").batches()[2]

    def one_round() -> dict[str, float]:
        batches = inputs.batches()
        return {"ms": milliseconds(lambda: [embed(batch) for batch in batches])}

    return one_round, lambda: embed(judged)


def pytorch(engine: str, model: Any, inputs: Inputs) -> Built:
    if engine not in ("eager", "lazy"):
        raise ValueError(f"There is no engine {engine!r}")
    if engine == "lazy":
        importlib.import_module("tarry")
    device, options = "xla" if engine == "lazy" else "cpu", {"do_sample": False}
    model.to(device)

    @torch.no_grad()
    def forward(**arguments: Any) -> np.ndarray:
        output = model(**{name: torch.as_tensor(x).to(device) for name, x in arguments.items()})
        return getattr(output, "logits", output).float().cpu().numpy()

    def generate(prompts: list[list[int]], count: int, clock: Clock) -> None:
        counts = {"max_new_tokens": count, "min_new_tokens": count}
        model.generate(torch.tensor(prompts).to(device), streamer=clock, **counts, **options).cpu()

    def generate_batch(prompts: list[list[int]], count: int) -> None:
        config = transformers.GenerationConfig(
            max_new_tokens=count, eos_token_id=-1, pad_token_id=0
        )
        memory = transformers.ContinuousBatchingConfig(num_blocks=48, max_batch_tokens=512)
        outputs = model.generate_batch(prompts, config, memory).values()
        if [len(each.generated_tokens) for each in outputs] != [count] * len(prompts):
            raise RuntimeError("Some requests were not answered in full")

    if inputs.task == "embed":
        return timed_embedding(inputs, lambda batch: forward(**batch))
    if inputs.task == "speech":
        features = torch.from_numpy(inputs.features()).to(model.dtype)
        counts = {"max_new_tokens": inputs.new_tokens, "min_new_tokens": inputs.new_tokens}

        def transcribe() -> None:
            model.generate(features.to(device), language="en", **counts, **options).cpu()

        ids = [SPEECH_PROMPT + inputs.judged[4:-1]]
        return (
            lambda: {"ms": milliseconds(transcribe)},
            lambda: forward(input_features=features, decoder_input_ids=ids)[0],
        )
    one_round = timed_generation(inputs, generate_batch if inputs.task == "serve" else generate)
    return one_round, lambda: forward(input_ids=[inputs.judged])[0]


def llama_cpp(precision: str, model: Any, inputs: Inputs, folder: str) -> Built:
    sequences = REQUESTS if inputs.task == "serve" else 1
    peer = LlamaCpp(
        model, precision, folder, sequences, 4096 if inputs.task == "long" else 512 * sequences
    )
    return timed_generation(inputs, peer.generate), lambda: peer.logits(inputs.judged)


def openvino(precision: str, model: Any, inputs: Inputs, folder: str) -> Built:
    import openvino as ov

    if precision not in ("f32", "bf16"):
        raise ValueError("OpenVINO is raced in f32 and bf16")
    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "PERFORMANCE_HINT": "LATENCY"}
    options["INFERENCE_PRECISION_HINT"] = precision
    example = tuple(map(torch.from_numpy, Inputs("embed").batches()[0].values()))
    compiled = ov.Core().compile_model(
        ov.convert_model(model, example_input=example), "CPU", options
    )
    return timed_embedding(inputs, lambda batch: compiled(list(batch.values()))[0])


def onnxruntime(precision: str, model: Any, inputs: Inputs, folder: str) -> Built:
    import onnxruntime as ort

    if precision not in ("f32", "int8"):
        raise ValueError("ONNX Runtime is raced in f32 and int8")
    example, path = Inputs("embed").batches()[0], f"{folder}/f32.onnx"
    names = {
        "input_names": list(example),
        "dynamic_axes": {name: {1: "length"} for name in example},
    }
    arguments = tuple(map(torch.from_numpy, example.values()))
    torch.onnx.export(model, arguments, path, dynamo=False, opset_version=17, **names)
    if precision == "int8":
        path = rivals.quantized_onnx(path)
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = ort.InferenceSession(path, options)
    return timed_embedding(inputs, lambda batch: session.run(None, batch)[0])


def ctranslate2(precision: str, model: Any, inputs: Inputs, folder: str) -> Built:
    """It gives no logits for a forced text, so its error is not judged."""
    import ctranslate2 as ct

    path = ct.converters.TransformersConverter(MODELS["speech"]).convert(f"{folder}/whisper")
    kind = {"f32": "float32", "int8": "int8"}[precision]
    whisper = ct.models.Whisper(path, compute_type=kind, intra_threads=torch.get_num_threads())
    features = ct.StorageView.from_array(inputs.features())
    options = {"beam_size": 1, "suppress_tokens": [-1, 50257], "max_length": 2 * inputs.new_tokens}

    def transcribe() -> None:
        tokens = whisper.generate(features, [SPEECH_PROMPT], **options)[0].sequences_ids[0]
        if len(tokens) != inputs.new_tokens:
            raise RuntimeError(f"It gave {len(tokens)} tokens")

    return lambda: {"ms": milliseconds(transcribe)}, lambda: np.array(np.nan)


RIVALS = {
    "llama.cpp": llama_cpp,
    "openvino": openvino,
    "onnxruntime": onnxruntime,
    "ctranslate2": ctranslate2,
}


def distance(task: str, output: np.ndarray, exact: np.ndarray) -> float:
    if task == "embed" or output.shape != exact.shape:
        return float(np.linalg.norm(output - exact) / np.linalg.norm(exact))
    ours, right = (torch.from_numpy(each).double().log_softmax(-1) for each in (output, exact))
    return (right.exp() * (right - ours)).sum(-1).mean().item()


def serve(task: str, contender: str, folder: str, pipe: Connection) -> None:
    engine, precision = contender.split(":")
    os.environ["TARRY_CACHE_DIR"] = folder
    model, inputs, allowed = load(task), Inputs(task), float("inf")
    exact = pytorch("eager", model, inputs)[1]()
    if engine in RIVALS:
        one_round, output = RIVALS[engine](precision, model, inputs, folder)
        del model
    else:
        reduce_precision(task, model, precision)
        allowed = 2 * distance(task, pytorch("eager", model, inputs)[1](), exact) + 1e-3
        one_round, output = pytorch(engine, model, inputs)
    ctypes.CDLL(None).malloc_trim(0)
    if engine != "lazy":
        contest.keep_freed_memory()
    start = time.perf_counter()
    one_round()
    row = {"start s": time.perf_counter() - start}
    error = max(distance(task, output(), exact) for _ in range(3))
    row |= {"error": error, "agrees": engine in RIVALS or error <= allowed}
    contest.take_turns(pipe, row, one_round)


if __name__ == "__main__":
    sys.exit(contest.main(serve, list(MODELS), __doc__))
