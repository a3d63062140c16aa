"""Small models of real architectures to compile, and the precisions that they run at.

Each function returns a module, a function from a batch size and a length to its inputs, and its
dynamic dimensions.
"""

import copy

import torch
import transformers as hf
from compiled_models import Call
from language_models import small_model
from torch.export import Dim
from torchao import quantization as q

RECIPES = {
    "int8 weights": q.Int8WeightOnlyConfig,
    "int4 weights": lambda: q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(16)),
    "int8": q.Int8DynamicActivationInt8WeightConfig,
    "int4": lambda: q.Int8DynamicActivationIntxWeightConfig(torch.int4, q.PerGroup(16)),
    "int4 columns": lambda: q.Int8DynamicActivationIntxWeightConfig(torch.int4, q.PerAxis(0)),
}
TOKENS = {0: Dim("batch", min=1, max=8), 1: Dim("length", min=1, max=48)}


def tokens(batch, length):
    return (torch.randint(3, 90, (batch, length)),)


def bert():
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96}
    inner = hf.BertModel(
        hf.BertConfig(vocab_size=90, num_hidden_layers=2, max_position_embeddings=48, **sizes)
    )
    return Call(lambda m, x: m.inner(x, attention_mask=x > 20)[0], inner=inner), tokens, [TOKENS]


def llama():
    return (
        Call(lambda m, x: m.inner(x, use_cache=False)[0], inner=small_model("llama")),
        tokens,
        [TOKENS],
    )


def experts():
    return (
        Call(lambda m, x: m.inner(x, use_cache=False)[0], inner=small_model("mixtral")),
        tokens,
        [TOKENS],
    )


def resnet():
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[64, 128], depths=[1, 2])
    module = Call(
        lambda m, x: m.inner(x.to(m.inner.dtype))[0], inner=hf.ResNetForImageClassification(config)
    )
    return module, lambda batch, _: (torch.randn(batch, 3, 64, 64),), [{0: TOKENS[0]}]


def whisper():
    def forward(m, sound, text):
        return m.inner(sound.to(m.inner.dtype), decoder_input_ids=text, use_cache=False)[0]

    def inputs(batch, length):
        return torch.randn(batch, 8, 20), *tokens(batch, length)

    return Call(forward, inner=small_model("whisper")), inputs, [{0: TOKENS[0]}, TOKENS]


def at_precision(module, precision):
    """A dtype, a recipe, or both as in "bfloat16, int8"."""
    module = copy.deepcopy(module).requires_grad_(False)
    for each in precision.split(", "):
        q.quantize_(module, RECIPES[each]()) if each in RECIPES else module.to(getattr(torch, each))
    return module
