"""Ends each cell of IPython and Jupyter with a sync, so that an error is its own cell's."""

import functools
from collections.abc import Iterator
from typing import Any

from _tarry.native import C
from tarry._device import device_module
from tarry._integrations.fitting import Change, amended, integrate


def _end_cell(shell: Any, result: Any) -> None:
    # A sync raises one error, and each queued program may have one, as may the pending ops.
    for _ in range(C.MAX_QUEUED + 1):
        try:
            return device_module.synchronize()
        except Exception as error:
            shell.showtraceback()
            shell.last_execution_succeeded = False
            # Jupyter reads this afterwards, and stops a notebook that runs all its cells.
            if result is not None and result.success:
                result.error_in_exec = error


def _watch(shell: Any) -> None:
    shell.events.register("post_run_cell", functools.partial(_end_cell, shell))


def _shells(module: Any) -> Iterator[Change]:
    yield amended(module.InteractiveShell, "init_events", lambda _, shell: _watch(shell))
    if module.InteractiveShell.initialized():
        _watch(module.InteractiveShell.instance())


def install() -> None:
    integrate("IPython.core.interactiveshell", _shells)
