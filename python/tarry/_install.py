"""Registers the device with PyTorch, and applies the environment's settings."""

import atexit
import sys
from typing import TYPE_CHECKING

import torch
from torch.utils.backend_registration import rename_privateuse1_backend

from _tarry import cache, environment
from _tarry.folders import LIBRARY_FOLDERS
from _tarry.native import C
from _tarry.torch_internals import adam, device_patches
from _tarry.torch_internals.frames import hidden_from_dynamo
from tarry._debug import dumps, xla_debug
from tarry._debug.log import compat_folders
from tarry._device import device_module, plugins, steps
from tarry._device.observers import everyone
from tarry._distributed import process_group
from tarry._integrations import hub_kernels

if TYPE_CHECKING:
    from _tarry.jit import Compiler


@hidden_from_dynamo
def _load_compiler() -> "Compiler":
    # Programs that never compile do not pay for loading LLVM.
    from _tarry.jit import Compiler

    return Compiler(environment.text("_TARRY_CPU"))


def install() -> None:
    # A misspelt setting is refused before PyTorch has been changed.
    mode = environment.choice("TARRY_JIT", ("always", "auto", "never"), "auto")
    eager = environment.flag("XLA_USE_EAGER_DEBUG_MODE")
    format = environment.choice(
        "XLA_SAVE_TENSORS_FMT", dumps.FORMATS, "text", "Invalid save graph format"
    )
    asynchronous = environment.flag("TARRY_ASYNC")
    cache.use_the_environments()
    observers = xla_debug.observers_in_the_environment()
    if path := environment.text("XLA_SAVE_TENSORS_FILE"):
        observers.append(dumps.GraphLog(path, format))
    if "_XLAC" in sys.modules:
        raise ImportError("PyTorch/XLA is imported, and has the device 'xla' in this process")
    owner = torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone":
        raise ImportError(
            f"PyTorch has room for one outside device, and {owner!r} has taken it in this process"
        )

    plugin = plugins.load()
    count = plugins.device_count(plugin)
    rename_privateuse1_backend("xla")
    torch._register_device_module("xla", device_module)
    # The frames of runpy, which `python -m tarry` uses, are no more the user's than ours are.
    library = [*LIBRARY_FOLDERS, *compat_folders(), "<frozen runpy>"]
    C.install(library, _load_compiler, plugin, count, asynchronous or plugin is not None)
    atexit.register(steps.finish_queued_work)
    C.set_jit_mode(C.JitMode.__members__[mode])
    C.set_eager(eager)
    device_patches.apply()
    hub_kernels.allow_the_device()
    process_group.register()
    steps.end_steps_at_optimizers()
    adam.fuse_the_default_step()
    for observer in observers:
        everyone.add(observer)
