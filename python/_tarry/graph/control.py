"""Nodes that take graphs. Each graph arrives as a function of its inputs that returns a list.

The last argument of each ends with the tensors that its graphs have as constants.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Body = Callable[[list[Any]], list[Any]]


def cond(predicate: Any, yes: Body, no: Body, operands: Sequence[Any]) -> list[Any]:
    return (yes if predicate else no)(list(operands))


def _copied(values: Sequence[Any]) -> list[Any]:
    return [each.clone() if isinstance(each, torch.Tensor) else each for each in values]


def _stacked(steps: Sequence[Sequence[Any]]) -> list[Any]:
    return [None if each[0] is None else torch.stack(each) for each in zip(*steps, strict=True)]


def while_loop(test: Body, body: Body, carried: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    state, has_run = list(carried), False
    while test([*state, *others])[0]:
        state, has_run = body([*state, *others]), True
    return state if has_run else _copied(state)


def scan(
    body: Body, first: Sequence[Any], sequences: Sequence[torch.Tensor], others: Sequence[Any]
) -> list[Any]:
    state, steps = list(first), []
    for items in zip(*(each.unbind() for each in sequences), strict=True):
        results = body([*state, *items, *others])
        state = results[: len(state)]
        steps.append(results[len(state) :])
    if not steps:
        raise RuntimeError("scan and map need at least one step, and their sequences are empty")
    return [*state, *_stacked(steps)]


def map(body: Body, sequences: Sequence[torch.Tensor], others: Sequence[Any]) -> list[Any]:
    return scan(body, [], sequences, others)


def autocast(dtype: torch.dtype | None, enabled: bool, body: Body, *operands: Any) -> list[Any]:
    """Only exported programs have this node, so the device has its name."""
    with (
        torch.autocast("xla", dtype, enabled, cache_enabled=False),
        torch.autocast("cpu", dtype, enabled, cache_enabled=False),
    ):
        return body(list(operands))
