"""The functions that are attributes of ``torch_xla`` itself."""

import functools
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import tarry
from tarry._compat import (
    Compiled,
    Device,
    Scope,
    checked_options,
    cpu_device_count,
    device_type,
    hidden_from_dynamo,
    index_of,
    join_devices,
    replicas,
)
from torch_xla import _random

# Tarry chose its backend on import, whatever the variable becomes.
HARDWARE = device_type()


def device(index: int | None = None) -> torch.device:
    """Return the current device. An index makes that device the current one."""
    if index is not None:
        torch.accelerator.set_device_index(index_of(index))
    return tarry.device()


def device_count() -> int:
    return torch.accelerator.device_count()


def devices() -> list[torch.device]:
    return [tarry.device(index) for index in range(device_count())]


def real_devices() -> list[str]:
    return [f"{HARDWARE}:{index}" for index in range(device_count())]


@hidden_from_dynamo
def sync(wait: bool = False, reset_scope: bool = True) -> None:
    tarry.sync(wait)


def manual_seed(seed: int, device: Device = None) -> None:
    _random.set_rng_state(seed, device)


def set_custom_compile_options(options: Mapping[str, Any] | None) -> None:
    if options:
        warnings.warn(f"Tarry ignores XLA's compile options: {', '.join(options)}", stacklevel=2)


def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    custom_compile_options: Mapping[str, Any] | None = None,
    *,
    num_different_graphs_allowed: int | None = None,
) -> Any:
    """`tarry.compile`, with the limit under either of its names."""
    if max_different_graphs is None:
        max_different_graphs = num_different_graphs_allowed
    elif num_different_graphs_allowed not in (None, max_different_graphs):
        raise ValueError("max_different_graphs and num_different_graphs_allowed disagree")
    set_custom_compile_options(custom_compile_options)
    options = checked_options(full_graph, name, max_different_graphs)
    return Scope(options, sys._getframe(1)) if f is None else Compiled(f, options)


def step() -> Scope:
    return Scope(checked_options(False, None, None), sys._getframe(1))


def _as_replica(fn: Callable[..., object], *args: Any) -> None:
    # The first collective would be too late for this, since the GPU has run programs by then.
    if HARDWARE == "CUDA" and replicas.world_size() > 1:
        join_devices()
    fn(*args)


def launch(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    """`tarry.launch`, with a process for each device."""
    # Scripts set CPU_NUM_DEVICES after their imports too.
    count = cpu_device_count() if HARDWARE == "CPU" else None
    tarry.launch(
        functools.partial(_as_replica, fn), args, 1 if debug_single_process else count, start_method
    )
