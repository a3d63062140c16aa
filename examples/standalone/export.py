"""Compile a Llama-like language model for generate.cpp, with its key-value cache as its state."""

import argparse
import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.convert_slow_tokenizer import bytes_to_unicode

import tarry


def attend_to_cache(
    layer: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _: Any, **given: Any
) -> tuple[torch.Tensor, None]:
    positions = given["position_ids"][0]
    layer.keys.index_copy_(2, positions, key)
    layer.values.index_copy_(2, positions, value)
    visible = torch.arange(layer.keys.shape[2]) <= positions[:, None]
    heads = scaled_dot_product_attention(
        query, layer.keys, layer.values, visible, scale=given["scaling"], enable_gqa=True
    )
    return heads.transpose(1, 2), None


class Decoder(nn.Module):
    """Takes the tokens that follow those that it has seen, and gives the logits of the next."""

    def __init__(self, name: str, context: int) -> None:
        super().__init__()
        transformers.AttentionInterface.register("cached", attend_to_cache)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="cached"
        )
        self.register_buffer("seen", torch.tensor(0))
        for layer in self.model.model.layers:
            shape = 1, self.model.config.num_key_value_heads, context, layer.self_attn.head_dim
            for buffer in "keys", "values":
                layer.self_attn.register_buffer(buffer, torch.zeros(shape))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        positions = self.seen + torch.arange(tokens.shape[0])
        self.seen += tokens.shape[0]
        output = self.model(
            tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=1
        )
        return output.logits[0, 0]


def quantize(model: Any) -> None:
    """The head loses too much in four bits, and gets eight."""
    from torchao import quantization as q

    shifted = q.MappingType.ASYMMETRIC
    q.quantize_(
        model.model,
        q.Int8DynamicActivationIntxWeightConfig(
            torch.int4, q.PerGroup(32), weight_mapping_type=shifted
        ),
    )
    q.quantize_(model.lm_head, q.Int8WeightOnlyConfig())


def write_vocabulary(name: str, path: Path) -> None:
    """A line for each token, in order, with its bytes in hexadecimal."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    path.write_text("".join(bytes(map(byte_of.__getitem__, each)).hex() + "\n" for each in tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for model.tarry and vocabulary.txt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, default=512, help="the most tokens, in all")
    args = parser.parse_args()
    if args.context < 4:
        parser.error("--context must be at least 4")
    # Importing torchao, as Transformers does, logs that its extensions for GPUs cannot be loaded.
    logging.disable(logging.WARNING)

    decoder = Decoder(args.model, args.context).eval().requires_grad_(False)
    quantize(decoder.model)
    count = torch.export.Dim("count", min=1, max=args.context)
    program = torch.export.export(decoder, (torch.arange(3),), dynamic_shapes=[{0: count}])
    tarry.export(program).compile(args.folder / "model.tarry")
    write_vocabulary(args.model, args.folder / "vocabulary.txt")


if __name__ == "__main__":
    main()
