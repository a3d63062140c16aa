"""Functions that wait for the end of the step, when reading a tensor costs no extra program."""

import atexit
import collections
import functools
import os
import queue
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch

from _tarry.torch_internals.frames import hidden_from_dynamo
from tarry._device.nested import rewritten

_MAX_QUEUED = 100

waiting: collections.deque[tuple[Callable[..., object], tuple[Any, ...], bool]] = (
    collections.deque()
)


@hidden_from_dynamo
def add_step_closure(
    closure: Callable[..., object], args: Iterable[Any] = (), run_async: bool = False
) -> None:
    """Call ``closure(*args)`` once, when the step ends.

    With `run_async`, a background thread calls it, with host copies of the tensors in `args`.
    """
    if not callable(closure):
        raise TypeError(f"A step closure must be callable, but got {type(closure).__name__}")
    waiting.append((closure, tuple(args), run_async))


class _Background:
    def __init__(self) -> None:
        self._queue: queue.Queue[Callable[[], object]] = queue.Queue(_MAX_QUEUED)
        self._error: BaseException | None = None
        self._process = os.getpid()
        threading.Thread(target=self._work, name="tarry-closures", daemon=True).start()
        atexit.register(self._finish)

    def submit(self, call: Callable[[], object]) -> None:
        if (error := self._error) is not None:
            self._queue.join()
            self._error = None
            raise RuntimeError(
                "Cannot run asynchronous closure due to previously raised exception"
            ) from error
        self._queue.put(call)

    def wait(self) -> None:
        self._queue.join()

    def _work(self) -> None:
        while True:
            call = self._queue.get()
            try:
                if self._error is None:
                    call()
            except BaseException as error:
                self._error = error
            del call
            self._queue.task_done()

    def _finish(self) -> None:
        if os.getpid() == self._process:
            self.wait()
            if self._error is not None:
                traceback.print_exception(self._error)


background = functools.cache(_Background)


def _is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "xla"


def run() -> None:
    # Those that a closure adds belong to the next step.
    due = [waiting.popleft() for _ in range(len(waiting))]
    for closure, args, run_async in due:
        if run_async:
            # A read from another thread would cut the next step's graph at some random op.
            copies = rewritten(args, _is_on_device, lambda tensor: tensor.detach().cpu())
            background().submit(functools.partial(closure, *copies))
    for closure, args, run_async in due:
        if not run_async:
            closure(*args)
