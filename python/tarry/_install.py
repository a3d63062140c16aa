"""Registers the device with PyTorch, and applies the environment's settings."""

import atexit
import os
import sys

import torch

from _tarry import engine, environment
from _tarry.native import C
from _tarry.torch_internals import accelerator, beside_cuda, device_patches
from _tarry.torch_internals.optimizers import adam, grad_scaler, sgd
from _tarry.torch_internals.registrations import registrations_are_counted
from tarry._debug import dumps, xla_debug
from tarry._device import device_module, first_use, plugins, steps, workers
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
    has_cuda = _has_cuda()
    plugin, count = plugins.load()
    engine.start()

    def install_the_device() -> None:
        _take_over(plugin, count, asynchronous)
        C.set_jit_mode(mode)
        C.set_eager(eager)
        for observer in observers:
            everyone.add(observer)
        if has_cuda:
            beside_cuda.backward_on_cuda_says_why.apply()

    def install_late() -> None:
        accelerator.check_that_the_slot_is_free()
        install_the_device()
        # Any `torch.manual_seed` so far has missed the device.
        device_module.manual_seed_all(torch.initial_seed())

    if has_cuda and plugin is None and not environment.text("PJRT_DEVICE"):
        first_use.defer(install_late)
    else:
        install_the_device()


def _take_over(plugin: plugins.Plugin | None, count: int, asynchronous: bool) -> None:
    accelerator.register(device_module)
    C.install_device(plugin.native if plugin else None, count, asynchronous or plugin is not None)
    atexit.register(steps.finish_queued_work)
    others = adam.fused_adam, sgd.momentum_starts_at_zero, registrations_are_counted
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
