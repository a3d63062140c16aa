"""A loop over the first dimension. Each iteration is traced, and on PJRT one is compiled."""

from collections.abc import Callable
from typing import Any

import torch

from tarry._compat import pytree
from torch_xla.experimental._iterations import Iterations


def _copied(tree: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, tree)


def _stacked(*steps: torch.Tensor | None) -> torch.Tensor | None:
    return None if steps[0] is None else torch.stack(steps)  # type: ignore[arg-type]


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    partition_fn: object = None,
    is_fn_pure: bool = False,
) -> tuple[Any, Any]:
    """Call ``carry, y = fn(carry, x)`` for each `x`, and return the last carry and all `y`."""
    leaves, structure = pytree.tree_flatten(xs)
    lengths = {len(leaf) for leaf in leaves if leaf is not None}
    if len(lengths) != 1 or lengths == {0}:
        raise ValueError(
            f"The tensors of xs must have one positive length, but have {sorted(lengths)}"
        )
    (length,) = lengths
    columns = [[None] * length if leaf is None else leaf.unbind() for leaf in leaves]
    carry, ys, iterations = init, [], Iterations()
    for x in zip(*columns, strict=True):
        iterations.mark(carry)
        # Copies, because `fn` may write its arguments, and these may be `init` or an earlier `y`.
        carry, y = fn(*_copied((carry, pytree.tree_unflatten(x, structure))))
        ys.append(y)
    iterations.mark(carry)
    return carry, pytree.tree_map(_stacked, *ys)
