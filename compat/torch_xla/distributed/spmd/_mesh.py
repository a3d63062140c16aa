"""PyTorch/XLA's form of `tarry.Mesh`, whose axes need no names."""

import math
import operator
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tarry._compat import Spec, tiling_of
from torch_xla import runtime
from torch_xla._shards import Tiling


class _BadMesh(ValueError, AssertionError):
    """PyTorch/XLA's own checks are assertions, and programs catch either."""


def _complaint(ids: list[int], shape: tuple[int, ...], names: Sequence[str] | None) -> str | None:
    size, count = math.prod(shape), runtime.global_runtime_device_count()
    if names is not None and len(names) != len(shape):
        return f"Number of axis names ({len(names)}) must match mesh dimensions ({len(shape)})"
    if names is not None and len(set(names)) != len(names):
        return f"Axis names must be unique, but are {names}"
    if len(ids) != count:
        return (
            f"Number of device IDs ({len(ids)}) must match the global number of devices ({count})"
        )
    if len(ids) != size or min(shape, default=1) < 1:
        return f"Number of device IDs ({len(ids)}) must match mesh size {shape}"
    if len(set(ids)) != len(ids):
        return f"Device IDs must be unique, but are {ids}"
    if sorted(ids) != list(range(size)):
        return f"Device IDs must be less than mesh size ({size}) and not negative, but are {ids}"
    return None


class Mesh:
    def __init__(
        self, device_ids: Any, mesh_shape: Sequence[int], axis_names: Sequence[str] | None = None
    ) -> None:
        self.device_ids = np.asarray(device_ids)
        self.mesh_shape = tuple(map(operator.index, mesh_shape))
        self.axis_names = None if axis_names is None else tuple(axis_names)
        self._ids = [int(each) for each in self.device_ids.ravel()]
        if complaint := _complaint(self._ids, self.mesh_shape, self.axis_names):
            raise _BadMesh(complaint)
        runtime._prepare_to_shard()

    def size(self) -> int:
        return math.prod(self.mesh_shape)

    def shape(self) -> OrderedDict[int | str, int]:
        names = self.axis_names or range(len(self.mesh_shape))
        return OrderedDict(zip(names, self.mesh_shape, strict=True))

    def get_logical_mesh(self) -> Any:
        return self.device_ids.reshape(self.mesh_shape)

    def get_axis_name_idx(self, name: str) -> int | None:
        names = self.axis_names or ()
        return names.index(name) if name in names else None

    def get_op_sharding(self, partition_spec: Spec) -> Tiling:
        axes = self.axis_names or list(range(len(self.mesh_shape)))
        return tiling_of(tuple(partition_spec), axes, self.mesh_shape, self._ids)


class HybridMesh(Mesh):
    """Each axis is `dcn_mesh_shape` hosts long, times `ici_mesh_shape` devices of each."""

    def __init__(
        self,
        *,
        ici_mesh_shape: Sequence[int],
        dcn_mesh_shape: Sequence[int] | None = None,
        axis_names: Sequence[str] | None = None,
    ) -> None:
        within, across = tuple(ici_mesh_shape), tuple(dcn_mesh_shape or [1] * len(ici_mesh_shape))
        if len(within) != len(across) or min((*within, *across), default=1) < 1:
            raise _BadMesh(f"{within} and {across} must each have a positive size for every axis")
        self.ici_mesh_shape, self.dcn_mesh_shape = within, across
        # A launcher gives the ranks of a host consecutive numbers.
        by_host = np.arange(math.prod(across) * math.prod(within)).reshape(across + within)
        order = [each for axis in range(len(within)) for each in (axis, len(within) + axis)]
        shape = [hosts * devices for hosts, devices in zip(across, within, strict=True)]
        super().__init__(by_host.transpose(order).ravel(), shape, axis_names)


_global_mesh: Mesh | None = None


def set_global_mesh(mesh: Mesh | None) -> None:
    global _global_mesh
    _global_mesh = mesh


def get_global_mesh() -> Mesh | None:
    return _global_mesh


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    count = runtime.global_runtime_device_count()
    return Mesh(range(count), (count,), None if axis_name is None else (axis_name,))
