"""A state dict's values as they are on the host."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.stateful import Stateful

from tarry._compat import shard_for_saving, tiling
from torch_xla import _shards, runtime


@dataclass
class _CpuShards:
    shards: list[_shards.XLAShard]
    shape: torch.Size


def _is_sharded_tensor(x: Any) -> bool:
    cuts = tiling.of(x) if isinstance(x, torch.Tensor) else None
    return cuts is not None and _shards.type_of(cuts) != _shards.ShardingType.REPLICATED


def _sharded_cpu_state_dict(state: Any) -> Any:
    """A copy, which later steps do not change."""
    if isinstance(state, Mapping):
        return {key: _sharded_cpu_state_dict(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_sharded_cpu_state_dict, state))
    if not isinstance(state, torch.Tensor):
        return (
            _sharded_cpu_state_dict(state.state_dict())
            if isinstance(state, Stateful)
            else copy.deepcopy(state)
        )
    plain = state.detach().as_subclass(torch.Tensor)
    cuts = tiling.of(state) if _is_sharded_tensor(state) else None
    if cuts and runtime.process_count() > 1:
        return shard_for_saving(plain, cuts)
    whole = plain.to("cpu", copy=True)
    return _CpuShards(_shards.split(whole, cuts), whole.shape) if cuts else whole
