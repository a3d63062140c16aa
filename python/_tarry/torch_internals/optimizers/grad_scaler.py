"""Leaves a GradScaler as eager would after an error, which comes only once it has unscaled."""

from typing import Any

import torch
from torch.amp import GradScaler

from _tarry.native import C, is_on_device
from _tarry.torch_internals.frames import untraced
from _tarry.torch_internals.patching import patch


@untraced
def _forget_lost_state(scaler: GradScaler) -> None:
    if C.holds_a_lost_tensor([scaler._scale, scaler._growth_tracker]):
        scaler._scale = scaler._growth_tracker = None
    if C.holds_a_lost_tensor(scaler._per_optimizer_states):
        scaler._per_optimizer_states.clear()


@patch("torch.amp.grad_scaler", "GradScaler.scale")
def scalers_forget_lost_state(original: Any, self: GradScaler, outputs: Any) -> Any:
    """In eager, the iteration that failed would not have reached the scaler."""
    if not torch.compiler.is_compiling() and self.is_enabled():
        _forget_lost_state(self)
    return original(self, outputs)


@patch("torch.amp.grad_scaler", "GradScaler.step")
def scalers_end_a_failed_step(
    original: Any, self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """The next step would not unscale its gradients, or would divide by the scale twice."""
    try:
        return original(self, optimizer, *args, **kwargs)
    except Exception:
        if self.is_enabled() and self._scale is not None and is_on_device(self._scale):
            self._per_optimizer_states.clear()
            for name in ("grad_scale", "found_inf"):
                vars(optimizer).pop(name, None)
        raise


PATCHES = scalers_forget_lost_state, scalers_end_a_failed_step
