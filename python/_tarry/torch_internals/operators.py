"""What PyTorch knows of an op: its schema, its kernels, and whether it is an effect."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize, effects
from torch._library.effects import EffectType
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket"]


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def name(target: object) -> str:
    """For a message, whatever kind of function a graph calls."""
    return str(getattr(target, "_name", None) or getattr(target, "__name__", target))


def find(full_name: str) -> OpOverload | None:
    """Take ``namespace::name.overload``."""
    qualified, _, overload = full_name.partition(".")
    namespace, _, bare = qualified.partition("::")
    known = torch._C._jit_get_schemas_for_operator(qualified) if namespace and bare else []
    if not any(each.overload_name == overload for each in known):
        return None
    packet = getattr(getattr(torch.ops, namespace), bare, None)
    op = getattr(packet, overload or "default", None)
    return op if isinstance(op, OpOverload) else None


def without_its_wrapper(target: Callable[..., Any]) -> Callable[..., Any]:
    """Return the same function, less a Python frame if it is an op."""
    return target._op if type(target) is OpOverload else target


def named_arguments(op: OpOverload, args: Any, kwargs: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each parameter of the schema with its value."""
    for i, parameter in enumerate(op._schema.arguments):
        default = parameter.default_value
        yield parameter, args[i] if i < len(args) else kwargs.get(parameter.name, default)


@functools.cache
def writable_parameters(op: OpOverload) -> set[str]:
    """Unlike the schema, this knows that batch norm may write its statistics."""
    facts = torch._C._SchemaInfo(op._schema)
    return {each.name for each in op._schema.arguments if facts.is_mutable(each.name)}


def has_a_device_kernel(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.PrivateUse1)


def is_composite(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def copying_form(functionalized: HigherOrderOperator) -> Callable[..., Any]:
    """Return PyTorch's kernel for it, which calls a mutating op on copies of its arguments."""
    kernel: Callable[..., Any] = getattr(auto_functionalize, f"{functionalized.name()}_dense")
    return kernel


def is_registered_effect(op: Any) -> bool:
    return effects._get_effect(op) is not None


def register_effect(op: Any) -> None:
    effects._register_effectful_op(op, EffectType.ORDERED)


@contextlib.contextmanager
def registered_as_effects(names: Iterable[str]) -> Iterator[None]:
    with contextlib.ExitStack() as registrations:
        for each in names:
            registrations.callback(effects._register_effectful_op(each, EffectType.ORDERED).destroy)
        yield


def schemas_outside(namespaces: Iterable[str]) -> Iterator[tuple[str, torch.FunctionSchema]]:
    """Yield the full name and the schema of each op in any other namespace."""
    prefixes = tuple(f"{namespace}::" for namespace in namespaces)
    for full_name in torch._C._dispatch_get_all_op_names():
        if not full_name.startswith(prefixes):
            qualified, _, overload = full_name.partition(".")
            for each in torch._C._jit_get_schemas_for_operator(qualified):
                if each.overload_name == overload:
                    yield full_name, each
