"""Where compiled code is kept between processes."""

import os

from _tarry import environment
from _tarry.native import C
from _tarry.version import VERSION


def use(folder: str | os.PathLike[str], read_only: bool = False) -> None:
    C.set_cache(os.fsencode(os.path.abspath(os.path.expanduser(folder))), VERSION, read_only)


def the_environments() -> tuple[str, bool]:
    """Return the folder, and whether it is only to be read."""
    base = environment.text("XDG_CACHE_HOME") or "~/.cache"
    folder = environment.text("XLA_PERSISTENT_CACHE_PATH") or environment.text("TARRY_CACHE_DIR")
    return folder or os.path.join(base, "tarry"), environment.flag("XLA_PERSISTENT_CACHE_READ_ONLY")


def use_the_environments() -> None:
    use(*the_environments())
