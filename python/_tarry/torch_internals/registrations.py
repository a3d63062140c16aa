"""Notices when an op gets another kernel, of which the dispatcher tells nobody."""

from typing import Any

import torch

from _tarry.torch_internals.patching import patch

_count = 0


def kernel_registrations() -> tuple[int, int]:
    """Return a value that changes whenever Python adds, replaces or removes a kernel."""
    return _count, len(torch.library._impls)


@patch("torch.library", "Library.impl", "Library.fallback", "CustomOpDef.register_autograd")
def registrations_are_counted(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A replay of a captured call would keep the ops that the earlier kernel called."""
    global _count
    try:
        return original(*args, **kwargs)
    finally:
        _count += 1
