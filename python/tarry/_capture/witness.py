"""Runs one call for real, and notes what it does besides recording ops."""

import contextlib
import functools
import random
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from _tarry.native import C
from _tarry.torch_internals import call_state
from _tarry.torch_internals.frames import hidden_from_dynamo
from tarry._capture.optimizers import Step, settings_of


class _Current(threading.local):
    witness: "Witness | None" = None


_current = _Current()


def _host_generators() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return (
        C.host_bytes([torch.get_rng_state()]),
        random.getstate(),
        numpy_state[1].tobytes(),
        numpy_state[2],
    )


class Witness:
    def __init__(self, mode: contextlib.AbstractContextManager[Any] | None) -> None:
        self._mode = mode or contextlib.nullcontext()
        self.recording: C.Recording
        self.modules: dict[int, nn.Module] = {}  # that were called, by id
        self.steps: list[Step] = []
        # Each stepped optimizer's settings at that moment.
        self.settings: list[list[Any]] = []
        self.refusal: str | None = None
        self.first_node = call_state.next_node_number()
        self._step_start = 0

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        generators, caches_casts = _host_generators(), torch.is_autocast_cache_enabled()
        with contextlib.ExitStack() as undo:
            undo.enter_context(nn.modules.module.register_module_forward_pre_hook(self._on_module))
            undo.callback(torch.set_autocast_cache_enabled, caches_casts)
            undo.callback(setattr, _current, "witness", None)
            # A cast that autocast remembers would be missing from the next call's tape.
            torch.set_autocast_cache_enabled(False)
            _current.witness, self.recording = self, C.Recording(False)
            undo.callback(self.recording.stop)
            with self._mode:
                result = function(*args, **kwargs)
        if _host_generators() != generators:
            self.refusal = "it draws random numbers on the CPU"
        return result

    @hidden_from_dynamo
    def _on_module(self, module: nn.Module, _: Any) -> None:
        if _current.witness is self:
            self.modules[id(module)] = module

    def before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if any(each is not None for each in (*args[1:], *kwargs.values())):
            self.refusal = "it gives an optimizer's step a closure"
        elif call_state.has_step_hooks(optimizer):
            self.refusal = "its optimizer has step hooks"
        self.steps.append(Step(optimizer))
        self.settings.append(settings_of(optimizer))
        self._step_start = self.recording.position()

    def after_step(self) -> None:
        self.recording.add_stretch(self._step_start)
        self.steps[-1].find_host_state()


@hidden_from_dynamo
def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if _current.witness is not None:
        _current.witness.before_step(optimizer, args, kwargs)


@hidden_from_dynamo
def _after_step(*_: Any) -> None:
    if _current.witness is not None:
        _current.witness.after_step()


# For good, since PyTorch's table of them must not change while another thread goes through it.
@functools.cache
def listen_to_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
