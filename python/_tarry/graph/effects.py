"""Which ops are effects, and how they are kept through PyTorch's passes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._higher_order_ops import effects
from torch._library.effects import EffectType
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

aten = torch.ops.aten

# Ops of PyTorch's own that act on the world, or raise, by the values of their arguments.
_BUILT_IN = {
    aten._print.default,
    aten._assert_async.default,
    aten._assert_async.msg,
    aten._functional_assert_async.msg,
    aten._linalg_check_errors.default,
}
_OWN_NAMESPACES = (
    "aten",
    "prim",
    "prims",
    "profiler",
    "inductor",
    "debugprims",
    "streams",
    "tarry",
)


@torch.library.custom_op("tarry::keep", mutates_args=())
def keep(tensors: list[torch.Tensor]) -> None:
    """An effect that uses what an op has written, so that no pass drops that op. It never runs."""


keep.register_fake(lambda tensors: None)
effects._register_effectful_op(keep, EffectType.ORDERED)


def is_custom(op: object) -> bool:
    return isinstance(op, OpOverload) and op.namespace not in _OWN_NAMESPACES


def is_effect(op: object) -> bool:
    if not isinstance(op, OpOverload | HigherOrderOperator):
        return False
    if op in _BUILT_IN or effects._get_effect(op) is not None:
        return True
    return isinstance(op, OpOverload) and is_custom(op) and _writes_or_is_void(op._schema)


def _writes_or_is_void(schema: torch.FunctionSchema) -> bool:
    return schema.is_mutable or not schema.returns


def written_arguments(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[i] if i < len(args) else kwargs.get(parameter.name)
        for i, parameter in enumerate(op._schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
    ]


def keep_writes(module: torch.fx.GraphModule) -> None:
    """Follow each custom op that writes with an effect, which PyTorch cannot make of such an op."""
    for inner in module.modules():
        if not isinstance(inner, torch.fx.GraphModule):
            continue
        changed = False
        for node in list(inner.graph.nodes):
            op = node.target
            if isinstance(op, OpOverloadPacket):
                overloads = (getattr(op, name) for name in op.overloads())
                op = next((each for each in overloads if each._schema.is_mutable), None)
            if not is_custom(op) or not op._schema.is_mutable:
                continue
            written: list[torch.fx.Node] = []
            torch.fx.map_arg(written_arguments(op, node.args, node.kwargs), written.append)
            with inner.graph.inserting_after(node):
                inner.graph.call_function(torch.ops.tarry.keep.default, (written,))
            changed = True
        if changed:
            inner.recompile()


@contextlib.contextmanager
def void_ops_marked() -> Iterator[None]:
    """Register every custom op that returns nothing, since a backward pass may call any."""
    handles = []
    for name in torch._C._dispatch_get_all_op_names():
        if name.partition("::")[0] in (*_OWN_NAMESPACES, "c10d", "_c10d_functional"):
            continue
        try:
            schema = torch._C._get_schema(*name.partition(".")[::2])
        except RuntimeError:
            continue
        if not schema.returns and not schema.is_mutable and effects._get_effect(name) is None:
            handles.append(effects._register_effectful_op(name, EffectType.ORDERED))
    try:
        yield
    finally:
        for handle in handles:
            handle.destroy()
