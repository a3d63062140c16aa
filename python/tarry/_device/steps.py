"""Where one step's graph ends."""

import os
import sys
import threading
import weakref
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from _tarry import environment
from _tarry.native import C, is_on_device
from _tarry.torch_internals.frames import hidden_from_dynamo, untraced
from tarry._device import closures, device_module, first_use, plugins, recovery, tiling
from tarry._device.observers import everyone

_process = os.getpid()
_always_wait = environment.flag("XLA_SYNC_WAIT")


class _Syncs(threading.local):
    """Each thread has its own tape, so one thread's sync ends no step of another's."""

    def __init__(self) -> None:
        self.count = 0
        # Why the one that is under way was called.
        self.reason: str | None = None


class _History:
    """What is remembered of an optimizer from its last step."""

    def __init__(self) -> None:
        # Has `count`: how many syncs each thread had made by its own last step of it.
        self.syncs = threading.local()
        self.is_left_open = False  # for its next step alone
        # None until it has stepped on the device.
        self.recovery: recovery.Recovery | None = None


_syncs = _Syncs()
# By the optimizer's id, since a class may define equality, and so have no hash.
_histories: dict[int, _History] = {}


def _history_of(optimizer: torch.optim.Optimizer) -> _History:
    if (history := _histories.get(id(optimizer))) is None:
        history = _histories[id(optimizer)] = _History()
        weakref.finalize(optimizer, _histories.pop, id(optimizer), None)
    return history


def device(index: int | None = None) -> torch.device:
    """Return a lazy device.

    Args:
        index: Which one. By default it is the current one.

    Example:
        >>> tarry.device(0)
        device(type='xla', index=0)
    """
    first_use.ask()
    return torch.device("xla", device_module.index_of(index))


def resolved(name: torch.device | str) -> torch.device:
    """Return the device with its index, which would otherwise depend on the thread."""
    given = torch.device(name)
    return device(given.index) if given.type == "xla" else given


@hidden_from_dynamo
def sync(wait: bool = False) -> None:
    """Run all that this thread has pending, as one program for each device.

    Calling this is optional: reading a value or stepping an optimizer does it too.

    Args:
        wait: Where execution is asynchronous, whether to return only once the program has
            finished, and not once it is queued.

    Example:
        >>> x = torch.ones(2, device="xla") + 1
        >>> tarry.sync(wait=True)
    """
    sync_because(None, wait)


@untraced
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
    """Run each op as it is called, or stop doing so. Compiled regions stay whole.

    Args:
        enable: Whether to run ops at once.

    Example:
        >>> tarry.eager_mode(True)
        >>> x = torch.ones(2, device="xla") + 1
        >>> tarry.eager_mode(False)
    """
    first_use.ask()
    if enable:
        C.sync()
    C.set_eager(bool(enable))


@hidden_from_dynamo
def leave_open_next_step_of(optimizer: torch.optim.Optimizer) -> None:
    _history_of(optimizer).is_left_open = True


def _uses_the_device(optimizer: torch.optim.Optimizer) -> bool:
    return any(is_on_device(p) for group in optimizer.param_groups for p in group["params"])


@untraced
@hidden_from_dynamo
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    history = _history_of(optimizer)
    step = history.recovery and history.recovery.end_step(optimizer)
    tiling.shard_state_of(optimizer)
    # A thread that has synced since this optimizer last stepped marks its own steps. The first
    # step cannot tell, and a wrong guess would have a plugin compile the step twice.
    marks_its_own = getattr(history.syncs, "count", 0) != _syncs.count and not plugins.in_use()
    history.syncs.count = _syncs.count
    is_left_open, history.is_left_open = history.is_left_open, False
    # A bad index must be raised before the code that follows the step, as in eager.
    must_check = step and step.follows_checks and not C.in_full_graph()
    is_left_open |= (marks_its_own or C.in_region()) and not must_check
    if is_left_open or not _uses_the_device(optimizer):
        return
    try:
        C.end_optimizer_step()
    except Exception:
        # An earlier step's error would skip a `zero_grad()` that follows, and these gradients,
        # which have been applied, would count again.
        if step and not step.was_skipped:
            optimizer.zero_grad()
        raise
    if not C.in_region():
        end_step()


@untraced
@hidden_from_dynamo
def _before_step(
    optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    if (history := _history_of(optimizer)).recovery is None:
        if not _uses_the_device(optimizer):
            return
        history.recovery = recovery.Recovery(optimizer)
        optimizer.register_state_dict_pre_hook(settle)
    # The first of the arguments is the optimizer.
    history.recovery.begin_step(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))


@hidden_from_dynamo
def settle(optimizer: torch.optim.Optimizer) -> None:
    """Make its counts final, for code that is about to read or advance them outside `step()`."""
    if (known := _history_of(optimizer).recovery) is not None:
        known.settle()


def end_steps_at_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    C.on_failure(recovery.take_back_skipped_steps)
