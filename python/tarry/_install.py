"""Registers the device with PyTorch, and applies the environment's settings."""

import atexit
import os
import sys
import warnings

import torch

from _tarry import engine, environment
from _tarry.native import C
from _tarry.torch_internals import accelerator, adam, device_patches, grad_scaler
from _tarry.torch_internals.registrations import registrations_are_counted
from tarry._debug import dumps, xla_debug
from tarry._device import device_module, plugins, steps, workers
from tarry._device.observers import everyone
from tarry._distributed import process_group
from tarry._integrations import (
    accelerate,
    cpu_models,
    generation,
    ipython,
    lightning,
    sentence_transformers,
    torchao,
    transformers,
)

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


def _has_cuda() -> bool:
    # Asking CUDA itself would start it, and a child that is forked later could not use it.
    if _ASK_NVML in os.environ:
        return torch.cuda.is_available()
    os.environ[_ASK_NVML] = "1"
    try:
        return torch.cuda.is_available()
    finally:
        del os.environ[_ASK_NVML]


def install() -> None:
    # A misspelt setting is refused before PyTorch has been changed.
    mode = engine.jit_mode()
    eager = environment.flag("XLA_USE_EAGER_DEBUG_MODE")
    format = environment.choice(
        "XLA_SAVE_TENSORS_FMT", dumps.FORMATS, "text", "Invalid save graph format"
    )
    asynchronous = environment.flag("TARRY_ASYNC")
    observers = xla_debug.observers_in_the_environment()
    if path := environment.text("XLA_SAVE_TENSORS_FILE"):
        observers.append(dumps.GraphLog(path, format))
    if "_XLAC" in sys.modules:
        raise ImportError("PyTorch/XLA is imported, and has the device 'xla' in this process")
    accelerator.check_that_the_slot_is_free()
    if plugins.device_type() != "CUDA" and _has_cuda():
        warnings.warn(
            "`import tarry` makes 'xla' PyTorch's one accelerator, so backward passes on CUDA "
            "tensors cannot work in this process. To use Tarry beside CUDA, leave the import out "
            'and call torch.compile(model, backend="tarry") on CPU tensors.',
            stacklevel=3,
        )

    plugin, count = plugins.load()
    engine.start()
    accelerator.register(device_module)
    C.install_device(plugin.native if plugin else None, count, asynchronous or plugin is not None)
    atexit.register(steps.finish_queued_work)
    C.set_jit_mode(mode)
    C.set_eager(eager)
    others = adam.fused_adam, registrations_are_counted
    for patch in (*accelerator.PATCHES, *device_patches.PATCHES, *grad_scaler.PATCHES, *others):
        patch.apply()
    for integration in (
        accelerate,
        cpu_models,
        generation,
        ipython,
        lightning,
        sentence_transformers,
        torchao,
        transformers,
    ):
        integration.install()
    process_group.register()
    workers.send_storages_by_value()
    steps.end_steps_at_optimizers()
    for observer in observers:
        everyone.add(observer)
