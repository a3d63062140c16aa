"""A model as JSON. Reading it names only ops and the functions listed here, and imports nothing."""

import collections
import dataclasses
import math
import operator
from typing import Any

import torch

from _tarry.graph import control
from _tarry.graph.nodes import Graph, Layout, Node, Ref
from _tarry.torch_internals import operators
from _tarry.torch_internals.aliases import pytree
from _tarry.torch_internals.exported import fields_of
from _tarry.torch_internals.operators import HigherOrderOperator, OpOverload
from tarry._export.model import Size, TensorInput, ValueInput

_OPERATORS = "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ xor not_"
_OPERATORS += " lshift rshift getitem"
_SYMBOLIC = "sym_int sym_float sym_max sym_min sym_not sym_ite sym_sum sym_sqrt _sym_sqrt"
_CONTROL = "cond while_loop scan map autocast"
_FUNCTIONS: dict[str, Any] = {
    **{f"operator.{name}": getattr(operator, name) for name in _OPERATORS.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc", "sqrt")},
    **{f"torch.{name}": getattr(torch, name) for name in _SYMBOLIC.split()},
    **{f"control.{name}": getattr(control, name) for name in _CONTROL.split()},
    "round": round,
}
_HIGHER_ORDER = ("auto_functionalized", "auto_functionalized_v2", "print")
# Of PyTorch's own ops, a model has no use for those that reach files or other processes.
_REFUSED_OPS = ("aten::from_file", "aten::save", "debugprims::", "prim::", "c10d::", "_c10d_")
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_RECORDS: dict[str, Any] = {
    "ref": Ref,
    "graph": Graph,
    "node": Node,
    "size": Size,
    "tensor input": TensorInput,
    "value input": ValueInput,
}
_CONTAINERS: dict[str, Any] = {
    "tuple": tuple,
    "list": list,
    "dict": dict,
    "ordered dict": collections.OrderedDict,
}


def encode(value: Any) -> Any:
    """Anything but a plain JSON scalar or a list becomes an object with one key, its kind."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, complex):
        return {"complex": encode([value.real, value.imag])}
    if isinstance(value, _ENUMS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": "cpu"}
    if isinstance(value, pytree.TreeSpec):
        return {"tree": _encode_tree(value)}
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, tuple):
        return {"layout" if isinstance(value, Layout) else "tuple": encode(list(value))}
    if isinstance(value, dict):
        return {"dict": {key: encode(item) for key, item in value.items()}}
    for kind, record in _RECORDS.items():
        if type(value) is record:
            return {
                kind: {f.name: encode(getattr(value, f.name)) for f in dataclasses.fields(value)}
            }
    return _encode_callable(value)


def _encode_callable(value: Any) -> Any:
    if isinstance(value, OpOverload) and not value.name().startswith(_REFUSED_OPS):
        return {"op": value.name()}
    if isinstance(value, HigherOrderOperator) and value.name() in _HIGHER_ORDER:
        return {"higher order": value.name()}
    for name, function in _FUNCTIONS.items():
        if function is value:
            return {"function": name}
    what = (
        value
        if callable(value) and not isinstance(value, torch.nn.Module)
        else type(value).__name__
    )
    raise NotImplementedError(f"This program cannot be saved, because it has {what} in it")


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, body),) = value.items()
    if kind in _RECORDS:
        return _RECORDS[kind](**{name: decode(item) for name, item in body.items()})
    match kind:
        case "float":
            return float(body)
        case "complex":
            return complex(*decode(body))
        case "torch" if isinstance(vars(torch).get(body), _ENUMS):
            return vars(torch)[body]
        case "device":
            return torch.device("cpu")
        case "tree":
            return _decode_tree(body)
        case "tuple":
            return tuple(decode(body))
        case "layout":
            return Layout(*decode(body))
        case "dict":
            return {key: decode(item) for key, item in body.items()}
        case "op" if not body.startswith(_REFUSED_OPS):
            return _find_op(body)
        case "higher order" if body in _HIGHER_ORDER:
            return getattr(torch.ops.higher_order, body)
        case "function":
            return _FUNCTIONS[body]
    raise ValueError(f"it has an unknown {kind}, {body!r}")


def _find_op(name: str) -> OpOverload:
    if (op := operators.find(name)) is None:
        raise ValueError(
            f"its custom call {name} has no target. Import what registers that op first"
        )
    return op


def _encode_tree(spec: pytree.TreeSpec) -> Any:
    if spec.is_leaf():
        return None
    children = [_encode_tree(child) for child in spec.children()]
    for name, container in _CONTAINERS.items():
        if spec.type is container:
            return {"type": name, "keys": encode(spec.context), "children": children}
    if spec.type is collections.namedtuple:
        fields = fields_of(spec.context)
        return {
            "type": "named tuple",
            "name": spec.context.__name__,
            "keys": fields,
            "children": children,
        }
    # A class of the user's, which the loading process may not have.
    keys = spec.context[0] if spec.context and isinstance(spec.context[0], list) else spec.context
    named = (
        isinstance(keys, list)
        and len(keys) == len(children)
        and all(isinstance(k, str) for k in keys)
    )
    try:
        context = encode(spec.context)
    except (NotImplementedError, TypeError):
        return {
            "type": "record" if named else "tuple",
            "keys": keys if named else None,
            "children": children,
        }
    name = f"{spec.type.__module__}.{spec.type.__qualname__}"
    return {
        "type": "class",
        "name": name,
        "context": context,
        "keys": keys if named else None,
        "children": children,
    }


class Record(collections.OrderedDict[str, Any]):
    """Stands for a class that is not imported. Its fields go by name, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


pytree.register_pytree_node(
    Record,
    lambda record: (list(record.values()), list(record)),
    lambda values, keys: Record(zip(keys, values, strict=True)),
    serialized_type_name="tarry.Record",
)


def _decode_tree(tree: Any) -> pytree.TreeSpec:
    if tree is None:
        return pytree.treespec_leaf()
    kind, keys, children = (
        tree["type"],
        decode(tree["keys"]),
        [*map(_decode_tree, tree["children"])],
    )
    if kind == "named tuple":
        fields = collections.namedtuple(tree["name"], keys)  # type: ignore[misc]
        return pytree.TreeSpec(collections.namedtuple, fields, children)
    if kind == "class":
        for known in pytree.SUPPORTED_NODES:
            if f"{known.__module__}.{known.__qualname__}" == tree["name"]:
                return pytree.TreeSpec(known, decode(tree["context"]), children)
        kind = "tuple" if keys is None else "record"
    return pytree.TreeSpec(Record if kind == "record" else _CONTAINERS[kind], keys, children)
