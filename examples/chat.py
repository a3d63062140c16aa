"""Chat with a stock Hugging Face model. An empty line or Ctrl-D ends it."""

import argparse
import logging
import sys
import time
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import tarry

PRECISIONS = ("f32", "bf16", "int8", "int4")


class TimedStreamer(TextStreamer):
    """Notes when each token comes. It is given the prompt first."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def summary(self) -> str:
        start, first, last = self.times[0], self.times[1], self.times[-1]
        speed = (
            f", then {(len(self.times) - 2) / (last - first):.1f} tokens a second"
            if last > first
            else ""
        )
        return f"[{first - start:.2f} s to the first token{speed}]"


def quantize(model: Any, precision: str) -> None:
    """These recipes are about as accurate as llama.cpp's Q8_0 and Q4_0."""
    from torchao import quantization as q

    dynamic, shifted = q.Int8DynamicActivationIntxWeightConfig, q.MappingType.ASYMMETRIC
    head = body = q.Int8WeightOnlyConfig()
    if precision == "int4":
        body = dynamic(torch.int4, q.PerGroup(32), weight_mapping_type=shifted)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            q.quantize_(layer, head if layer is model.get_output_embeddings() else body)
            # Otherwise every layer's weights would be held in both forms until the first prompt.
            tarry.sync()


def load(name: str, precision: str) -> Any:
    dtype = torch.float32 if precision == "f32" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to("xla")
    if precision in ("int8", "int4"):
        quantize(model, precision)
    return model


def ask() -> str:
    print("> ", end="", flush=True)
    return sys.stdin.readline().strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", type=str.lower, choices=PRECISIONS, default="int8")
    parser.add_argument("--tokens", type=int, default=256, help="the most in one answer")
    parser.add_argument("--context", type=int, default=2048, help="the most in a conversation")
    parser.add_argument("--greedy", action="store_true", help="always take the likeliest token")
    args = parser.parse_args()
    if not 0 < args.tokens < args.context:
        parser.error("--tokens must be positive, and less than --context")
    transformers.logging.disable_progress_bar()
    sampling = {} if args.greedy else {"do_sample": True, "temperature": 0.6, "top_k": 40}

    # Importing torchao, as Transformers does, logs that its extensions for GPUs cannot be loaded.
    logging.disable(logging.WARNING)
    tokenizer, model = AutoTokenizer.from_pretrained(args.model), load(args.model, args.precision)
    logging.disable(logging.NOTSET)
    turns: list[dict[str, str]] = []

    def encode(turns: list[dict[str, str]]) -> Any:
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")

    def fits(turns: list[dict[str, str]]) -> bool:
        return bool(encode(turns).input_ids.shape[1] + args.tokens <= args.context)

    while question := ask():
        turn = {"role": "user", "content": question}
        if not fits([turn]):
            print("[That is too long for --context.]")
            continue
        turns.append(turn)
        while not fits(turns):
            del turns[:2]
        prompt, streamer = encode(turns).to("xla"), TimedStreamer(tokenizer)
        tokens = model.generate(**prompt, max_new_tokens=args.tokens, streamer=streamer, **sampling)
        answer = tokens[0, prompt.input_ids.shape[1] :].tolist()
        turns.append(
            {"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)}
        )
        print(streamer.summary())


if __name__ == "__main__":
    main()
