"""Hands the device's events to whichever tools are watching. With none, the device makes none."""

import threading

from _tarry.native import C
from _tarry.torch_internals.frames import hidden_from_dynamo, untraced

# A file and a line. If they are a library's, the user's that called it may follow. Last comes
# whether the op is in that line's backward pass.
Place = tuple[str, int, tuple[str, int] | None, bool]


class Observer:
    """`ran` and `met_unlowered` are called with the device locked, and must not use it."""

    # If not, `ran` may come as soon as the program is queued.
    wants_times = False

    def ran(self, run: C.Run) -> None:
        """A program has run or failed. `run` is valid only during this call."""

    def met_unlowered(self, op: str, place: Place) -> None:
        """An op without a lowering was called."""

    def ran_python(self, function: str, reason: str) -> None:
        """A call of a captured function could not be replayed."""

    def generated_without_replays(self, function: str, reason: str, can_be_helped: bool) -> None:
        """A call of Transformers' `generate` or `generate_batch` took its ordinary path."""

    def ended_step(self) -> None:
        """There was a sync, an optimizer step or a compiled region."""


class _Everyone(Observer):
    def __init__(self) -> None:
        self.observers: tuple[Observer, ...] = ()
        self._changing = threading.Lock()

    def add(self, observer: Observer) -> None:
        with self._changing:
            self._become((*self.observers, observer))

    def remove(self, observer: Observer) -> None:
        with self._changing:
            self._become(tuple(each for each in self.observers if each is not observer))

    def _become(self, observers: tuple[Observer, ...]) -> None:
        self.observers = observers
        self.wants_times = any(observer.wants_times for observer in observers)
        C.set_observer(self if observers else None)

    @untraced
    @hidden_from_dynamo
    def ran(self, run: C.Run) -> None:
        for observer in self.observers:
            observer.ran(run)

    @untraced
    @hidden_from_dynamo
    def met_unlowered(self, op: str, place: Place) -> None:
        for observer in self.observers:
            observer.met_unlowered(op, place)

    def ran_python(self, function: str, reason: str) -> None:
        for observer in self.observers:
            observer.ran_python(function, reason)

    def generated_without_replays(self, function: str, reason: str, can_be_helped: bool) -> None:
        for observer in self.observers:
            observer.generated_without_replays(function, reason, can_be_helped)

    def ended_step(self) -> None:
        for observer in self.observers:
            observer.ended_step()


everyone = _Everyone()


def hash_text(value: int) -> str:
    return f"{value:016x}"
