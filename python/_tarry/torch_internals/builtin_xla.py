"""Where programs for PyTorch/XLA expect PyTorch's built-in XLA device, and not an outside one.

Only importing ``torch_xla`` applies these.
"""

from collections.abc import Callable
from typing import Any

import torch

from _tarry.native import is_on_device
from _tarry.torch_internals.patching import patch, require, rewrite

_KEYS = {
    "XLA": "PrivateUse1",
    "AutogradXLA": "AutogradPrivateUse1",
    "AutocastXLA": "AutocastPrivateUse1",
}


@patch("torch.library", "Library.impl")
def kernels_for_xla(
    original: Any, self: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any
) -> Any:
    """A kernel for the built-in dispatch keys would never be called."""
    key = _KEYS.get(dispatch_key or self.dispatch_key, dispatch_key)
    if self.dispatch_key in _KEYS:
        # A library that was made for one key takes no other.
        self = vars(self).setdefault("_for_tarry", torch.library.Library(self.ns, "IMPL"))
    return original(self, op_name, fn, key, **options)


@rewrite("torch", "Tensor.is_xla")
def is_xla(_: object) -> property:
    """PyTorch's own looks for the built-in dispatch key."""
    return property(is_on_device)


def apply(backend: Callable[..., Any]) -> None:
    """`backend` becomes Dynamo's ``"openxla"``."""

    @rewrite("torch._dynamo.backends.torchxla", "openxla")
    def openxla(_: object) -> Any:
        """PyTorch's own would drop effects, and leave writes to inputs for a later program."""
        from torch._dynamo.backends.registry import _COMPILER_FNS

        require("openxla" in _COMPILER_FNS, "Dynamo having a backend named 'openxla'")
        backend._tags = ()  # type: ignore[attr-defined]
        _COMPILER_FNS["openxla"] = backend
        return backend

    for each in (kernels_for_xla, is_xla, openxla):
        each.apply()
