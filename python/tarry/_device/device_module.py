"""``torch.xla``: the functions that PyTorch looks up on an accelerator's module."""

import contextlib

import torch

from _tarry.native import C

Device = torch.device | str | int | None

# Checkpointing saves the RNG state only of a module that says this.
_initialized = True


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return C.is_in_bad_fork()


def device_count() -> int:
    return C.device_count()


def current_device() -> int:
    return torch.accelerator.current_device_index()


def index_of(device: Device) -> int:
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    if index is None or index == -1:
        return current_device()
    if not 0 <= index < (count := device_count()):
        which = "only" if count == 1 else "last"
        raise RuntimeError(f"There is no device xla:{index}: the {which} one is xla:{count - 1}")
    return index


def set_device(device: Device) -> None:
    torch.accelerator.set_device_index(index_of(device))


def device(device: Device) -> contextlib.AbstractContextManager[None]:
    return torch.accelerator.device_index(index_of(device))


def synchronize(device: Device = None) -> None:
    C.sync()
    C.wait()


# Each device has one stream, so these order nothing. FSDP needs them.
Stream, Event = torch.Stream, torch.Event
current_stream = torch.accelerator.current_stream


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def empty_cache() -> None:
    C.trim_memory()


memory_allocated = torch.accelerator.memory_allocated
max_memory_allocated = torch.accelerator.max_memory_allocated
memory_reserved = torch.accelerator.memory_reserved
memory_stats = torch.accelerator.memory_stats
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def _generator(device: Device = None) -> torch.Generator:
    return C.default_generator(index_of(device))


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        _generator(index).manual_seed(int(seed))


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    _generator(device).set_state(new_state)
