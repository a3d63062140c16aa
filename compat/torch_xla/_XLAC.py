"""The functions of PyTorch/XLA's extension that programs and libraries call."""

import threading
from collections.abc import Sequence

import torch

import tarry
from tarry._compat import C, index_of, storage_id, tiling
from torch_xla import _preemption, _shards, _top_level
from torch_xla._unsupported import absent_names, refuse
from torch_xla.backends import set_mat_mul_precision
from torch_xla.debug import metrics

__getattr__ = absent_names(__name__)

_xla_metrics_report = metrics.metrics_report
_get_executed_fallback_ops = metrics.executed_fallback_ops
_xla_increment_counter = C.count
_xla_set_mat_mul_precision = set_mat_mul_precision
_activate_preemption_sync_manager = _preemption.watch
_deactivate_preemption_sync_manager = _preemption.stop_watching
_sync_point_reached = _preemption.has_come


def _init_computation_client() -> None:
    """Importing the package has done this."""


def _get_xla_tensors_text(tensors: Sequence[torch.Tensor]) -> str:
    return tarry.dump(tensors, "text")


def _get_xla_tensors_dot(tensors: Sequence[torch.Tensor]) -> str:
    return tarry.dump(tensors, "dot")


def _get_xla_tensors_hlo(tensors: Sequence[torch.Tensor]) -> str:
    return tarry.dump(tensors, "hlo")


def _get_xla_tensor_dimension_size(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.tensor(tensor.shape[dim], dtype=torch.int32, device=tensor.device)


def _xla_get_tensor_id(tensor: torch.Tensor) -> int:
    """Return a number that tensors share if they share a storage."""
    return storage_id(tensor)


def _get_xla_sharding_spec(tensor: torch.Tensor) -> str:
    cuts = tiling.of(tensor)
    return _shards.text_of(cuts) if cuts else ""


def _get_xla_sharding_type(tensor: torch.Tensor) -> _shards.ShardingType | None:
    cuts = tiling.of(tensor)
    return _shards.type_of(cuts) if cuts else None


def _global_tensor_from_cpu_shards(
    shards: Sequence[torch.Tensor],
    sharding: _shards.Tiling,
    global_shape: Sequence[int] | None = None,
) -> torch.Tensor:
    whole = _shards.joined(shards, sharding, global_shape).to("xla")
    tiles = sharding.tiles if len(sharding.tiles) == whole.dim() else [1] * whole.dim()
    tiling.apply(whole, _shards.Tiling(tiles, sharding.devices))
    return whole


def _ensure_xla_coordinator_initialized(
    global_rank: int, world_size: int, master_addr: str, master_port: str = ""
) -> None:
    """One process has nobody to coordinate with."""
    if world_size != 1:
        refuse("XLA's coordinator for several processes")


def _xla_real_devices(devices: Sequence[str] | None = None) -> list[str]:
    real = _top_level.real_devices()
    return real if devices is None else [real[index_of(name)] for name in devices]


def _xla_tensors_from_aten(
    tensors: Sequence[torch.Tensor], devices: Sequence[str], shardings: object = None
) -> list[torch.Tensor]:
    return [
        tensor.detach().to(device).requires_grad_(tensor.requires_grad)
        for tensor, device in zip(tensors, devices, strict=True)
    ]


def _get_xla_tensor_debug_info(tensor: torch.Tensor) -> str:
    if tensor.device.type != "xla":
        return "Not a XLATensor\n"
    root = next(line for line in tarry.dump(tensor).splitlines() if "ROOT=0" in line)
    node = root.partition(" = ")[2].removesuffix(", ROOT=0")
    shape = _shape_of(tensor)
    state = (
        [f"IR: {node}", "XLAData: None"]
        if C.is_pending(tensor)
        else ["IR: None", "XLAData: ", f"  Data Device: {tensor.device}", f"  Data Shape: {shape}"]
    )
    facts = [f"TensorID: {_xla_get_tensor_id(tensor)}", f"Device: {tensor.device}"]
    facts.append(f"ShardingSpec: {_get_xla_sharding_spec(tensor) or None}")
    return "\n".join(["XLATensor {", *facts, f"XLA Shape: {shape}", *state, "}\n"])


def _shape_of(tensor: torch.Tensor) -> str:
    dtype = tensor.dtype
    kind = "c" if dtype.is_complex else "f" if dtype.is_floating_point else "us"[dtype.is_signed]
    element = {torch.bool: "pred", torch.bfloat16: "bf16"}.get(dtype, f"{kind}{dtype.itemsize * 8}")
    return f"{element}[{','.join(map(str, tensor.shape))}]"


class _Open(threading.local):
    """These regions only watch: neither of their edges runs anything."""

    forbidding: C.Region | None = None
    session: C.Region | None = None


_open = _Open()
_sessions: dict[str, C.GraphTrie] = {}
_graph_limit = 1


def _set_allow_execution(flag: bool) -> None:
    if flag and _open.forbidding is not None:
        region, _open.forbidding = _open.forbidding, None
        region.leave(False)
    elif not flag and _open.forbidding is None:
        name = "code after _set_allow_execution(False)"
        _open.forbidding = C.enter_region(C.GraphTrie(), name, True, False)


def _get_allow_execution() -> bool:
    return _open.forbidding is None


def _dynamic_shape_detector_set_max_different_graphs(n: int) -> None:
    global _graph_limit
    if type(n) is not int or n < 1:
        raise ValueError(f"The limit is {n!r}, but must be an integer of at least 1")
    _graph_limit = n


def _dynamic_shape_detector_get_max_different_graphs() -> int:
    return _graph_limit


def _dynamic_shape_detector_start_session(name: str) -> None:
    # An exception may have kept the last session from its end.
    _end_session(succeeded=False)
    trie = _sessions.setdefault(name, C.GraphTrie())
    trie.set_limit(_graph_limit)
    _open.session = C.enter_region(trie, name, False, False)


def _dynamic_shape_detector_end_session() -> None:
    _end_session(succeeded=True)


def _dynamic_shape_detector_remove_session(name: str) -> None:
    _sessions.pop(name, None)


def _end_session(succeeded: bool) -> None:
    region, _open.session = _open.session, None
    if region is not None:
        region.leave(succeeded)
