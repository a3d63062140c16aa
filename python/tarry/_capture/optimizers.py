"""The steps of stock optimizers within a captured call.

A step's ops are the same each time, but their scalars are not: Python works those out from the
learning rate and the count of steps. So before each launch the step itself runs again, dry. That
advances its counters, and gives the scalars for its range of the tape. Guards cover all else that
the step reads.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from _tarry.native import C, is_on_device
from _tarry.refusal import Refused
from tarry._device import steps


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _numbers_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    values = (each for group in optimizer.param_groups for each in group.values())
    return [each for each in values if isinstance(each, (float, int, tuple))]


def _without_values(x: Tensor | None) -> Tensor | None:
    if x is None or not is_on_device(x) or x.layout != torch.strided:
        return None
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


class TracedStep:
    """One call of `optimizer.step()`, as it begins."""

    def __init__(self, function: Callable[..., Any], optimizer: torch.optim.Optimizer) -> None:
        self.function, self.optimizer = function, optimizer
        self.is_differentiable = torch.is_grad_enabled()
        gradients = [each.grad for each in _parameters_of(optimizer)]
        self.gradients = [_without_values(each) for each in gradients]
        self.is_on_device = all(
            (real is None) == (ours is None)
            for real, ours in zip(gradients, self.gradients, strict=True)
        )
        self.host_tensors: list[Tensor] = []  # known once it has ended


class _DryRun(NamedTuple):
    numbers: list[Any]
    host_state: bytes  # as the step left it
    changes_host_state: bool
    scalars: C.StepScalars


class ReplayedStep:
    """Refers to the optimizer and its state by their places among a match's objects."""

    def __init__(self, traced: TracedStep, expose: Callable[[Any], int | None]) -> None:
        if traced.is_differentiable or not traced.is_on_device:
            raise Refused("its optimizer is differentiable, or has sparse or CPU gradients")
        if not all(each.is_contiguous() for each in traced.host_tensors):
            raise Refused("its optimizer has a CPU tensor that is not contiguous")
        places = [
            expose(each) for each in (traced.function, traced.optimizer, *traced.host_tensors)
        ]
        if None in places:
            raise Refused("it makes an optimizer")
        self._function, self._optimizer, *self._host_tensors = (each or 0 for each in places)
        self._gradients = traced.gradients
        self._last: _DryRun | None = None

    def settled_host_tensors(self, objects: list[Any]) -> list[Tensor]:
        steps.settle(objects[self._optimizer])
        return [objects[i] for i in self._host_tensors]

    def advance(self, objects: list[Any], tensors: list[Tensor], state: bytes) -> C.StepScalars:
        """Run it dry, unless the last run shows what that would give. `state` is the `tensors`'."""
        optimizer, last, scalars = objects[self._optimizer], self._last, None
        numbers = _numbers_of(optimizer)
        if last is not None and last.numbers == numbers and last.host_state == state:
            if not last.changes_host_state:
                return last.scalars
            scalars = last.scalars.next_adam_step(tensors)
        if scalars is None:
            scalars = self._run_dry(objects[self._function], optimizer)
        after = C.host_bytes(tensors)
        self._last = _DryRun(numbers, after, after != state, scalars)
        return scalars

    def _run_dry(self, step: Callable[..., Any], optimizer: Any) -> C.StepScalars:
        parameters = _parameters_of(optimizer)
        # A signal handler would find no gradients, and its own ops would be recorded.
        with C.Deferral(), torch.no_grad():
            real = C.swap_gradients(parameters, self._gradients)
            recording = C.Recording(True)
            try:
                step(optimizer)
            finally:
                recording.stop()
                C.swap_gradients(parameters, real)
        return recording.scalars()
