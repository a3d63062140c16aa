"""Where compiled code is kept between processes."""

import os

from tarry import _environment
from tarry._native import C
from tarry._version import VERSION


def use(folder: str | os.PathLike[str], read_only: bool = False) -> None:
    C.set_cache(os.fsencode(os.path.abspath(os.path.expanduser(folder))), VERSION, read_only)


def use_the_environments() -> None:
    base = _environment.text("XDG_CACHE_HOME") or "~/.cache"
    folder = _environment.text("XLA_PERSISTENT_CACHE_PATH") or _environment.text("TARRY_CACHE_DIR")
    use(folder or os.path.join(base, "tarry"), _environment.flag("XLA_PERSISTENT_CACHE_READ_ONLY"))
