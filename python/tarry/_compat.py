"""All that the ``torch_xla`` distribution uses of Tarry beyond its public API.

The two are released together and check each other's version, so this may change with them.
"""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from _tarry import cache, environment
from _tarry.native import C
from _tarry.torch_internals import builtin_xla
from _tarry.torch_internals.aliases import (
    all_gather_single,
    disabled_torch_function,
    pytree,
    reduce_scatter_single,
    reparametrize_module,
    storage_id,
    trace_on_fakes,
)
from _tarry.torch_internals.frames import hidden_from_dynamo
from tarry import metrics
from tarry._device import first_use, tiling
from tarry._device.device_module import Device, index_of
from tarry._device.device_module import _generator as generator
from tarry._device.loader import DeviceLoader
from tarry._device.nested import rewritten
from tarry._device.plugins import cpu_device_count, device_type
from tarry._device.steps import leave_open_next_step_of, resolved, sync_because
from tarry._distributed import replicas
from tarry._distributed.devices import own_rank
from tarry._distributed.mesh import (
    Spec,
    axes_by_dimension,
    check_fit,
    global_device_count,
    joined,
    prepare_to_shard,
    tiling_of,
)
from tarry._distributed.process_group import join_devices, private_group, shared_store
from tarry._distributed.shards import for_saving as shard_for_saving
from tarry._distributed.shards import read as read_shard
from tarry._distributed.shards import write as write_shard
from tarry._regions import Compiled, Scope, checked_options

if TYPE_CHECKING:
    from tarry._export.program import Exported

__all__ = [
    "C",
    "Compiled",
    "Device",
    "Exported",
    "Scope",
    "Spec",
    "SteppingLoader",
    "act_as_builtin_xla",
    "all_gather_single",
    "axes_by_dimension",
    "bytecode",
    "cache",
    "check_fit",
    "checked_options",
    "compile_graph",
    "cpu_device_count",
    "device_type",
    "disabled_torch_function",
    "dynamo_backend",
    "environment",
    "generator",
    "global_device_count",
    "hidden_from_dynamo",
    "index_of",
    "join_devices",
    "joined",
    "leave_open_next_step_of",
    "metrics_report",
    "own_rank",
    "prepare_to_shard",
    "private_group",
    "pytree",
    "read_shard",
    "reduce_scatter_single",
    "reparametrize_module",
    "replicas",
    "resolved",
    "rewritten",
    "save_bundle",
    "shard_for_saving",
    "shared_store",
    "stablehlo_text",
    "storage_id",
    "sync_because",
    "tiling",
    "tiling_of",
    "trace_on_fakes",
    "write_shard",
]

# Positional and keyword arguments, which are both empty for those that a program was exported with.
Example = tuple[tuple[Any, ...], dict[str, Any]]


class SteppingLoader(DeviceLoader):
    """Ends a step every few batches, and has its source's attributes."""

    def __init__(
        self,
        loader: Iterable[Any],
        device: torch.device | str,
        prefetch: int,
        batches_per_step: int,
    ) -> None:
        super().__init__(loader, device, prefetch)
        self._batches_per_step = batches_per_step

    def __getattr__(self, name: str) -> Any:
        # Accelerate looks for `dataset` and the like here when it saves its state.
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self._loader, name)

    def stop_prefetching(self) -> None:
        self._close()

    def step_is_open(self) -> bool:
        """Asked where a step would end. A subclass may know that something else has ended it."""
        return True

    def _end_step(self) -> None:
        if self.step_is_open():
            super()._end_step()


def metrics_report(names: Collection[str]) -> str:
    return metrics._report(names.__contains__)


def stablehlo_text(exported: "Exported", example: Example) -> str:
    return exported._listing(*example).text


def save_bundle(
    exported: "Exported", folder: str | os.PathLike[str], example: Example, with_text: bool
) -> None:
    exported._save(folder, example, with_text)


def act_as_builtin_xla() -> None:
    first_use.ask()
    builtin_xla.apply(dynamo_backend)


# These import Dynamo or torch.export, which takes seconds, only when they are called.


def dynamo_backend(module: Any, examples: Any, **settings: Any) -> Any:
    from _tarry.backend import backend

    return backend(module, examples, **settings)


def compile_graph(
    module: torch.fx.GraphModule, examples: Sequence[Any]
) -> Callable[[list[Any]], list[Any]]:
    """Compile a graph of ATen ops that may write their operands."""
    from _tarry import backend

    return backend.compile_graph(module, examples, functional=False)


def bytecode(text: str) -> bytes | None:
    from tarry._export import stablehlo_files

    return stablehlo_files.bytecode(text)
