"""Optimizer steps within a captured call.

A step's ops are the same each time, but their scalars are not: Python works those out from the
learning rate and the count of steps. So before each launch the step itself runs again, dry. That
advances its counters, and gives the scalars for its stretch of the tape.
"""

import gc
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from _tarry.native import C

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)


def settings_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [
        [each.tolist() if _is_on_host(each) else _plain(each) for each in group.values()]
        for group in optimizer.param_groups
    ]


def _is_on_host(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu


def _plain(value: Any) -> Any:
    return id(value) if isinstance(value, list | torch.Tensor) else value


def schedulers_of(optimizer: torch.optim.Optimizer) -> list[LRScheduler]:
    """An optimizer does not know them. This searches the heap, so it is done once."""
    return [
        each
        for each in gc.get_objects()
        if issubclass(type(each), LRScheduler) and vars(each).get("optimizer") is optimizer
    ]


class Step:
    """One call of `optimizer.step()`."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._parameters = [p for group in optimizer.param_groups for p in group["params"]]
        # These have no values, and so take no memory.
        self._gradients = [None if p.grad is None else _like(p.grad) for p in self._parameters]
        # The last dry run, with the settings that it had and the counters that it left.
        self._last: tuple[list[Any], bytes, C.Recording] | None = None
        self._stepped: list[torch.Tensor] = []
        self._counters: list[torch.Tensor] = []
        self._numbers: list[tuple[dict[str, Any], str]] = []

    def find_host_state(self) -> None:
        """Call this once the step has run, and so has made its state."""
        self._counters, self._numbers = [], []
        for state in self.optimizer.state.values():
            for name, each in state.items():
                if _is_on_host(each):
                    self._counters.append(each)
                elif not isinstance(each, torch.Tensor) and each is not None:
                    self._numbers.append((state, name))
        pairs = zip(self._parameters, self._gradients, strict=True)
        counts = (self.optimizer.state.get(p, {}).get("step") for p, g in pairs if g is not None)
        self._stepped = [each for each in counts if _is_on_host(each)]

    def host_state(self) -> tuple[bytes, list[Any]]:
        return C.host_bytes(self._counters), [state[name] for state, name in self._numbers]

    def restore(self, host_state: tuple[bytes, list[Any]]) -> None:
        C.set_host_bytes(self._counters, host_state[0])
        for (state, name), value in zip(self._numbers, host_state[1], strict=True):
            state[name] = value

    def rehearse(self) -> C.Recording:
        """Run it dry, unless the last run shows what that would give."""
        kind = type(self.optimizer)
        settings = settings_of(self.optimizer)
        if self._last is not None and self._last[:2] == (settings, C.host_bytes(self._counters)):
            recording = self._last[2]
            if kind is torch.optim.SGD or (
                kind in _ADAMS and recording.advance_adam(self._stepped)
            ):
                self._last = settings, C.host_bytes(self._counters), recording
                return recording
        real = C.swap_gradients(self._parameters, self._gradients)
        recording = C.Recording(True)
        try:
            # Within the wrapper that calls the hooks.
            type(self.optimizer).step.__wrapped__(self.optimizer)  # type: ignore[attr-defined]
        finally:
            recording.stop()
            C.swap_gradients(self._parameters, real)
        self._last = settings, C.host_bytes(self._counters), recording
        return recording


def _like(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
