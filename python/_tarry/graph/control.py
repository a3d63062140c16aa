"""Nodes that take graphs. Each graph arrives as a function of its inputs that returns a list."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Body = Callable[[list[Any]], list[Any]]


def cond(predicate: Any, yes: Body, no: Body, operands: Sequence[Any]) -> list[Any]:
    return (yes if predicate else no)(list(operands))


def while_loop(test: Body, body: Body, carried: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    state = list(carried)
    while test([*state, *others])[0]:
        state = body([*state, *others])
    return state


def autocast(dtype: torch.dtype | None, enabled: bool, body: Body, *operands: Any) -> list[Any]:
    with (
        torch.autocast("xla", dtype, enabled, cache_enabled=False),
        torch.autocast("cpu", dtype, enabled, cache_enabled=False),
    ):
        return body(list(operands))
