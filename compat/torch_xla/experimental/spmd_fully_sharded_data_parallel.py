"""FSDPv2: parameters and the batch are sharded along the "fsdp" axis, and XLA does the rest."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from tarry._compat import tiling
from torch_xla.distributed import spmd


def _spec(tensor: torch.Tensor, dim: int, axes: str | tuple[str, str]) -> spmd.PartitionSpec:
    return tuple(axes if each == dim else None for each in range(tensor.dim()))


def _wrap_children(
    module: nn.Module, policy: Callable[..., bool], wrap: Callable[[nn.Module], nn.Module]
) -> int:
    """From the leaves up. Return how many elements of parameters the new wrappers have."""
    taken = 0
    for name, child in list(module.named_children()):
        size = sum(parameter.numel() for parameter in child.parameters())
        is_wrapped = isinstance(child, SpmdFullyShardedDataParallel)
        inside = 0
        if not is_wrapped and policy(module=child, recurse=True, unwrapped_params=size):
            inside = _wrap_children(child, policy, wrap)
        if not is_wrapped and policy(module=child, recurse=False, unwrapped_params=size - inside):
            module.add_module(name, wrap(child))
            is_wrapped = True
        taken += size if is_wrapped else inside
    return taken


class SpmdFullyShardedDataParallel(nn.Module):
    """Moves `module` to the device, and cuts each parameter along its longest dimension.

    ``shard_output(output, mesh)`` is called with each result. By default it cuts the first
    dimension of the result, or of the first tensor in it that has one.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        mesh: spmd.Mesh | None = None,
        shard_output: Callable[[Any, spmd.Mesh], object] | None = None,
        auto_wrap_policy: Callable[..., bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        if isinstance(module, SpmdFullyShardedDataParallel):
            raise RuntimeError(
                "This module is wrapped already. Wrap inner modules, then outer ones."
            )
        if type(module).forward is nn.Module.forward and "forward" not in vars(module):
            raise RuntimeError(f"A {type(module).__name__} has no `forward`, so wrap what it holds")
        if (mesh := mesh or spmd.get_global_mesh()) is None:
            raise ValueError("There is no mesh: pass one, or call set_global_mesh first")
        for axis in filter(None, ("fsdp", extra_data_axis)):
            if axis not in (mesh.axis_names or ()):
                raise ValueError(
                    f"The provided {axis} axis is not in the mesh. It has {mesh.axis_names}."
                )
        super().__init__()
        self._mesh, self._shard_output = mesh, shard_output
        self._batch_axes: str | tuple[str, str] = (
            (extra_data_axis, "fsdp") if extra_data_axis else "fsdp"
        )
        self._orig_module = module.to("xla")
        if auto_wrap_policy is not None:
            wrapper = auto_wrapper_callable or SpmdFullyShardedDataParallel
            options: dict[str, Any] = {"mesh": mesh, "shard_output": shard_output}
            options |= {"extra_data_axis": extra_data_axis} if extra_data_axis else {}
            _wrap_children(module, auto_wrap_policy, lambda child: wrapper(child, **options))
        for parameter in module.parameters():
            if not tiling.of(parameter, only_chosen=True):
                longest = max(range(parameter.dim()), key=parameter.size, default=0)
                spmd.mark_sharding(parameter, mesh, _spec(parameter, longest, "fsdp"))

    @property
    def module(self) -> nn.Module:
        return self._orig_module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self._orig_module(*args, **kwargs)
        if self._shard_output is not None:
            self._shard_output(output, self._mesh)
            return output
        parts = output.values() if isinstance(output, Mapping) else output
        for part in parts if isinstance(output, Mapping | tuple | list) else [output]:
            if isinstance(part, torch.Tensor) and part.dim() > 0:
                spmd.mark_sharding(part, self._mesh, _spec(part, 0, self._batch_axes))
                break
        return output

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("_orig_module"), name)

    def __getitem__(self, key: Any) -> Any:
        return self._orig_module[key]  # type: ignore[index]
