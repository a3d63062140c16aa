"""Where programs for PyTorch/XLA expect PyTorch's built-in XLA device, and not an outside one."""

import functools
import sys
from typing import Any

import torch

from _tarry.imports import when_imported

_KEYS = {
    "XLA": "PrivateUse1",
    "AutogradXLA": "AutogradPrivateUse1",
    "AutocastXLA": "AutocastPrivateUse1",
}


def dynamo_backend(module: Any, examples: Any, **settings: Any) -> Any:
    from _tarry.backend import backend

    return backend(module, examples, **settings)


def _replace_openxla(_: Any) -> None:
    """PyTorch's own would drop effects, and leave each write to an input for a later program."""
    dynamo_backend._tags = ()  # type: ignore[attr-defined]
    sys.modules["torch._dynamo.backends.registry"]._COMPILER_FNS["openxla"] = dynamo_backend


def _register_kernels_for_the_device() -> None:
    register: Any = torch.library.Library.impl

    @functools.wraps(register)
    def impl(self: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        key = _KEYS.get(dispatch_key or self.dispatch_key, dispatch_key)
        if self.dispatch_key in _KEYS:
            # A library that was made for one key takes no other.
            self = vars(self).setdefault("_for_tarry", torch.library.Library(self.ns, "IMPL"))
        register(self, op_name, fn, key, **options)

    torch.library.Library.impl = impl  # type: ignore[method-assign]


def apply() -> None:
    when_imported("torch._dynamo.backends.torchxla", _replace_openxla)
    _register_kernels_for_the_device()
    torch.Tensor.is_xla = property(lambda self: self.device.type == "xla")  # type: ignore[attr-defined]
