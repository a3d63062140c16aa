"""Where one step's graph ends."""

import os
import sys
import threading
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from _tarry import environment
from _tarry.native import C, is_on_device
from _tarry.torch_internals.frames import hidden_from_dynamo
from tarry._device import closures, device_module
from tarry._device.observers import everyone

_process = os.getpid()
_always_wait = environment.flag("XLA_SYNC_WAIT")
# Optimizers are told apart by identity: a class may define equality, and so have no hash.
_failures_at_step = WeakIdKeyDictionary()


class _Syncs(threading.local):
    """Each thread has its own tape, so one thread's sync ends no step of another's."""

    def __init__(self) -> None:
        self.count = 0
        # What `count` was when each optimizer last stepped on this thread.
        self.count_at_step = WeakIdKeyDictionary()
        # Why the one that is under way was called.
        self.reason: str | None = None


_syncs = _Syncs()


def device(index: int | None = None) -> torch.device:
    """Return the lazy device with this index, or the current one."""
    return torch.device("xla", device_module.index_of(index))


def resolved(name: torch.device | str) -> torch.device:
    """Return the device with its index, which would otherwise depend on the thread."""
    given = torch.device(name)
    return device(given.index) if given.type == "xla" else given


@hidden_from_dynamo
def sync(wait: bool = False) -> None:
    """Run everything that is pending, as one program for each device.

    Calling this is optional: reading a value or stepping an optimizer does it too. Where execution
    is asynchronous it returns once the program is queued, or with `wait` once it has finished.
    """
    sync_because(None, wait)


@hidden_from_dynamo
def sync_because(reason: str | None, wait: bool = False) -> None:
    _syncs.count += 1
    C.count("MarkStep")
    _syncs.reason = reason
    try:
        C.sync()
    finally:
        _syncs.reason = None
    if wait or _always_wait:
        C.wait()
    end_step()


def reason_for_sync() -> str | None:
    return _syncs.reason


def end_step() -> None:
    everyone.ended_step()
    closures.run()


def finish_queued_work() -> None:
    """Leave no program running at exit, no rank waiting, and no failure unreported."""
    if os.getpid() != _process:
        return
    try:
        C.finish_collectives()
        C.wait()
    except Exception as error:
        print(f"Tarry: a program failed, and nothing read it: {error}", file=sys.stderr)
    C.shut_down()


@hidden_from_dynamo
def eager_mode(enable: bool) -> None:
    """Run each op as it is called, or stop doing so. Compiled regions stay whole."""
    if enable:
        C.sync()
    C.set_eager(bool(enable))


@hidden_from_dynamo
def leave_open_next_step_of(optimizer: torch.optim.Optimizer) -> None:
    _syncs.count_at_step[optimizer] = -1


def _uses_the_device(optimizer: torch.optim.Optimizer) -> bool:
    return any(is_on_device(p) for group in optimizer.param_groups for p in group["params"])


@hidden_from_dynamo
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    # A thread that has synced since this optimizer last stepped marks its own steps.
    marks_its_own = _syncs.count_at_step.get(optimizer, 0) != _syncs.count
    _syncs.count_at_step[optimizer] = _syncs.count
    if not marks_its_own and _uses_the_device(optimizer) and not C.in_region():
        C.end_optimizer_step()
        end_step()


@hidden_from_dynamo
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if optimizer not in _failures_at_step:
        if not _uses_the_device(optimizer):
            return
        _failures_at_step[optimizer] = 0
        optimizer.register_state_dict_pre_hook(_forget_lost_state)
    _forget_lost_state(optimizer)


@hidden_from_dynamo
def _forget_lost_state(optimizer: torch.optim.Optimizer) -> None:
    """State that a failed step was to create does not exist in eager, and is created anew."""
    if _failures_at_step.get(optimizer) != (failures := C.failures()):
        _failures_at_step[optimizer] = failures
        C.forget_lost_state(optimizer.state)


def end_steps_at_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
