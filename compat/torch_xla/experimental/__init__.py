"""Eager mode."""

import contextlib
from collections.abc import Iterator

from tarry import eager_mode
from tarry._compat import C

__all__ = ["eager_mode", "eager_mode_context", "is_eager_mode"]


def is_eager_mode() -> bool:
    return C.is_eager() and not C.in_region()


@contextlib.contextmanager
def eager_mode_context(enable: bool) -> Iterator[None]:
    before = C.is_eager()
    eager_mode(enable)
    try:
        yield
    finally:
        eager_mode(before)
