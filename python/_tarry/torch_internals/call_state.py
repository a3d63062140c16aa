"""PyTorch's modes, and its autograd graph, as a captured call sees them."""

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext


def function_modes() -> list[Any]:
    """Return the torch function modes in force, such as that of `torch.set_default_device`."""
    return list(map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack())))


def is_observed() -> bool:
    """Whether a mode, a transform or a hook has to see each op."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or forward_ad._current_level >= 0
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        or not all(isinstance(mode, DeviceContext) for mode in function_modes())
    )


def next_node_number() -> int:
    """Autograd numbers each thread's nodes in the order in which they are made."""
    return torch._C._autograd._get_sequence_nr()


def number_of(node: Any) -> int:
    number: int = node._sequence_nr()
    return number


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base
