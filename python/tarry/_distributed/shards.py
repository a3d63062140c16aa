"""This rank's own shard of a tensor, where a mesh spans several ranks."""

import functools
import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from _tarry.native import C, is_on_device
from _tarry.torch_internals import checkpoints
from tarry._device import plugins, tiling
from tarry._distributed import devices


def _plugin() -> C.Plugin:
    plugin = plugins.in_use()
    assert plugin is not None
    return plugin.native


def place(tensor: Tensor, cuts: tiling.Tiling) -> list[slice]:
    return cuts.place_of(devices.own_rank(), tensor.shape)


def read(tensor: Tensor, cuts: tiling.Tiling) -> Tensor:
    """Return a copy on the CPU, with its padding."""
    order, shape = tiling.memory_order(tensor), cuts.tile_shape(tensor.shape)
    stored = C.own_shard(_plugin(), tensor).view(tensor.dtype).view([shape[dim] for dim in order])
    return stored.permute(np.argsort(order).tolist())


def write(tensor: Tensor, cuts: tiling.Tiling, shard: Tensor) -> None:
    """`shard` is on the CPU, and has its padding."""
    tiling.apply(tensor, cuts)
    stored = shard.resolve_conj().resolve_neg().permute(tiling.memory_order(tensor)).contiguous()
    C.set_own_shard(_plugin(), tensor, stored)


def for_saving(tensor: Tensor, cuts: tiling.Tiling) -> Tensor:
    """A copy on the host, which `torch.distributed.checkpoint` takes for a part of the whole."""
    if not dist.is_initialized():
        raise RuntimeError(
            "Each rank saves only its own shards, so a checkpoint needs them all in a process "
            "group. Call torch.distributed.init_process_group first."
        )
    return checkpoints.Shard.of(tensor, place(tensor, cuts), read(tensor, cuts))


def _for_checkpoint(value: Any, is_loading: bool) -> Any:
    is_ours = isinstance(value, Tensor) and is_on_device(value)
    if not is_ours or (cuts := tiling.of(value)) is None or math.prod(cuts.tiles) == 1:
        return value
    if not is_loading:
        return for_saving(value, cuts)
    data = torch.zeros(cuts.tile_shape(value.shape), dtype=value.dtype, device="cpu")
    shard = checkpoints.Shard.of(value, place(value, cuts), data)
    shard.when_loaded(functools.partial(write, value.detach(), cuts, data))
    return shard


@functools.cache
def save_and_load_only_these() -> None:
    def replace(state: dict[str, Any], is_loading: bool) -> dict[str, Any]:
        # Only one rank will read each whole tensor, but all must run what computes it.
        if any(isinstance(value, Tensor) and is_on_device(value) for value in state.values()):
            C.sync()
        return {key: _for_checkpoint(value, is_loading) for key, value in state.items()}

    checkpoints.replace_in_planners(replace)
