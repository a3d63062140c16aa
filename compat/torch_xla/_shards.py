"""The pieces of a sharded tensor, on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from types import EllipsisType

import torch

from tarry._compat import tiling
from torch_xla._top_level import HARDWARE

Tiling = tiling.Tiling


class ShardingType(IntEnum):
    REPLICATED = 0
    MAXIMAL = 1
    TUPLE = 2
    TILED = 3
    MANUAL = 4
    PARTIAL = 5
    UNKNOWN = 6


@dataclass
class XLAShard:
    """A copy of what one device holds, padded with zeros. `indices` is its place in the whole."""

    data: torch.Tensor
    indices: list[slice] | EllipsisType
    shard_device: str
    replica_id: int

    @property
    def unpadded_data(self) -> torch.Tensor:
        if self.indices is Ellipsis:
            return self.data
        return self.data[tuple(slice(each.stop - each.start) for each in self.indices)]

    @unpadded_data.setter
    def unpadded_data(self, values: torch.Tensor) -> None:
        self.unpadded_data.copy_(values)


def type_of(cuts: Tiling) -> ShardingType:
    if math.prod(cuts.tiles) == 1:
        return ShardingType.REPLICATED
    return ShardingType.TILED if cuts.copies == 1 else ShardingType.PARTIAL


def text_of(cuts: Tiling) -> str:
    """As XLA writes it."""
    if type_of(cuts) == ShardingType.REPLICATED:
        return "{replicated}"
    is_partial = cuts.copies > 1
    grid = ",".join(map(str, [*cuts.tiles, *[cuts.copies] * is_partial]))
    devices = ",".join(map(str, cuts.devices))
    return f"{{devices=[{grid}]{devices}{' last_tile_dim_replicate' * is_partial}}}"


def _place(cuts: Tiling, shape: Sequence[int], device: int) -> tuple[list[slice], int]:
    return cuts.place_of(device, shape), list(cuts.devices).index(device) % cuts.copies


def places(cuts: Tiling, shape: Sequence[int]) -> list[tuple[list[slice], int]]:
    """By device: the part of the whole that it holds, and which copy of that part it is."""
    return [_place(cuts, shape, device) for device in sorted(cuts.devices)]


def shard_of(data: torch.Tensor, cuts: Tiling, shape: Sequence[int], device: int) -> XLAShard:
    indices, copy = _place(cuts, shape, device)
    is_whole = type_of(cuts) == ShardingType.REPLICATED
    return XLAShard(data, ... if is_whole else indices, f"{HARDWARE}:{device}", copy)


def split(whole: torch.Tensor, cuts: Tiling) -> list[XLAShard]:
    shards = []
    for device in range(len(cuts.devices)):
        data = whole.new_zeros(cuts.tile_shape(whole.shape))
        shards.append(shard_of(data, cuts, whole.shape, device))
        shards[-1].unpadded_data = whole[tuple(cuts.place_of(device, whole.shape))]
    return shards


def joined(
    shards: Sequence[torch.Tensor], cuts: Tiling, shape: Sequence[int] | None
) -> torch.Tensor:
    """Without a `shape`, the shards have no padding."""
    if len(shards) != len(cuts.devices):
        raise RuntimeError(f"There are {len(shards)} shards for {len(cuts.devices)} devices")
    tile = list(shards[0].shape)
    if type_of(cuts) == ShardingType.REPLICATED:
        cuts = Tiling([1] * len(tile), cuts.devices)
    if shape is None:
        shape = [size * count for size, count in zip(tile, cuts.tiles, strict=False)]
    fits = len(shape) == len(cuts.tiles) and cuts.tile_shape(shape) == tile
    if not fits or any(list(shard.shape) != tile for shard in shards):
        raise RuntimeError(
            f"Shards of {[tuple(shard.shape) for shard in shards]} do not make a tensor of "
            f"{tuple(shape)} with the sharding {text_of(cuts)}"
        )
    whole = shards[0].new_empty(shape)
    for data, (indices, copy) in zip(shards, places(cuts, shape), strict=True):
        whole[tuple(indices)] = XLAShard(data, indices, "", copy).unpadded_data
    return whole
