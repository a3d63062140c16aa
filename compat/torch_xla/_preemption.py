"""Notes a SIGTERM, so that a training loop can save a checkpoint before its machine is taken."""

import signal
import threading
from typing import Any

_has_come = threading.Event()
_previous: list[Any] = []


def watch() -> None:
    if not _previous:
        _previous.append(signal.signal(signal.SIGTERM, lambda *_: _has_come.set()))


def stop_watching() -> None:
    if _previous:
        signal.signal(signal.SIGTERM, _previous.pop())
    _has_come.clear()


def has_come(step: int) -> bool:
    return _has_come.is_set()
