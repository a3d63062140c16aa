"""Where debugging output goes, and the frames that it quotes."""

import contextlib
import os
import sys
import traceback
import warnings

from _tarry.folders import TARRY_FOLDERS

_STREAMS = ("STDOUT", "STDERR")


class Log:
    """Appends to a file, or to the stream that STDOUT or STDERR names."""

    def __init__(self, path: str) -> None:
        self._path = path.upper() if path.upper() in _STREAMS else os.path.abspath(path)
        self._warned = False

    def write(self, text: str, suffix: str = "") -> None:
        try:
            if self._path in _STREAMS:
                print(text, end="", file=getattr(sys, self._path.lower()), flush=True)
                return
            with open(
                self._path + suffix, "a", encoding="utf-8", errors="backslashreplace"
            ) as file:
                file.write(text)
        except OSError as error:
            self._warn(f"Tarry cannot write to {self._path}, and goes on without it: {error}")

    def _warn(self, message: str) -> None:
        if self._warned:
            return
        self._warned = True
        # Even where warnings are errors, a log must not stop training.
        with contextlib.suppress(UserWarning):
            warnings.warn(message, stacklevel=1)
            return
        print(message, file=sys.stderr)


def python_frames() -> list[str]:
    """Return the calling frames outside Tarry, innermost first, like ``train (train.py:12)``."""
    return [
        f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{line})"
        for frame, line in traceback.walk_stack(sys._getframe())
        if not frame.f_code.co_filename.startswith(TARRY_FOLDERS)
    ]
