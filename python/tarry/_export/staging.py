"""Replaces a folder so that a process that is killed at any point loses nothing.

The new folder is written within a hidden staging folder beside its target:

    lock   a file that the writer keeps locked, so a lock that can be taken means a dead writer
    new    the folder being written, and after an exchange the one that it replaced
    old    the earlier folder, on a file system that cannot exchange two in one step

Whoever next replaces the target clears the staging folders of dead writers.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

_LOCK, _NEW, _OLD = "lock", "new", "old"


def _prefix(target: Path) -> str:
    # The name is cut to fit the file system, so its checksum tells long names apart.
    return f".{target.name[:32]}.tarry-{zlib.crc32(os.fsencode(target.name)):08x}-"


def _stages(target: Path) -> list[Path]:
    pattern = re.compile(re.escape(_prefix(target)) + "[0-9a-f]{12}")
    try:
        named = [path for path in target.parent.iterdir() if pattern.fullmatch(path.name)]
    except OSError:
        return []
    return [path for path in named if not path.is_symlink()]


def _is_between_renames(stage: Path) -> bool:
    return (stage / _OLD).is_dir() and (stage / _NEW).is_dir()


def current(target: Path) -> Path:
    """Return where the folder is: in its place, unless a writer stopped after moving it aside."""
    if target.exists():
        return target
    return next((stage / _OLD for stage in _stages(target) if _is_between_renames(stage)), target)


def _clear(stage: Path, target: Path) -> None:
    """The order lets another process finish the job, wherever this one is killed."""
    if _is_between_renames(stage):
        _rename_if_vacant(stage / _OLD, target)
    with contextlib.suppress(OSError):
        for name in (_NEW, _OLD):
            if (stage / name).exists():
                shutil.rmtree(stage / name)
        (stage / _LOCK).unlink()


def _clear_if_abandoned(stage: Path, target: Path) -> None:
    with contextlib.suppress(OSError):
        if {path.name for path in stage.iterdir()} <= {_LOCK, _NEW, _OLD}:
            with (stage / _LOCK).open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _clear(stage, target)
    _remove_if_empty(stage)


def _remove_if_empty(stage: Path) -> None:
    """This comes after the lock is closed, since NFS keeps a name for a deleted file until then."""
    with contextlib.suppress(OSError):
        stage.rmdir()


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield an empty folder to fill and `commit`. At the end, the staging folder is deleted."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for stage in _stages(target):
        _clear_if_abandoned(stage, target)
    # Until its lock is held, a staging folder looks abandoned, and another writer may clear it.
    while True:
        stage = target.with_name(_prefix(target) + os.urandom(6).hex())
        stage.mkdir()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(_remove_if_empty, stage)
            try:
                lock = cleanup.enter_context((stage / _LOCK).open("xb"))
            except FileNotFoundError:
                continue
            # On a file system without locks, no other writer can take this one either.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if (stage / _LOCK).exists():
                cleanup.callback(_clear, stage, target)
                (stage / _NEW).mkdir()
                yield stage / _NEW
                return


def _rename_if_vacant(source: Path, target: Path) -> bool:
    try:
        source.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _exchange(new: Path, old: Path) -> bool:
    """Swap two folders in one step, if the file system can."""
    here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(here, bytes(new), here, bytes(old), exchange) == 0


def commit(new: Path, target: Path) -> None:
    """Put the folder that `staged` gave in the target's place."""
    if not _rename_if_vacant(new, target) and not _exchange(new, target):
        with contextlib.suppress(FileNotFoundError):
            target.rename(new.with_name(_OLD))
        # If another writer has filled the place meanwhile, its folder counts as the later one.
        _rename_if_vacant(new, target)
    # The rename must reach the disk before the deletion of the earlier folder does.
    with contextlib.suppress(OSError):
        sync(target.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
