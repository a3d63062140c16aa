"""Moves the tensors in nested data between the host and the device."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tarry._compat import C, rewritten, tiling
from torch_xla import runtime
from torch_xla.utils.utils import for_each_instance


def is_xla_tensor(tensor: Tensor) -> bool:
    return tensor.device.type == "xla"


def is_plain_xla_tensor(value: Any) -> bool:
    """A `Parameter` is not one, so a module that is saved whole stays on the device."""
    return type(value) is Tensor and is_xla_tensor(value)


def _copier(device: torch.device | str) -> Callable[[Tensor], Tensor]:
    """Tied weights, which are equal views of one storage, get one copy and stay tied."""
    copies: dict[object, Tensor] = {}

    def copy_once(tensor: Tensor) -> Tensor:
        layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        key = tensor.untyped_storage(), layout, tensor.is_conj(), tensor.is_neg()
        if key not in copies:
            copies[key] = tensor.detach().to(device)
        return copies[key].detach().requires_grad_(tensor.requires_grad)

    return copy_once


def _maybe_convert_to_cpu(data: Any, convert: bool = True) -> Any:
    # A replica that converts nothing must still run the collectives that the others wait in.
    C.finish_collectives()
    # Under SPMD, every process also takes part in gathering a sharded tensor.
    if not convert and runtime.world_size() == runtime.process_count():
        return data
    converted = rewritten(data, is_plain_xla_tensor, _copier("cpu"))
    return converted if convert else data


def _sharded(tensor: Tensor, spec: Any) -> Any:
    if spec is not None and spec.can_apply(tensor):
        return spec.applied(tensor)
    if runtime.is_spmd() and not tiling.of(tensor) and tiling.covers_its_storage(tensor):
        tiling.apply(tensor, tiling.Tiling([1] * tensor.dim(), range(C.mesh_size())))
    return tensor


def shard_inputs(data: Any, input_sharding: Any) -> Any:
    """A `ShardingSpec` goes for each tensor of its rank. A dict has one for each key of `data`."""
    if isinstance(input_sharding, dict):
        if not isinstance(data, Mapping):
            raise ValueError(f"input_sharding is a dict, but the batch is a {type(data).__name__}")
        if missing := [key for key in data if key not in input_sharding]:
            raise KeyError(f"The batch's keys {missing} are missing from input_sharding")
        sharded: Any = copy.copy(data)
        for key, value in data.items():
            if (new := shard_inputs(value, input_sharding[key])) is not value:
                sharded[key] = new
        return sharded
    if input_sharding is None and not runtime.is_spmd():
        return data
    return rewritten(data, is_plain_xla_tensor, lambda t: _sharded(t, input_sharding))


def send_cpu_data_to_device(
    datas: Any, device: torch.device | str, input_sharding: object = None
) -> Any:
    """Return `datas` with its host tensors on `device`. A lone tensor comes back in a list."""
    sent = rewritten(
        [datas] if type(datas) is Tensor else datas,
        lambda value: type(value) is Tensor and value.is_cpu,
        _copier(device),
    )
    return shard_inputs(sent, input_sharding)


class ToXlaTensorArena:
    """Converts all that `select_fn` picks in nested data, with one call of `convert_fn`."""

    def __init__(
        self, convert_fn: Callable[[list[Any]], list[Any]], select_fn: Callable[[Any], bool]
    ) -> None:
        self._convert, self._select = convert_fn, select_fn

    def transform(self, inputs: Any) -> Any:
        picked: list[Any] = []
        for_each_instance(inputs, self._select, picked.append)
        converted = iter(self._convert(picked) if picked else ())
        return rewritten(inputs, self._select, lambda _: next(converted))
