"""Optimizers that skip a step where `found_inf` is not zero, without reading it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Closure = Callable[[], Any] | None


def _skips(found_inf: Tensor) -> Tensor:
    if found_inf.numel() != 1:
        raise ValueError(f"found_inf must be a scalar, but has shape {[*found_inf.shape]}")
    return found_inf.reshape(()) != 0


def _loss(closure: Closure) -> Any:
    with torch.enable_grad():
        return closure() if closure is not None else None


def _without_hooks(step: Any) -> Any:
    """The subclass's own `step` has run the optimizer's hooks."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step


class SGD(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure: Closure = None, found_inf: Tensor | None = None) -> Any:
        loss = _loss(closure)
        skips = torch.tensor(False) if found_inf is None else _skips(found_inf)
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group, skips)
        return loss

    def _update(self, parameter: Tensor, change: Tensor, group: Any, skips: Tensor) -> None:
        if group["maximize"]:
            change = -change
        if group["weight_decay"]:
            change = change.add(parameter, alpha=group["weight_decay"])
        if momentum := group["momentum"]:
            state = self.state[parameter]
            if state.get("momentum_buffer") is None:
                state.update(momentum_buffer=torch.zeros_like(change), step=change.new_zeros(()))
            old = state["momentum_buffer"]
            new = (old * momentum).add(change, alpha=1 - group["dampening"])
            if "step" in state:
                # The first step that is not skipped takes the gradient as it is.
                new = torch.where(state["step"] == 0, change, new)
                state["step"] += ~skips
            old.copy_(torch.where(skips, old, new))
            change = change.add(new, alpha=momentum) if group["nesterov"] else new
        parameter.copy_(torch.where(skips, parameter, parameter.add(change, alpha=-group["lr"])))


class Adam(torch.optim.Adam):
    def step(self, closure: Closure = None, found_inf: Tensor | None = None) -> Any:
        return _adam_step(self, closure, found_inf)


class AdamW(torch.optim.AdamW):
    def step(self, closure: Closure = None, found_inf: Tensor | None = None) -> Any:
        return _adam_step(self, closure, found_inf)


def _adam_step(optimizer: torch.optim.Adam, closure: Closure, found_inf: Tensor | None) -> Any:
    """Take PyTorch's step, and then choose between the old values and the new."""
    step = _without_hooks(torch.optim.Adam.step)
    if found_inf is None:
        return step(optimizer, closure)
    skips, loss = _skips(found_inf), _loss(closure)
    before = {}
    for group in optimizer.param_groups:
        # The count of steps now depends on values, so it lives on the device.
        group["capturable"] = True
        for parameter in (each for each in group["params"] if each.grad is not None):
            state = optimizer.state[parameter]
            if "step" in state:
                state["step"] = state["step"].to(parameter.device)
            old_state = {name: value.clone() for name, value in state.items()}
            before[parameter] = parameter.detach().clone(), old_state
    step(optimizer)
    for parameter, (old, old_state) in before.items():
        parameter.detach().copy_(torch.where(skips, old, parameter.detach()))
        for name, value in optimizer.state[parameter].items():
            value.copy_(torch.where(skips, old_state.get(name, 0), value))
    return loss
