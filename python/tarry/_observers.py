"""Hands the device's events to whichever tools are watching. With none, the device makes none."""

import threading

from tarry._native import C

Place = tuple[str, int]


class Observer:
    """`ran` and `met_unlowered` are called with the device locked, and must not use it."""

    def ran(self, run: C.Run) -> None:
        """A program has run or failed. `run` is valid only during this call."""

    def met_unlowered(self, op: str, place: Place) -> None:
        """An op without a lowering was called."""

    def ended_step(self) -> None:
        """There was a sync, an optimizer step or a compiled region."""


class _Everyone(Observer):
    def __init__(self) -> None:
        self.observers: tuple[Observer, ...] = ()
        self._changing = threading.Lock()

    def add(self, observer: Observer) -> None:
        with self._changing:
            self.observers += (observer,)
            C.set_observer(self)

    def remove(self, observer: Observer) -> None:
        with self._changing:
            self.observers = tuple(each for each in self.observers if each is not observer)
            C.set_observer(self if self.observers else None)

    def ran(self, run: C.Run) -> None:
        for observer in self.observers:
            observer.ran(run)

    def met_unlowered(self, op: str, place: Place) -> None:
        for observer in self.observers:
            observer.met_unlowered(op, place)

    def ended_step(self) -> None:
        for observer in self.observers:
            observer.ended_step()


everyone = _Everyone()


def hash_text(value: int) -> str:
    return f"{value:016x}"
