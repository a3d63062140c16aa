"""Finds and replaces values inside any object: batches and checkpoints are not only pytrees."""

import copy
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, torch.Tensor)


def rewritten(value: Any, select: Callable[[Any], bool], convert: Callable[[Any], Any]) -> Any:
    """Return `value` with what `select` picks converted, once. Only what changes is copied."""
    # The originals are kept so that their ids stay theirs.
    seen: dict[int, tuple[Any, Any]] = {}

    def visit(old: Any) -> Any:
        if id(old) not in seen:
            seen[id(old)] = old, old
            seen[id(old)] = old, convert(old) if select(old) else _rebuilt(old, visit)
        return seen[id(old)][1]

    try:
        return visit(value)
    finally:
        # `visit` is in a cycle with itself, and must not keep tensors alive.
        seen.clear()


def _rebuilt(old: Any, visit: Callable[[Any], Any]) -> Any:
    if isinstance(old, dict):
        pairs = [(visit(key), visit(item)) for key, item in old.items()]
        if all(
            k is key and v is item for (k, v), (key, item) in zip(pairs, old.items(), strict=True)
        ):
            return old
        new = copy.copy(old)
        new.clear()
        for key, item in pairs:
            new[key] = item
        return new
    if isinstance(old, list | tuple | set | frozenset):
        items = [*map(visit, old)]
        if all(a is b for a, b in zip(items, old, strict=True)):
            return old
        return getattr(old, "_make", type(old))(items)
    if isinstance(old, _OPAQUE) or not isinstance(fields := getattr(old, "__dict__", None), dict):
        return old
    changed = {name: new for name, field in fields.items() if (new := visit(field)) is not field}
    if not changed:
        return old
    new = copy.copy(old)
    vars(new).update(changed)
    return new


def moved(value: Any, device: torch.device) -> Any:
    """Return `value` with its tensors on `device`. A packed sequence knows which of them stay."""
    movable = torch.Tensor, PackedSequence
    return rewritten(value, lambda each: isinstance(each, movable), lambda each: each.to(device))
