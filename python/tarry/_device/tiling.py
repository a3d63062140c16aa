"""Shardings as tensors have them. The core keeps one for a storage, in the order of memory."""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from _tarry.native import C, is_on_device
from _tarry.torch_internals import operators
from _tarry.torch_internals.frames import hidden_from_dynamo, untraced


class Tiling(NamedTuple):
    tiles: Sequence[int]  # by dimension: how many
    devices: Sequence[int]  # those of each tile, with the tiles in row-major order

    @property
    def copies(self) -> int:
        return len(self.devices) // math.prod(self.tiles)

    def tile_shape(self, shape: Sequence[int]) -> list[int]:
        """With its padding."""
        return [-(-size // count) for size, count in zip(shape, self.tiles, strict=True)]

    def place_of(self, device: int, shape: Sequence[int]) -> list[slice]:
        """The part of the whole that a device holds."""
        position = np.unravel_index(list(self.devices).index(device) // self.copies, self.tiles)
        bounds = zip(map(int, position), self.tile_shape(shape), shape, strict=True)
        return [slice(min(i * n, size), min(i * n + n, size), 1) for i, n, size in bounds]

    def permuted(self, order: Sequence[int]) -> "Tiling":
        grid = np.reshape(self.devices, (*self.tiles, -1)).transpose(*order, len(order))
        return Tiling([self.tiles[dim] for dim in order], grid.ravel().tolist())


# The parameters whose gradients follow them.
_followed = WeakIdKeyDictionary()
_is_in_use = False


def _can_be_sharded(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and is_on_device(value) and value.layout == torch.strided


def memory_order(tensor: Tensor) -> list[int]:
    dims = range(tensor.dim())
    return list(dims) if tensor.is_contiguous() else sorted(dims, key=lambda d: -tensor.stride()[d])


@untraced
def covers_its_storage(tensor: Tensor) -> bool:
    is_dense = tensor.detach().permute(memory_order(tensor)).is_contiguous()
    return is_dense and tensor.nbytes == tensor.untyped_storage().nbytes()


def _mark(tensor: Tensor, tiling: Tiling) -> None:
    if tensor.is_complex():
        pairs = torch.view_as_real(tensor.detach().conj() if tensor.is_conj() else tensor.detach())
        return _mark(pairs, Tiling([*tiling.tiles, 1], tiling.devices))
    order = memory_order(tensor)
    C.shard(tensor, [tensor.shape[dim] for dim in order], *tiling.permuted(order))


@untraced
@hidden_from_dynamo
def apply(tensor: Tensor, tiling: Tiling) -> None:
    """The tensor must cover its storage."""
    global _is_in_use
    _is_in_use = True
    if tensor.numel() > 0:
        _mark(tensor, tiling)
    if tensor.is_leaf and tensor.requires_grad and tensor not in _followed:
        _followed[tensor] = tensor.register_post_accumulate_grad_hook(_shard_gradient)


@torch.library.custom_op("tarry::shard", mutates_args=())
def apply_in_graph(tensor: Tensor, tiles: list[int], devices: list[int]) -> None:
    """An effect, so that no pass drops it. Passes may have made the tensor a part of another."""
    with contextlib.suppress(ValueError):
        apply(tensor.detach(), Tiling(tiles, devices))


apply_in_graph.register_fake(lambda *_: None)
operators.register_effect(apply_in_graph)


def _reshaped(tiles: list[int], old: list[int], new: list[int]) -> list[int] | None:
    """The same cuts, if each falls on a dimension that starts where its own did."""
    if old == new:
        return tiles
    starts = {math.prod(new[:dim]): dim for dim, size in enumerate(new) if size > 1}
    result = [1] * len(new)
    for dim, count in ((dim, count) for dim, count in enumerate(tiles) if count > 1):
        other = starts.get(math.prod(old[:dim]))
        if other is None or old[dim] % count or new[other] % count:
            return None
        result[other] = count
    return result


@hidden_from_dynamo
def of(tensor: Tensor, only_chosen: bool = False) -> Tiling | None:
    """The user's choice, or else the compiler's. None for a view that has no such cuts."""
    found = C.sharding_of(tensor) if _can_be_sharded(tensor) else None
    if found is None or (only_chosen and not found[3]) or not covers_its_storage(tensor):
        return None
    stored, cuts, devices, _ = found
    order = memory_order(tensor)
    shape = [tensor.shape[dim] for dim in order] + [2] * tensor.is_complex()
    if (tiles := _reshaped(cuts, stored, shape)) is None or math.prod(tiles[len(order) :]) > 1:
        return None
    return Tiling(tiles[: len(order)], devices).permuted(np.argsort(order).tolist())


def _follow(value: object, parameter: Tensor) -> None:
    if not _can_be_sharded(value):
        return
    tiling = of(parameter, only_chosen=True) if value.shape == parameter.shape else None
    if tiling and value.numel() > 0 and covers_its_storage(value):
        _mark(value, tiling)


@untraced
@hidden_from_dynamo
def _shard_gradient(parameter: Tensor) -> None:
    _follow(parameter.grad, parameter)


def shard_state_of(optimizer: torch.optim.Optimizer) -> None:
    """Each array of the state that is new, like its parameter."""
    for parameter, state in optimizer.state.items() if _is_in_use else ():
        if isinstance(parameter, Tensor) and isinstance(state, dict):
            for value in state.values():
                if _can_be_sharded(value) and not (C.sharding_of(value) or (False,))[-1]:
                    _follow(value, parameter)
