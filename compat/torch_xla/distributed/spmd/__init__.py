"""Sharding annotations. They are checked, and every tensor stays whole on one device."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tarry._compat import disabled_torch_function
from torch_xla import _XLAC, runtime
from torch_xla._unsupported import absent_names, refuse

__getattr__ = absent_names(
    __name__,
    """HybridMesh MarkShardingFunction ShardingType XLAPatchedLinear XLAShard
    annotate_custom_sharding apply_backward_optimization_barrier
    auto_policy disable_manual_sharding enable_manual_sharding shard_as wrap_if_sharded
    xla_distribute_module xla_distribute_tensor""",
)

Axis = int | str
PartitionSpec = Sequence[Axis | tuple[Axis, ...] | None]


class Mesh:
    def __init__(
        self, device_ids: Any, mesh_shape: Sequence[int], axis_names: Sequence[str] | None = None
    ) -> None:
        # Processes would each train on their own, where SPMD joins their gradients.
        if runtime.world_size() > 1:
            refuse("SPMD across processes (torch_xla.distributed.spmd.Mesh)")
        self.device_ids, self.mesh_shape = np.asarray(device_ids), tuple(mesh_shape)
        self.axis_names = None if axis_names is None else tuple(axis_names)
        ids, count = self.device_ids.ravel().tolist(), runtime.global_runtime_device_count()
        if sorted(ids) != list(range(count)):
            raise ValueError(f"device_ids must have each of the {count} devices once, but is {ids}")
        if self.size() != count:
            raise ValueError(f"A mesh of shape {self.mesh_shape} does not hold {count} devices")
        if axis_names is not None and not len(set(axis_names)) == len(axis_names) == len(
            mesh_shape
        ):
            raise ValueError(f"Each of the {len(mesh_shape)} axes needs its own name: {axis_names}")

    def size(self) -> int:
        return math.prod(self.mesh_shape)

    def shape(self) -> OrderedDict[Axis, int]:
        names = self.axis_names or range(len(self.mesh_shape))
        return OrderedDict(zip(names, self.mesh_shape, strict=True))

    def get_logical_mesh(self) -> Any:
        return self.device_ids.reshape(self.mesh_shape)

    def get_axis_name_idx(self, name: str) -> int | None:
        names = self.axis_names or ()
        return names.index(name) if name in names else None

    def _check(self, partition_spec: PartitionSpec) -> None:
        free = set(range(len(self.mesh_shape)))
        for entry in (each for each in partition_spec if each is not None):
            for axis in entry if isinstance(entry, tuple) else (entry,):
                index = self.get_axis_name_idx(axis) if isinstance(axis, str) else axis
                if index not in free:
                    raise ValueError(
                        f"In {partition_spec}, {axis!r} is repeated or is not an axis of the mesh"
                    )
                free.remove(index)


_global_mesh: Mesh | None = None


def set_global_mesh(mesh: Mesh) -> None:
    global _global_mesh
    _global_mesh = mesh


def get_global_mesh() -> Mesh | None:
    return _global_mesh


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    count = runtime.global_runtime_device_count()
    return Mesh(range(count), (count,), None if axis_name is None else (axis_name,))


class XLAShardedTensor(torch.Tensor):
    """An alias of `global_tensor`. Ops on it give plain tensors."""

    __torch_function__ = disabled_torch_function  # type: ignore[assignment]

    global_tensor: torch.Tensor
    mesh_shape: tuple[int, ...]
    partition_spec: PartitionSpec

    @property
    def sharding_spec(self) -> str:
        return _XLAC._get_xla_sharding_spec(self)


def unwrap_sharded_tensor(t: torch.Tensor) -> torch.Tensor:
    return t.global_tensor if isinstance(t, XLAShardedTensor) else t


def mark_sharding(t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> torch.Tensor:
    if len(partition_spec) != t.dim():
        raise ValueError(f"{partition_spec} needs an entry for each of {t.dim()} dimensions")
    mesh._check(partition_spec)
    if torch.compiler.is_compiling():
        return t
    _XLAC._annotated.add(t.untyped_storage())
    marked = t.as_subclass(XLAShardedTensor)
    marked.global_tensor = unwrap_sharded_tensor(t)
    marked.mesh_shape, marked.partition_spec = mesh.mesh_shape, partition_spec
    return marked


mark_sharding_with_gradients = mark_sharding


def clear_sharding(t: torch.Tensor) -> torch.Tensor:
    _XLAC._annotated.discard(t.untyped_storage())
    return unwrap_sharded_tensor(t)


@dataclass
class ShardingSpec:
    mesh: Mesh
    partition_spec: PartitionSpec
    minibatch: bool = False

    def __post_init__(self) -> None:
        self.mesh._check(self.partition_spec)

    def can_apply(self, t: torch.Tensor) -> bool:
        return t.dim() == len(self.partition_spec)

    def apply(self, t: torch.Tensor) -> None:
        mark_sharding(t, self.mesh, self.partition_spec)


# PyTorch/XLA patches linear layers so that no reshape hides a sharding. Here none needs it.
xla_patched_nn_linear_forward = torch.nn.Linear.forward


def apply_xla_patch_to_nn_linear(
    module: torch.nn.Module, patched_function: Any = xla_patched_nn_linear_forward
) -> torch.nn.Module:
    if patched_function is not xla_patched_nn_linear_forward:
        refuse("apply_xla_patch_to_nn_linear with a function of your own")
    return module
