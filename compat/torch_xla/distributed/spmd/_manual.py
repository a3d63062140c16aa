"""Manual sharding, in which each device computes on its own shard.

The shards are stacked along leading dimensions, one for each axis of the mesh and cut along it.
Each op runs under `torch.vmap` over those, which XLA partitions without communication.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tarry._compat import Spec, axes_by_dimension, check_fit, pytree, tiling
from torch_xla.distributed.spmd._mesh import Mesh, get_global_mesh


class ManualTensor(Tensor):
    """Has the shape of one shard, and on each device that device's values."""

    stacked: Tensor
    mesh: Mesh

    @classmethod
    def of(cls, stacked: Tensor, mesh: Mesh) -> "ManualTensor":
        axes = len(mesh.mesh_shape)
        shard = torch.empty(stacked.shape[axes:], dtype=stacked.dtype, device="meta")
        manual = shard.as_subclass(cls)
        manual.stacked, manual.mesh = stacked, mesh
        return manual

    @property
    def global_tensor(self) -> "ManualTensor":
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves, layout = pytree.tree_flatten((args, kwargs or {}))
        manual = [each for each in leaves if isinstance(each, cls)]
        mesh = _common_mesh([each.mesh for each in manual])
        returned: list[Any] = []

        def on_one_device(*shards: Tensor) -> list[Tensor]:
            own = iter(shards)
            given = [next(own) if isinstance(each, cls) else each for each in leaves]
            own_args, own_kwargs = pytree.tree_unflatten(given, layout)
            returned.append(func(*own_args, **own_kwargs))
            return [each for each in pytree.tree_leaves(returned) if isinstance(each, Tensor)]

        on_all: Callable[..., Any] = on_one_device
        for _ in mesh.mesh_shape:
            on_all = torch.vmap(on_all, randomness="different")
        results = iter(on_all(*(each.stacked for each in manual)))
        # Mapping a `torch.Size` would make it a plain tuple.
        if not any(isinstance(each, Tensor) for each in pytree.tree_leaves(returned)):
            return returned[0]
        return pytree.tree_map_only(Tensor, lambda _: cls.of(next(results), mesh), returned[0])


def _common_mesh(meshes: Sequence[Mesh | None]) -> Mesh:
    if (first := meshes[0]) is None:
        raise ValueError("Manual sharding needs a mesh. Pass one, or call set_global_mesh first.")
    grid = first.get_logical_mesh().tolist()
    if any(each is None or each.get_logical_mesh().tolist() != grid for each in meshes):
        raise ValueError("These tensors are sharded manually over different meshes")
    return first


def _unfolding(mesh: Mesh, spec: Spec) -> tuple[list[int], int]:
    """Return the stacked shards' dimensions in the order of the whole, and how many only copy it.

    Those come first, and are the axes that the spec leaves out.
    """
    count = len(mesh.mesh_shape)
    named = axes_by_dimension(spec, mesh.axis_names or range(count))
    order = [each for dim, axes in enumerate(named) for each in (*axes, count + dim)]
    unnamed = [axis for axis in range(count) if axis not in order]
    return [*unnamed, *order], len(unnamed)


def enable_manual_sharding(t: Tensor, partition_spec: Spec, *, mesh: Mesh | None = None) -> Tensor:
    """As in PyTorch/XLA, no gradient passes from the shards to `t`."""
    mesh = _common_mesh([mesh or get_global_mesh()])
    check_fit(t, partition_spec)
    cuts = mesh.get_op_sharding(partition_spec)
    if any(size % count for size, count in zip(t.shape, cuts.tiles, strict=True)):
        raise ValueError(f"{partition_spec} does not cut {tuple(t.shape)} into equal shards")
    order, copied = _unfolding(mesh, partition_spec)
    shape = [*mesh.mesh_shape, *cuts.tile_shape(t.shape)]
    sizes = [shape[dim] for dim in order]
    unfolded = t.detach().as_subclass(Tensor).reshape(sizes[copied:]).expand(sizes)
    stacked = unfolded.movedim(list(range(len(order))), order)
    stacked = stacked.clone(memory_format=torch.contiguous_format)
    tiling.apply(stacked, mesh.get_op_sharding([*range(len(mesh.mesh_shape)), *[None] * t.dim()]))
    return ManualTensor.of(stacked, mesh)


def whole_of(
    t: Tensor, partition_spec: Spec, full_shape: Sequence[int], mesh: Mesh | None
) -> Tensor:
    """Along an axis that the spec leaves out, the first device's shard stands for all."""
    if not isinstance(t, ManualTensor):
        raise ValueError("disable_manual_sharding takes what enable_manual_sharding has led to")
    mesh = _common_mesh([mesh or get_global_mesh() or t.mesh, t.mesh])
    check_fit(t, partition_spec)
    cuts = mesh.get_op_sharding(partition_spec)
    if [size * count for size, count in zip(t.shape, cuts.tiles, strict=True)] != list(full_shape):
        raise ValueError(
            f"Shards of {tuple(t.shape)} do not make {tuple(full_shape)} under {partition_spec}"
        )
    order, copied = _unfolding(mesh, partition_spec)
    unfolded = t.stacked.permute(order)[(0,) * copied]
    whole = unfolded.reshape(full_shape).clone(memory_format=torch.contiguous_format)
    tiling.apply(whole, cuts)
    return whole
