"""Named scopes, which `torch.profiler` shows beside Tarry's programs and kernels."""

import functools
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

import torch

from tarry._compat import sync_because
from torch_xla._unsupported import absent_names

P = ParamSpec("P")
R = TypeVar("R")

__getattr__ = absent_names(__name__, "trace trace_detached")

_step = threading.local()
_running: list[torch.profiler.profile] = []


def set_tracer_marked_step(value: bool) -> None:
    _step.is_marked = value


def get_tracer_marked_step() -> bool:
    """Whether a `StepTrace` has ended the step, so that the loader need not."""
    return getattr(_step, "is_marked", False)


class Trace:
    def __init__(self, name: str, **kwargs: Any) -> None:
        self.name = name
        self._open: list[torch.profiler.record_function] = []

    def __enter__(self) -> Self:
        if not torch.compiler.is_compiling():
            self._open.append(torch.profiler.record_function(self.name).__enter__())
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._open:
            self._open.pop().__exit__(*exception)


class StepTrace(Trace):
    """A scope whose end is the end of a step."""

    def __exit__(self, *exception: Any) -> None:
        try:
            set_tracer_marked_step(True)
            sync_because("torch_xla.sync when exiting a profiler StepTrace region")
        finally:
            super().__exit__(*exception)


def trace_me(scope: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def traced(*args: P.args, **kwargs: P.kwargs) -> R:
            with Trace(scope):
                return function(*args, **kwargs)

        return traced

    return decorate


def start_server(port: int, only_on_master: bool = True) -> object:
    """Training scripts call this whether or not anyone will connect, so it only warns."""
    warnings.warn(
        f"Tarry has no profiler server, so nothing listens on port {port}. Use start_trace.",
        stacklevel=2,
    )
    return object()


def start_trace(log_dir: str | os.PathLike[str]) -> None:
    """Profile until `stop_trace`, which writes a ``.pt.trace.json`` file into `log_dir`."""
    if _running:
        raise RuntimeError("A trace has already been started")
    os.makedirs(log_dir, exist_ok=True)
    profile = torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU],
        on_trace_ready=torch.profiler.tensorboard_trace_handler(os.fspath(log_dir)),
    )
    profile.start()
    _running.append(profile)


def stop_trace() -> None:
    if not _running:
        raise RuntimeError("No trace has been started")
    _running.pop().stop()
