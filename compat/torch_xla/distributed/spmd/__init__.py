"""Sharding annotations, on `tarry.shard`."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tarry._compat import (
    C,
    Spec,
    check_fit,
    disabled_torch_function,
    joined,
    own_rank,
    read_shard,
    tiling,
    tiling_of,
    write_shard,
)
from torch_xla import _XLAC, _shards, runtime
from torch_xla._shards import ShardingType, XLAShard
from torch_xla._unsupported import absent_names, refuse
from torch_xla.distributed.spmd._manual import enable_manual_sharding, whole_of
from torch_xla.distributed.spmd._mesh import (
    HybridMesh,
    Mesh,
    get_1d_mesh,
    get_global_mesh,
    set_global_mesh,
)

__all__ = [
    "HybridMesh",
    "MarkShardingFunction",
    "Mesh",
    "ShardingSpec",
    "ShardingType",
    "XLAPatchedLinear",
    "XLAShard",
    "XLAShardedTensor",
    "annotate_custom_sharding",
    "apply_backward_optimization_barrier",
    "apply_xla_patch_to_nn_linear",
    "clear_sharding",
    "disable_manual_sharding",
    "enable_manual_sharding",
    "get_1d_mesh",
    "get_global_mesh",
    "mark_sharding",
    "mark_sharding_with_gradients",
    "set_global_mesh",
    "shard_as",
    "unwrap_sharded_tensor",
    "wrap_as_sharded_tensor",
    "wrap_if_sharded",
    "xla_patched_nn_linear_forward",
]
__getattr__ = absent_names(__name__, "auto_policy xla_distribute_module xla_distribute_tensor")

PartitionSpec = Spec


class XLAShardedTensor(torch.Tensor):
    """An alias of `global_tensor`. Ops on it give plain tensors."""

    __torch_function__ = disabled_torch_function  # type: ignore[assignment]

    global_tensor: torch.Tensor
    mesh_shape: tuple[int, ...]
    partition_spec: Spec

    @property
    def sharding_spec(self) -> str:
        return _XLAC._get_xla_sharding_spec(self)

    @property
    def sharding_type(self) -> ShardingType:
        return _shards.type_of(self._tiling())

    @property
    def local_shards(self) -> list[XLAShard]:
        tensor, cuts = self.global_tensor.detach(), self._tiling()
        if runtime.process_count() == 1:
            return _shards.split(tensor.cpu(), cuts)
        is_whole = self.sharding_type == ShardingType.REPLICATED
        data = tensor.cpu() if is_whole else read_shard(tensor, cuts)
        return [_shards.shard_of(data, cuts, tensor.shape, own_rank())]

    def load_local_shards_(self, shards: list[XLAShard]) -> None:
        if self.sharding_type == ShardingType.REPLICATED:
            raise RuntimeError("A replicated tensor has no shards to load. Copy into it instead.")
        if runtime.process_count() > 1:
            (own,) = shards
            return write_shard(self.global_tensor.detach(), self._tiling(), own.data)
        by_device = sorted(shards, key=lambda shard: int(shard.shard_device.rpartition(":")[2]))
        whole = _shards.joined([shard.data for shard in by_device], self._tiling(), self.shape)
        self.global_tensor.detach().copy_(whole)

    def _tiling(self) -> _shards.Tiling:
        return tiling.of(self) or _shards.Tiling([1] * self.dim(), range(C.mesh_size()))


def unwrap_sharded_tensor(t: torch.Tensor) -> torch.Tensor:
    return t.global_tensor if isinstance(t, XLAShardedTensor) else t


def wrap_as_sharded_tensor(t: torch.Tensor) -> XLAShardedTensor:
    wrapped = t.as_subclass(XLAShardedTensor)
    wrapped.global_tensor = unwrap_sharded_tensor(t)
    return wrapped


def wrap_if_sharded(x: Any) -> Any:
    is_plain = isinstance(x, torch.Tensor) and not isinstance(x, XLAShardedTensor)
    return wrap_as_sharded_tensor(x) if is_plain and tiling.of(x) else x


def _annotate(t: torch.Tensor, cuts: _shards.Tiling) -> None:
    """A slice of another tensor is left to the compiler."""
    if t.device.type != "xla":
        return
    if torch.compiler.is_compiling() or type(t) not in (torch.Tensor, torch.nn.Parameter):
        tiling.apply_in_graph(t, list(cuts.tiles), list(cuts.devices))
    elif tiling.covers_its_storage(t):
        tiling.apply(t, cuts)


def mark_sharding(t: torch.Tensor, mesh: Mesh, partition_spec: Spec) -> torch.Tensor:
    check_fit(t, partition_spec)
    _annotate(unwrap_sharded_tensor(t), mesh.get_op_sharding(partition_spec))
    if torch.compiler.is_compiling():
        return t
    marked = wrap_as_sharded_tensor(t)
    marked.mesh_shape, marked.partition_spec = mesh.mesh_shape, partition_spec
    return marked


annotate_custom_sharding = mark_sharding


def disable_manual_sharding(
    t: torch.Tensor, partition_spec: Spec, full_shape: Sequence[int], *, mesh: Mesh | None = None
) -> XLAShardedTensor:
    return wrap_as_sharded_tensor(whole_of(t, partition_spec, full_shape, mesh))


class MarkShardingFunction(torch.autograd.Function):
    """Gives a copy of the tensor this sharding, and that copy's gradient too."""

    @staticmethod
    def forward(ctx: Any, t: torch.Tensor, mesh: Mesh, partition_spec: Spec) -> torch.Tensor:
        check_fit(t, partition_spec)
        ctx.cuts = mesh.get_op_sharding(partition_spec)
        _annotate(copy := t.clone(), ctx.cuts)
        return copy

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        _annotate(copy := grad.clone(), ctx.cuts)
        return copy, None, None


