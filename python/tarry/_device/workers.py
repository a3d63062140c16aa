"""How `multiprocessing` sends the device's tensors: by value, since their memory is not shared."""

import ctypes
import warnings
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage

from _tarry.native import is_on_device


def _rebuild(data: bytes, device: torch.device) -> torch.UntypedStorage:
    """Unpickling this imports Tarry in a worker that has not."""
    storage = torch.UntypedStorage(len(data))
    ctypes.memmove(storage.data_ptr(), data, len(data))
    try:
        return storage.to(device=device)  # type: ignore[no-any-return]
    except RuntimeError as error:
        # A pool's worker would die of an error here, and its caller would wait for ever.
        warnings.warn(f"A tensor from another process stays on the CPU: {error}", stacklevel=1)
        return storage


def _reduce(storage: torch.UntypedStorage) -> Any:
    if not is_on_device(storage):
        return reduce_storage(storage)
    on_host = storage.cpu()
    data = (ctypes.c_char * on_host.nbytes()).from_address(on_host.data_ptr()).raw
    return _rebuild, (data, storage.device)


def send_storages_by_value() -> None:
    ForkingPickler.register(torch.UntypedStorage, _reduce)
