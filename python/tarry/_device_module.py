"""``torch.xla``: the functions that PyTorch looks up on an accelerator's module."""

import contextlib

import torch

from tarry._native import C

Device = torch.device | str | int | None

# Checkpointing saves the RNG state only of a module that says this.
_initialized = True


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Device) -> None:
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    if index is not None and index > 0:
        raise RuntimeError(f"There is no device xla:{index}: the only one is xla:0")


def device(device: Device) -> contextlib.AbstractContextManager[None]:
    set_device(device)
    return contextlib.nullcontext()


def synchronize(device: Device = None) -> None:
    C.sync()


def empty_cache() -> None:
    C.trim_memory()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def manual_seed(seed: int) -> None:
    C.default_generator().manual_seed(int(seed))


def seed() -> None:
    C.default_generator().seed()


manual_seed_all = manual_seed
seed_all = seed


def initial_seed() -> int:
    return C.default_generator().initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    return C.default_generator().get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    C.default_generator().set_state(new_state)
