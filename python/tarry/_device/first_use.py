"""Where CUDA is usable, the device is installed only once the program asks for it."""

import threading
from collections.abc import Callable

import torch

from _tarry.native import C
from _tarry.torch_internals import beside_cuda

_lock = threading.RLock()
_install: Callable[[], None] | None = None
_is_installing = False


def ask() -> None:
    """Install the device, if that is still to be done."""
    global _install, _is_installing
    if _install is None:
        return
    with _lock:
        if _install is None or _is_installing:
            return
        _is_installing = True
        try:
            _install()
            _install = None
        finally:
            _is_installing = False


def _note_location(_storage: object, location: str) -> None:
    if location.startswith("xla"):
        ask()


def defer(install: Callable[[], None]) -> None:
    global _install
    _install = install
    C.call_at_first_use(ask)
    # `torch.load` tries this before PyTorch's own ways, since its number is lower.
    torch.serialization.register_package(1, lambda _: None, _note_location)
    beside_cuda.call_at_first_use(ask)
