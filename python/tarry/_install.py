"""Registers the device with PyTorch."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.utils.backend_registration import rename_privateuse1_backend

from tarry import _device_module, _steps
from tarry._native import C

if TYPE_CHECKING:
    from tarry._jit import Compiler


def _jit_mode() -> C.JitMode:
    name = os.environ.get("TARRY_JIT") or "auto"
    if name not in C.JitMode.__members__:
        raise ValueError(f"TARRY_JIT is {name!r}, but must be one of: always, auto, never")
    return C.JitMode.__members__[name]


def _load_compiler() -> "Compiler":
    # Programs that never compile do not pay for loading LLVM.
    from tarry._jit import Compiler

    return Compiler(os.environ.get("_TARRY_CPU"))


def install() -> None:
    mode = _jit_mode()
    owner = torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone":
        raise ImportError(
            f"PyTorch has room for one outside device, and {owner!r} has taken it in this process"
        )
    rename_privateuse1_backend("xla")
    torch._register_device_module("xla", _device_module)
    folders = [str(Path(file).parent) + os.sep for file in (torch.__file__, __file__)]
    C.install(folders, _load_compiler)
    C.set_jit_mode(mode)
    _steps.end_steps_at_optimizers()
