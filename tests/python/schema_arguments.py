"""Finds arguments that an op accepts, from its schema alone.

A recipe is plain data, so the same call can be made on any device. Each new error message on the
CPU means that a recipe got past one more check, so the search goes on from there.
"""

import functools
import re
from dataclasses import dataclass

import torch

SHAPES = [(), (1,), (2,), (4,), (32,), (2, 2), (2, 4), (4, 4), (2, 30), (2, 2, 2), (4, 4, 4)]
SHAPES += [(2, 2, 2, 2), (1, 2, 4, 4), (2, 2, 2, 2, 2), (0,)]
DTYPES = [torch.float32] * 3 + [torch.int64] * 2 + [torch.int32, torch.bool, torch.uint8]
DTYPES += [torch.int8, torch.float64, torch.bfloat16, torch.float16, torch.complex64]
# The device has none of these, so they stay on the CPU beside its tensors.
HOST_FORMS = {
    "quint8": lambda t: torch.quantize_per_tensor(t.float(), 0.1, 0, torch.quint8),
    "qint8": lambda t: torch.quantize_per_tensor(t.float(), 0.1, 0, torch.qint8),
    "coo": lambda t: t.to_sparse(),
    "csr": lambda t: t.to_sparse_csr(),
    "mkldnn": lambda t: t.float().to_mkldnn(),
    "nested": lambda t: torch.nested.nested_tensor([t, t]),
}
WORDS = ["none", "sum", "mean", "reduced", "L", "fro", "constant", "ij", "left", "relu", "", "i->i"]
CHOICES = {
    "int": [0, 1, 1, 1, 2, 2, 4, 8, 32, -1],
    "float": [0.5, 1.0, 0.0, 0.1],
    "number": [1, 2, 0.5, 0],
    "complex": [1j],
    "bool": [False, True],
    "str": WORDS,
    "ScalarType": [*DTYPES, torch.quint8, torch.qint8],
    "Layout": [torch.strided, torch.sparse_coo],
    "MemoryFormat": [torch.contiguous_format],
    "QScheme": [torch.per_tensor_affine],
}


def _weights(*shape):
    return HOST_FORMS["qint8"](torch.ones(shape))


def _packed_table():
    ones = torch.ones(4)
    table = torch.quantize_per_channel(torch.ones(4, 4), ones, ones * 0, 0, torch.quint8)
    return torch.ops.quantized.embedding_bag_prepack(table)


def _packed_convolution(rank):
    prepack = getattr(torch.ops.quantized, f"conv{rank}d_prepack")
    return prepack(_weights(2, 2, *[1] * rank), None, [1] * rank, [0] * rank, [1] * rank, 1)


PACKED = {
    "quantized.LinearPackedParamsBase": lambda: torch.ops.quantized.linear_prepack(_weights(4, 4)),
    "quantized.Conv2dPackedParamsBase": lambda: _packed_convolution(2),
    "quantized.Conv3dPackedParamsBase": lambda: _packed_convolution(3),
    "quantized.EmbeddingPackedParamsBase": _packed_table,
    "xnnpack.LinearOpContext": lambda: torch.ops.prepacked.linear_clamp_prepack(torch.ones(4, 4)),
    "xnnpack.Conv2dOpContext": lambda: torch.ops.prepacked.conv2d_clamp_prepack(
        torch.ones(2, 2, 1, 1), None, [1, 1], [0, 0], [1, 1], 1
    ),
    "rnn.CellParamsBase": lambda: torch.ops.quantized.make_quantized_cell_params_dynamic(
        *[torch.ops.quantized.linear_prepack(_weights(16, 4))] * 2, *[torch.ones(16)] * 2
    ),
}


class Unsupported(Exception):
    """The schema has a type that no recipe describes."""


