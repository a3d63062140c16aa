"""Gradient checkpointing that the compiler does not undo."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from tarry._compat import pytree


def opaque(tensor: torch.Tensor) -> torch.Tensor:
    """Return an equal tensor. Numbers are run-time inputs, so the compiler cannot tell."""
    if tensor.is_complex():
        return torch.view_as_complex(opaque(torch.view_as_real(tensor.resolve_conj())))
    return tensor * (True if tensor.dtype == torch.bool else 1)


def checkpoint(
    function: Callable[..., Any], *args: Any, use_reentrant: bool = True, **kwargs: Any
) -> Any:
    """PyTorch's `checkpoint`. Otherwise the recomputation would be merged with the forward pass."""

    def apart(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only(torch.Tensor, opaque, (args, kwargs))
        return function(*args, **kwargs)

    return torch.utils.checkpoint.checkpoint(apart, *args, use_reentrant=use_reentrant, **kwargs)
