"""``xmp``: `launch` under its older name, and helpers for the processes."""

import errno
import itertools
import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from torch_xla import _top_level, runtime

R = TypeVar("R")
_POLL_SECONDS = 0.02


def spawn(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Call `fn` for each device, or with ``nprocs=1`` here. As in PyTorch/XLA, it always waits."""
    if nprocs not in (None, 1):
        raise ValueError(
            f"nprocs is {nprocs!r}, but must be 1, or None for every device. "
            "CPU_NUM_DEVICES sets how many the CPU has."
        )
    _top_level.launch(fn, args, start_method, debug_single_process=nprocs == 1)


class MpModelWrapper:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def to(self, device: torch.device | str) -> torch.nn.Module:
        return self._model.to(device)


class MpSerialExecutor:
    """Runs functions in one of a machine's replicas at a time."""

    # Each spawned process makes its own copy of a global executor, in the same order.
    _numbers = itertools.count()

    def __init__(self) -> None:
        self._number = next(self._numbers)

    def run(self, fn: Callable[[], R]) -> R:
        # The lock is a name in Linux's abstract namespace, which a process gives up by dying too.
        launcher = os.getppid() if runtime.process_count() > 1 else os.getpid()
        with socket.socket(socket.AF_UNIX) as lock:
            while True:
                try:
                    lock.bind(f"\0torch_xla-{launcher}-{self._number}")
                    break
                except OSError as error:
                    if error.errno != errno.EADDRINUSE:
                        raise
                    time.sleep(_POLL_SECONDS)
            return fn()
