"""What a call can depend on besides its arguments: PyTorch's modes, and what a module holds."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

# A module's dictionaries that decide what calling it does.
MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


def settings() -> Hashable | None:
    """Return those that change which ops a call records, or None if something must see each op."""
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or forward_ad._current_level >= 0
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    ):
        return None
    devices = []
    for i in range(torch._C._len_torch_function_stack()):
        if not isinstance(mode := torch._C._get_function_stack_at(i), DeviceContext):
            return None
        devices.append(mode.device)
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("xla") and torch.get_autocast_dtype("xla"),
        torch.get_default_dtype(),
        *devices,
    )


def next_node_number() -> int:
    """Autograd numbers each thread's nodes in the order in which they are made."""
    return torch._C._autograd._get_sequence_nr()


def number_of(node: Any) -> int:
    number: int = node._sequence_nr()
    return number


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