@dataclass(frozen=True)
class Made:
    """A tensor, or else another object that is made anew for each call."""

    kind: str
    shape: tuple = ()
    dtype: torch.dtype = torch.float32
    fill: int = 1

    def on(self, device):
        if self.kind == "Device":
            return torch.device(device)
        if self.kind in PACKED:
            return _packed(self.kind)
        tensor = torch.full(self.shape, self.fill, dtype=self.dtype)
        if self.kind in HOST_FORMS:
            return HOST_FORMS[self.kind](tensor)
        tensor = tensor.to(device)
        return tensor.untyped_storage() if self.kind == "Storage" else tensor


@functools.cache
def _packed(kind):
    return PACKED[kind]()


def _tensor(name, random, like):
    shape = like.shape if random.random() < 0.6 else random.choice(SHAPES)
    dtype = like.dtype if random.random() < 0.6 else random.choice(DTYPES)
    if random.random() < 0.7:
        if re.search("ind(ex|ices)|lengths|offsets|sizes|target|shape|strides", name):
            shape, dtype = random.choice([shape, (2,)]), torch.int64
        elif re.search("mask|condition", name):
            dtype = torch.bool
        elif re.search("bias|running|scales|zero_points", name):
            shape = shape[1:2]
    kind = random.choice(list(HOST_FORMS)) if random.random() < 0.08 else "Tensor"
    return Made(kind, shape, dtype, random.choice([0, 1, 1]))


def _recipe(name, type, random, like):
    text = str(type).removeprefix("__torch__.torch.classes.")
    if isinstance(type, torch.OptionalType):
        try:
            value = _recipe(name, type.getElementType(), random, like)
        except Unsupported:
            return None
        return value if random.random() < 0.6 else None
    if isinstance(type, torch.ListType):
        length = random.choice([1, 2, 2, 3, 4, len(like.shape)])
        item = functools.partial(_recipe, name, type.getElementType(), random, like)
        return [item()] * length if random.random() < 0.7 else [item() for _ in range(length)]
    if text == "Tensor":
        return _tensor(name, random, like)
    if text in ("Device", "Storage", *PACKED):
        return Made(text, (32,))
    if text == "int" and name == "dim":  # some kernels do not check it
        return random.choice([0, 0, 1])
    if text not in CHOICES:
        raise Unsupported(text)
    return random.choice(CHOICES[text])


def _for_parameter(parameter, random, like):
    if parameter.has_default_value() and random.random() < 0.6:
        return parameter.default_value
    return _recipe(parameter.name, parameter.real_type, random, like)


def call(op, recipes, devices):
    """`devices` gives the device of each argument."""

    def made(recipe, device):
        if isinstance(recipe, list):
            return [made(each, device) for each in recipe]
        return recipe.on(device) if isinstance(recipe, Made) else recipe

    parameters = op._schema.arguments
    values = [made(recipe, device) for recipe, device in zip(recipes, devices, strict=True)]
    pairs = list(zip(parameters, values, strict=True))
    positional = [value for parameter, value in pairs if not parameter.kwarg_only]
    return values, op(*positional, **{p.name: value for p, value in pairs if p.kwarg_only})


def search(op, random, trials, may_try):
    """Return the recipes that worked on the CPU, and the last that raised something new.

    `may_try(trial)` is asked before each call.
    """
    parameters, worked, promising, errors = op._schema.arguments, [], [], set()
    for trial in range(trials):
        like = Made("Tensor", random.choice(SHAPES))
        recipes = [_for_parameter(parameter, random, like) for parameter in parameters]
        if promising and random.random() < 0.75:
            earlier = random.choice(promising[-2:])
            changed = random.sample(range(len(recipes)), min(random.choice([1, 2]), len(recipes)))
            recipes = [recipes[i] if i in changed else each for i, each in enumerate(earlier)]
        if recipes in worked or not may_try(trial):
            continue
        try:
            call(op, recipes, ["cpu"] * len(recipes))
            worked.append(recipes)
            if len(worked) == 3:
                break
        except Exception as error:
            if (kind := re.sub(r"[\d\W]+", "", str(error))[:30]) not in errors:
                errors.add(kind)
                promising.append(recipes)
    return worked, promising[-1:]
