"""Which ops are effects, and how they are kept through PyTorch's passes."""

import contextlib
from typing import Any, TypeGuard

import torch

from _tarry.torch_internals import operators
from _tarry.torch_internals.operators import HigherOrderOperator, OpOverload, OpOverloadPacket

# Ops of PyTorch's own that act on the world, or raise, by the values of their arguments.
_BUILT_IN = {
    "aten::_print",
    "aten::_assert_async",
    "aten::_assert_async.msg",
    "aten::_functional_assert_async.msg",
    "aten::_linalg_check_errors",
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
operators.register_effect(keep)


def is_custom(op: object) -> TypeGuard[OpOverload]:
    return isinstance(op, OpOverload) and op.namespace not in _OWN_NAMESPACES


def is_effect(op: object) -> bool:
    if not isinstance(op, OpOverload | HigherOrderOperator):
        return False
    if operators.name(op) in _BUILT_IN or operators.is_registered_effect(op):
        return True
    return is_custom(op) and _writes_or_is_void(operators.schema(op))


def draws(op: object, args: Any, kwargs: Any) -> bool:
    """Whether the call takes random numbers. Attention and dropout may be told not to."""
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = operators.named_arguments(op, args, kwargs)
    switches = ("dropout_p", "dropout", "train", "training")
    return not any(parameter.name in switches and value == 0 for parameter, value in given)


def _writes_or_is_void(schema: torch.FunctionSchema) -> bool:
    return schema.is_mutable or not schema.returns


def written_arguments(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [
        value
        for parameter, value in operators.named_arguments(op, args, kwargs)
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
                op = next((each for each in overloads if operators.schema(each).is_mutable), None)
            if not is_custom(op) or not operators.schema(op).is_mutable:
                continue
            written: list[torch.fx.Node] = []
            torch.fx.map_arg(written_arguments(op, node.args, node.kwargs), written.append)
            with inner.graph.inserting_after(node):
                inner.graph.call_function(torch.ops.tarry.keep.default, (written,))
            changed = True
        if changed:
            inner.recompile()


def void_ops_marked() -> contextlib.AbstractContextManager[None]:
    """Register every custom op that returns nothing, since a backward pass may call any."""
    return operators.registered_as_effects(
        name
        for name, schema in operators.schemas_outside(
            (*_OWN_NAMESPACES, "c10d", "_c10d_functional")
        )
        if not schema.returns and not schema.is_mutable and not operators.is_registered_effect(name)
    )
