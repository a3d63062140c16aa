"""Devices and replicas. A replica is a process, which `launch` or ``torchrun`` started."""

import os
import warnings

from tarry._compat import C, cache, environment, global_device_count, prepare_to_shard, replicas
from torch_xla._top_level import HARDWARE
from torch_xla._unsupported import absent_names
from torch_xla.utils.utils import check_env_flag

__getattr__ = absent_names(
    __name__, "get_master_ip global_runtime_device_attributes runtime_device_attributes"
)


def device_type() -> str | None:
    name = environment.text("PJRT_DEVICE")
    return name and name.partition("_")[0].upper()


def set_device_type(pjrt_device: str) -> None:
    if pjrt_device.strip().partition("_")[0].upper().replace("GPU", "CUDA") != HARDWARE:
        raise RuntimeError(
            f"The device became {HARDWARE} when torch_xla was imported. "
            f"Set PJRT_DEVICE={pjrt_device} before that."
        )
    os.environ["PJRT_DEVICE"] = pjrt_device


def is_bf16_supported() -> bool:
    return True


# Under SPMD all the processes are one replica, whose gradients are joined already.
def world_size() -> int:
    return 1 if is_spmd() else replicas.world_size()


def global_ordinal() -> int:
    return 0 if is_spmd() else replicas.rank()


def local_ordinal() -> int:
    return replicas.local_rank()


def local_process_count() -> int:
    return replicas.local_world_size()


process_index, process_count = replicas.rank, replicas.world_size


def host_index() -> int:
    return environment.count("GROUP_RANK", process_index() // local_process_count())


def addressable_device_count() -> int:
    return C.device_count()


def local_device_count() -> int:
    return local_process_count() if process_count() > 1 else C.device_count()


addressable_runtime_device_count = addressable_device_count
global_runtime_device_count = global_device_count


def _prepare_to_shard() -> None:
    try:
        prepare_to_shard()
    except RuntimeError as error:
        # The processes would each train on their own.
        if process_count() > 1:
            raise
        warnings.warn(f"{error} Until then, every tensor stays whole on one device.", stacklevel=3)


def use_spmd(auto: bool = False) -> None:
    """With several CPU devices, this chooses PJRT. `auto` shards nothing by itself."""
    _prepare_to_shard()
    os.environ["XLA_USE_SPMD"] = "1"


def is_spmd() -> bool:
    return check_env_flag("XLA_USE_SPMD")


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    """Keep compiled code in `path`, for child processes too. Call it before anything runs."""
    if C.cached_graphs():
        raise AssertionError("Computation cache has already been initialized")
    if not readonly:
        os.makedirs(path, exist_ok=True)
    os.environ["XLA_PERSISTENT_CACHE_PATH"] = os.path.abspath(path)
    os.environ["XLA_PERSISTENT_CACHE_READ_ONLY"] = str(int(bool(readonly)))
    cache.use_the_environments()


def get_num_cached_compilation_graph() -> int:
    return C.cached_graphs()
