"""Registers the device with PyTorch, and applies the environment's settings."""

import atexit
import sys
from typing import TYPE_CHECKING

import torch
from torch.utils.backend_registration import rename_privateuse1_backend

from tarry import (
    _adam,
    _cache,
    _device_module,
    _dumps,
    _environment,
    _patches,
    _plugins,
    _process_group,
    _steps,
    _xla_debug,
)
from tarry._dynamo_free import hidden_from_dynamo
from tarry._log import LIBRARY_FOLDERS, compat_folders
from tarry._native import C
from tarry._observers import everyone

if TYPE_CHECKING:
    from tarry._jit import Compiler


@hidden_from_dynamo
def _load_compiler() -> "Compiler":
    # Programs that never compile do not pay for loading LLVM.
    from tarry._jit import Compiler

    return Compiler(_environment.text("_TARRY_CPU"))


def install() -> None:
    # A misspelt setting is refused before PyTorch has been changed.
    mode = _environment.choice("TARRY_JIT", ("always", "auto", "never"), "auto")
    eager = _environment.flag("XLA_USE_EAGER_DEBUG_MODE")
    format = _environment.choice(
        "XLA_SAVE_TENSORS_FMT", _dumps.FORMATS, "text", "Invalid save graph format"
    )
    asynchronous = _environment.flag("TARRY_ASYNC")
    _cache.use_the_environments()
    observers = _xla_debug.observers_in_the_environment()
    if path := _environment.text("XLA_SAVE_TENSORS_FILE"):
        observers.append(_dumps.GraphLog(path, format))
    if "_XLAC" in sys.modules:
        raise ImportError("PyTorch/XLA is imported, and has the device 'xla' in this process")
    owner = torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone":
        raise ImportError(
            f"PyTorch has room for one outside device, and {owner!r} has taken it in this process"
        )

    plugin = _plugins.load()
    count = _plugins.device_count(plugin)
    rename_privateuse1_backend("xla")
    torch._register_device_module("xla", _device_module)
    # The frames of runpy, which `python -m tarry` uses, are no more the user's than ours are.
    library = [*LIBRARY_FOLDERS, *compat_folders(), "<frozen runpy>"]
    C.install(library, _load_compiler, plugin, count, asynchronous or plugin is not None)
    atexit.register(_steps.finish_queued_work)
    C.set_jit_mode(C.JitMode.__members__[mode])
    C.set_eager(eager)
    _patches.apply()
    _process_group.register()
    _steps.end_steps_at_optimizers()
    _adam.fuse_the_default_step()
    for observer in observers:
        everyone.add(observer)
