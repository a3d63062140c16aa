"""``xm``: steps, replicas and saving."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TextIO

import torch
from torch import Tensor

import tarry
from tarry import add_step_closure
from tarry._compat import C, Device, hidden_from_dynamo, index_of, leave_open_next_step_of
from torch_xla import _XLAC, _top_level, runtime, stablehlo
from torch_xla._collectives import (
    REDUCE_AND,
    REDUCE_MAX,
    REDUCE_MIN,
    REDUCE_MUL,
    REDUCE_OR,
    REDUCE_SUM,
    all_gather,
    all_reduce,
    all_to_all,
    broadcast_master_param,
    collective_broadcast,
    collective_permute,
    mesh_reduce,
    reduce_scatter,
    rendezvous,
)
from torch_xla._groups import Groups, members
from torch_xla._random import fork_rng, get_rng_state, set_rng_state
from torch_xla._rate_tracker import RateTracker
from torch_xla._transfers import (
    ToXlaTensorArena,
    _maybe_convert_to_cpu,
    is_xla_tensor,
    send_cpu_data_to_device,
)
from torch_xla._unsupported import absent_names
from torch_xla.utils.checkpoint import opaque

__all__ = [
    "REDUCE_AND",
    "REDUCE_MAX",
    "REDUCE_MIN",
    "REDUCE_MUL",
    "REDUCE_OR",
    "REDUCE_SUM",
    "RateTracker",
    "ToXlaTensorArena",
    "_fetch_gradients",
    "_maybe_convert_to_cpu",
    "add_step_closure",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast_master_param",
    "collective_broadcast",
    "collective_permute",
    "do_on_ordinals",
    "fork_rng",
    "get_local_ordinal",
    "get_memory_info",
    "get_rng_state",
    "get_stablehlo",
    "get_stablehlo_bytecode",
    "get_xla_supported_devices",
    "is_master_ordinal",
    "is_xla_tensor",
    "mark_step",
    "master_print",
    "mesh_reduce",
    "optimization_barrier_",
    "optimizer_step",
    "reduce_gradients",
    "reduce_scatter",
    "rendezvous",
    "save",
    "send_cpu_data_to_device",
    "set_replication",
    "set_rng_state",
    "unlazy",
    "wait_device_ops",
    "xla_device",
    "xla_device_hw",
    "xla_real_devices",
]
__getattr__ = absent_names(
    __name__,
    """CoalescingBuckets XLA_LIB all_gather_bucketized
    all_reduce_bucketized_gradients check_view_sharing recv reduce_scatter_bucketized send
    xla_device_kind xla_rendezvous xla_replication_devices""",
)

mark_step = _top_level.sync
get_local_ordinal = runtime.local_ordinal


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    return _top_level.device(n)


def xla_device_hw(device: Device) -> str:
    if isinstance(device, str | torch.device) and torch.device(device).type != "xla":
        raise ValueError(f"{device} is not an xla device")
    return _top_level.HARDWARE


def xla_real_devices(devices: Sequence[str] | None = None) -> list[str]:
    return _XLAC._xla_real_devices(devices or None)


def get_xla_supported_devices(max_devices: int | None = None) -> list[str]:
    return [str(device) for device in _top_level.devices()[: max_devices or None]]


def set_replication(device: Device, devices: Sequence[Device]) -> None:
    """Make `device` the current one. The replicas are the launched processes, in any case."""
    torch.accelerator.set_device_index(index_of(device))
    # Accelerate reads this next. Without it no process is the main one, and Trainer logs nothing.
    os.environ.setdefault("LOCAL_RANK", str(runtime.local_ordinal()))


def is_master_ordinal(local: bool = True) -> bool:
    return (runtime.local_ordinal() if local else runtime.process_index()) == 0


def master_print(
    *args: Any, fd: TextIO | None = None, local: bool = False, flush: bool = False
) -> None:
    if is_master_ordinal(local):
        print(*args, file=fd, flush=flush)


@hidden_from_dynamo
def wait_device_ops(devices: Sequence[Device] = ()) -> None:
    C.wait()


@hidden_from_dynamo
def unlazy(tensors: Iterable[Tensor]) -> None:
    if any(is_xla_tensor(tensor) and C.is_pending(tensor) for tensor in tensors):
        C.sync()
    C.wait()


def optimization_barrier_(tensors: Iterable[Tensor]) -> None:
    """Keep what is computed from `tensors` afterwards from being merged with what was before."""
    for tensor in tensors:
        # An expanded tensor cannot be written, but the elements that it repeats can.
        data = tensor.data[tuple(slice(None if step else 1) for step in tensor.stride())]
        data.copy_(opaque(data))


def _fetch_gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    return [p.grad.detach() for p in parameters if p.grad is not None]


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Average the gradients over the replicas, or over this replica's group."""
    if (count := len(members(groups))) > 1:
        all_reduce(REDUCE_SUM, _fetch_gradients(optimizer), 1 / count, groups)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: Mapping[str, Any] | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    reduce_gradients(optimizer, groups)
    leave_open_next_step_of(optimizer)
    result = optimizer.step(**(optimizer_args or {}))
    if barrier:
        _top_level.sync()
    return result


def save(
    data: Any, file_or_path: Any, master_only: bool = True, global_master: bool = False
) -> None:
    writes = not master_only or is_master_ordinal(local=not global_master)
    on_host = _maybe_convert_to_cpu(data, writes)
    if writes:
        torch.save(on_host, file_or_path)


def do_on_ordinals(
    target: Callable[..., Any], data: Sequence[Any] = (), ordinals: Sequence[int] = (0,)
) -> Any:
    is_chosen = runtime.global_ordinal() in ordinals
    on_host = _maybe_convert_to_cpu(data, is_chosen)
    result = target(*on_host) if is_chosen else None
    rendezvous("do_on_ordinals")
    return result


def get_memory_info(device: Device = None) -> dict[str, int]:
    """The device's own figures, or on the CPU the bytes of live tensors and the host's memory."""
    index = index_of(device)
    return {
        "bytes_used": torch.accelerator.memory_allocated(index),
        "bytes_limit": torch.accelerator.get_memory_info(index)[1],
        "peak_bytes_used": torch.accelerator.max_memory_allocated(index),
    }


def get_stablehlo(tensors: Sequence[Tensor] | None = None) -> str:
    """Return the pending graph of `tensors`, or of every live tensor."""
    if tensors is None or len(tensors) == 0:
        return C.live_stablehlo(index_of(None))
    return tarry.dump(tensors, "stablehlo")


def get_stablehlo_bytecode(tensors: Sequence[Tensor] | None = None) -> bytes:
    return stablehlo.serialised(get_stablehlo(tensors))
