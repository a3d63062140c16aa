"""How reports write lines of source, times and sizes."""

import os
import re

from tarry._device.observers import Place

_PACKAGES = re.compile(r".*/(?:site|dist)-packages/")


def is_the_users(place: Place) -> bool:
    return not _PACKAGES.match(place[0])


def _line(file: str, line: int) -> str:
    return f"{_PACKAGES.sub('', file) if _PACKAGES.match(file) else os.path.basename(file)}:{line}"


def short(place: Place) -> str:
    """Like ``train.py:12``, or ``transformers/cache_utils.py:90 from train.py:12``."""
    file, line, caller, is_backward = place
    return (
        "backward of " * is_backward
        + _line(file, line)
        + (f" from {_line(*caller)}" if caller else "")
    )


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms" if seconds < 0.01 else f"{seconds * 1e3:,.1f} ms"


def size(count: float) -> str:
    for unit in ("B", "KB", "MB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GB"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
