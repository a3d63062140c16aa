"""Loops whose lengths are values. The host reads those, which runs what is pending."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def _next_values(result: Any, count: int) -> tuple[Any, ...]:
    values = tuple(result) if isinstance(result, tuple | list) else (result,)
    if len(values) != count:
        raise ValueError(f"The loop carries {count} values, but its body returned {len(values)}")
    return values


def while_loop(
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Any],
    carried_inputs: Sequence[Any],
    additional_inputs: Sequence[Any] | None = None,
) -> tuple[Any, ...]:
    values, others = tuple(carried_inputs), tuple(additional_inputs or ())
    while cond_fn(*values, *others):
        values = _next_values(body_fn(*values, *others), len(values))
    return values


def fori_loop(
    lower: Any, upper: Any, body_fun: Callable[..., Any], *input_value: Any
) -> tuple[Any, ...]:
    """Apply `body_fun` ``upper - lower`` times. Return the count that is left, and the values."""
    count = torch.as_tensor(upper - lower)
    for _ in range(int(count)):
        input_value = _next_values(body_fun(*input_value), len(input_value))
    return count.clamp(max=0), *input_value
