"""Checkpoints of version 0.1.0 may hold a loader or a function, by a module that has moved."""

import sys

from tarry._debug import dumps, explain
from tarry._device import closures, device_module, loader, steps
from tarry._distributed import launch


def keep_old_names() -> None:
    for module in (closures, device_module, dumps, explain, launch, loader, steps):
        sys.modules[f"tarry._{module.__name__.rpartition('.')[2]}"] = module
