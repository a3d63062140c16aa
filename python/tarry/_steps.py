"""Where one step's graph ends."""

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tarry._native import C
from tarry._observers import everyone

_syncs = 0
# How many syncs there had been when each optimizer last stepped.
_syncs_at_step: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()


def device() -> torch.device:
    """Return the lazy device, ``xla:0``."""
    return torch.device("xla", 0)


def sync(wait: bool = False) -> None:
    """Run everything that is pending, as one program.

    Calling this is optional: reading a value or stepping an optimizer does it too. With `wait`,
    the work is finished on return. The CPU engine finishes it either way.
    """
    global _syncs
    _syncs += 1
    C.count("MarkStep")
    C.sync()
    everyone.ended_step()


def eager_mode(enable: bool) -> None:
    """Run each op as it is called, or stop doing so. Compiled regions stay whole."""
    if enable:
        C.sync()
    C.set_eager(bool(enable))


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    # A program that has synced since this optimizer last stepped marks its own steps.
    marks_its_own = _syncs_at_step.get(optimizer, 0) != _syncs
    _syncs_at_step[optimizer] = _syncs
    devices = (p.device.type for group in optimizer.param_groups for p in group["params"])
    if not marks_its_own and "xla" in devices and not C.in_region():
        C.end_optimizer_step()
        everyone.ended_step()


def end_steps_at_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)
