"""The functions that are attributes of ``torch_xla`` itself."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import tarry
from _tarry.torch_internals.frames import hidden_from_dynamo
from tarry import _regions
from tarry._device import device_module, plugins, steps
from torch_xla import _random

# Tarry chose its backend on import, whatever the variable becomes.
HARDWARE = plugins.device_type()


def device(index: int | None = None) -> torch.device:
    """Return the current device. An index makes that device the current one."""
    if index is not None:
        device_module.set_device(index)
    return tarry.device()


def device_count() -> int:
    return device_module.device_count()


def devices() -> list[torch.device]:
    return [tarry.device(index) for index in range(device_count())]


def real_devices() -> list[str]:
    return [f"{HARDWARE}:{index}" for index in range(device_count())]


@hidden_from_dynamo
def sync(wait: bool = False, reset_scope: bool = True) -> None:
    steps.sync(wait)


def manual_seed(seed: int, device: device_module.Device = None) -> None:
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
    options = _regions.checked_options(full_graph, name, max_different_graphs)
    return _regions.Scope(options, sys._getframe(1)) if f is None else _regions.Compiled(f, options)


def step() -> _regions.Scope:
    return _regions.Scope(_regions.checked_options(False, None, None), sys._getframe(1))


def launch(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    """`tarry.launch`, with a process for each device."""
    # Scripts set CPU_NUM_DEVICES after their imports too.
    count = plugins.cpu_device_count() if HARDWARE == "CPU" else None
    tarry.launch(fn, args, 1 if debug_single_process else count, start_method)
