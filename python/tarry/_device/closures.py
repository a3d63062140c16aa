"""Functions that wait for the end of the step, when reading a tensor costs no extra program."""

import atexit
import functools
import itertools
import os
import queue
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from _tarry.torch_internals.frames import hidden_from_dynamo
from tarry._device.nested import rewritten

_MAX_QUEUED = 100


class _Closure(NamedTuple):
    function: Callable[..., object]
    args: tuple[Any, ...]
    run_async: bool
    thread: threading.Thread


# In the order in which they were added, by a number that lets one thread alone take each.
waiting: dict[int, _Closure] = {}
_numbers = itertools.count()
_threads_with_steps: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_this_thread = threading.local()


@hidden_from_dynamo
def add_step_closure(
    closure: Callable[..., object], args: Iterable[Any] = (), run_async: bool = False
) -> None:
    """Call ``closure(*args)`` once, when the step ends, so that reading a value splits no program.

    Args:
        closure: The function to call.
        args: Its arguments.
        run_async: Whether a background thread calls it, with host copies of the tensors in `args`.

    Example:
        >>> loss = torch.ones(3, device="xla").sum()
        >>> tarry.add_step_closure(lambda value: print(value.item()), (loss,))
        >>> tarry.sync()
        3.0
    """
    if not callable(closure):
        raise TypeError(f"A step closure must be callable, but got {type(closure).__name__}")
    waiting[next(_numbers)] = _Closure(closure, tuple(args), run_async, threading.current_thread())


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


def _take_due() -> list[_Closure]:
    """A closure waits for its own thread's step, unless that thread takes no steps."""
    here = threading.current_thread()
    due = [
        waiting.pop(number, None)
        for number, (*_, thread) in waiting.copy().items()
        if thread is here or thread not in _threads_with_steps or not thread.is_alive()
    ]
    return [each for each in due if each is not None]


def run() -> None:
    if not hasattr(_this_thread, "takes_steps"):
        _this_thread.takes_steps = True
        _threads_with_steps.add(threading.current_thread())
    if not waiting:
        return
    # Those that a closure adds belong to the next step.
    due = _take_due()
    for closure, args, run_async, _ in due:
        if run_async:
            # A read from another thread would cut the next step's graph at some random op.
            copies = rewritten(args, _is_on_device, lambda tensor: tensor.detach().cpu())
            background().submit(functools.partial(closure, *copies))
    for closure, args, run_async, _ in due:
        if not run_async:
            closure(*args)