def mark_sharding_with_gradients(t: torch.Tensor, mesh: Mesh, partition_spec: Spec) -> torch.Tensor:
    marked = mark_sharding(t, mesh, partition_spec)
    if not t.requires_grad:
        return marked
    cuts = mesh.get_op_sharding(partition_spec)

    def shard_gradient(grad: torch.Tensor) -> torch.Tensor:
        _annotate(copy := grad.clone(), cuts)
        return copy

    # A leaf's gradient follows it already.
    if not t.is_leaf:
        t.register_hook(shard_gradient)
    return marked


def shard_as(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Give whichever has no sharding that of the other."""
    if a.shape != b.shape:
        raise ValueError(f"shard_as takes tensors of one shape, not {a.shape} and {b.shape}")
    if cuts := tiling.of(a) or tiling.of(b):
        _annotate(a, cuts)
        _annotate(b, cuts)
    return a, b


def clear_sharding(t: torch.Tensor) -> torch.Tensor:
    if t.device.type == "xla":
        C.unshard(t)
    return unwrap_sharded_tensor(t)


def _dynamo_mark_sharding(
    t: torch.Tensor, ids: list[int], shape: list[int], names: str, spec: str
) -> torch.Tensor:
    axes = ast.literal_eval(names) or range(len(shape))
    check_fit(t, entries := ast.literal_eval(spec))
    cuts = tiling_of(entries, axes, shape, ids)
    tiling.apply_in_graph(t, list(cuts.tiles), list(cuts.devices))
    return t.clone()


_library = torch.library.Library("xla", "FRAGMENT")
_library.define(
    "dynamo_mark_sharding(Tensor input, int[] device_ids, int[] mesh_shape, str axis_names, "
    "str partition_spec) -> Tensor"
)
_library.impl("dynamo_mark_sharding", _dynamo_mark_sharding, "CompositeImplicitAutograd")


@dataclass
class ShardingSpec:
    mesh: Mesh
    partition_spec: Spec
    minibatch: bool = False

    def __post_init__(self) -> None:
        self.mesh.get_op_sharding(self.partition_spec)

    def can_apply(self, t: torch.Tensor) -> bool:
        return t.dim() == len(self.partition_spec)

    def applied(self, t: torch.Tensor) -> torch.Tensor:
        """With `minibatch`, `t` is this process's part of the result."""
        if self.minibatch and runtime.process_count() > 1:
            return joined(t, self.mesh.get_op_sharding(self.partition_spec))
        self.apply(t)
        return t

    def apply(self, t: torch.Tensor) -> None:
        if self.minibatch and runtime.process_count() > 1:
            raise RuntimeError("A minibatch grows as it is sharded. Give the spec to a loader.")
        if self.minibatch and t.dim() > 0 and len(t) % self.mesh.size():
            raise RuntimeError(
                "When minibatch is configured, the per-host batch size must be divisible by local "
                f"runtime device count. Per host input data shape = {tuple(t.shape)}"
            )
        mark_sharding(t, self.mesh, self.partition_spec)


def apply_backward_optimization_barrier(m: torch.nn.Module) -> None:
    """It only orders XLA's work, and here XLA's scheduler is left to do that."""


# PyTorch/XLA patches linear layers so that no reshape hides a sharding. Here none needs it.
xla_patched_nn_linear_forward = torch.nn.Linear.forward


class XLAPatchedLinear:
    apply = staticmethod(torch.nn.functional.linear)


def apply_xla_patch_to_nn_linear(
    module: torch.nn.Module, patched_function: Any = xla_patched_nn_linear_forward
) -> torch.nn.Module:
    if patched_function is not xla_patched_nn_linear_forward:
        refuse("apply_xla_patch_to_nn_linear with a function of your own")
    return module
