"""Ends each cell of IPython and Jupyter with a sync, so that an error is its own cell's."""

import functools
from collections.abc import Iterator
from typing import Any

from tarry._device import device_module
from tarry._integrations.fitting import Change, amended, integrate

# A sync raises one error, and the four queued programs and the pending one may each have one.
_MOST_ERRORS = 5


def _end_cell(shell: Any, result: Any) -> None:
    for _ in range(_MOST_ERRORS):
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
