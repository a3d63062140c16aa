"""PyTorch's default planners, with a chunk for each tile of a sharded tensor."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    ReadItem,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from tarry._compat import tiling
from torch_xla import _shards
from torch_xla.experimental.distributed_checkpoint._helpers import _CpuShards, _is_sharded_tensor


def _chunks(value: Any) -> Iterator[tuple[int, ChunkStorageMetadata]]:
    """One for each tile that has elements, with the first device that holds it."""
    places: list[tuple[Any, int]]
    if isinstance(value, _CpuShards):
        places = [(shard.indices, shard.replica_id) for shard in value.shards]
    else:
        places = _shards.places(
            tiling.of(value) or _shards.Tiling([1] * value.dim(), [0]), value.shape
        )
    for device, (indices, copy) in enumerate(places):
        sizes = torch.Size(each.stop - each.start for each in indices)
        if copy == 0 and sizes.numel() > 0:
            yield device, ChunkStorageMetadata(torch.Size(each.start for each in indices), sizes)


def _part(whole: torch.Tensor, offsets: torch.Size, sizes: torch.Size) -> torch.Tensor:
    return whole[
        tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))
    ]


def _divided(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    sharded = {
        key: x for key, x in state.items() if isinstance(x, _CpuShards) or _is_sharded_tensor(x)
    }
    return sharded, {key: x for key, x in state.items() if key not in sharded}


class SPMDSavePlanner(DefaultSavePlanner):
    _fetched: tuple[str, torch.Tensor] | None = None

    def set_up_planner(self, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        super().set_up_planner(state_dict, *args, **kwargs)
        self.sharded_state_dict, self.unsharded_state_dict = _divided(self.state_dict)
        self.state_dict = self.unsharded_state_dict

    def create_local_plan(self) -> SavePlan:
        plan = super().create_local_plan()
        items = list(plan.items)
        for key, value in self.sharded_state_dict.items():
            dtype = (value.shards[0].data if isinstance(value, _CpuShards) else value).dtype
            for device, chunk in _chunks(value):
                data = TensorWriteData(chunk, TensorProperties(dtype), value.shape)
                items.append(
                    WriteItem(
                        MetadataIndex(key, chunk.offsets, device),
                        WriteItemType.SHARD,
                        tensor_data=data,
                    )
                )
        self.plan = dataclasses.replace(plan, items=items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Any:
        key, data = write_item.index.fqn, write_item.tensor_data
        if key not in self.sharded_state_dict or data is None:
            return super().resolve_data(write_item)
        if isinstance(value := self.sharded_state_dict[key], _CpuShards):
            device = next(device for device, chunk in _chunks(value) if chunk == data.chunk)
            return value.shards[device].unpadded_data.clone()
        # A tensor's tiles are mostly asked for one after another.
        if (fetched := self._fetched) is None or fetched[0] != key:
            fetched = self._fetched = key, value.detach().cpu()
        return _part(fetched[1], data.chunk.offsets, data.chunk.sizes).clone()


class SPMDLoadPlanner(DefaultLoadPlanner):
    """A tensor on the device is put together on the host, and replaced once all of it is read."""

    def set_up_planner(self, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        super().set_up_planner(state_dict, *args, **kwargs)
        self.sharded_state_dict, self.unsharded_state_dict = _divided(self.state_dict)
        self._partly_read: dict[str, torch.Tensor] = {}
        self._unread: Counter[str] = Counter()

    def create_local_plan(self) -> LoadPlan:
        plan = super().create_local_plan()
        items = [item for item in plan.items if item.dest_index.fqn not in self.sharded_state_dict]
        saved = self.metadata.state_dict_metadata if self.metadata else {}
        for key, value in self.sharded_state_dict.items():
            if isinstance(stored := saved.get(key), TensorStorageMetadata):
                items += create_read_items_for_chunk_list(
                    key, stored, [chunk for _, chunk in _chunks(value)]
                )
        self._unread = Counter(item.dest_index.fqn for item in items)
        return dataclasses.replace(plan, items=items)

    def resolve_tensor(self, read_item: ReadItem) -> Any:
        key, starts = read_item.dest_index.fqn, read_item.dest_index.offset
        if (target := self.state_dict[key]).device.type != "xla" or starts is None:
            return super().resolve_tensor(read_item)
        if key not in self._partly_read:
            self._partly_read[key] = target.detach().cpu()
        offsets = torch.Size(a + b for a, b in zip(starts, read_item.dest_offsets, strict=True))
        return _part(self._partly_read[key], offsets, read_item.lengths)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        super().commit_tensor(read_item, tensor)
        key = read_item.dest_index.fqn
        self._unread[key] -= 1
        if self._unread[key] == 0 and key in self._partly_read:
            self.state_dict[key].detach().copy_(self._partly_read.pop(key))
