"""Changes how PyTorch dispatches the ops that a graph calls."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from _tarry.torch_internals.frames import hidden_from_dynamo


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    """A graph has its casts in it already, whatever is in force where it is called."""
    return torch._C._DisableAutocast()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """No mode, subclass or autograd sees the ops."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield


def shapes_only() -> contextlib.AbstractContextManager[Any]:
    """New tensors have no values, and ops on them run their fake implementations."""
    return FakeTensorMode(allow_fallback_kernels=False)


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


class Redirect(TorchDispatchMode):
    """Calls its replacement in place of each of some ops."""

    def __init__(self, replacements: dict[Any, Callable[..., Any]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._replacements = replacements

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch's wrapper for that changes itself at its first call, which a tracer would see."""
        return False

    @hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replacements.get(op, op)(*args, **(kwargs or {}))
