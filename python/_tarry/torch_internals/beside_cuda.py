"""For processes in which CUDA is usable. PyTorch has one accelerator, which it or the device is."""

import types
from collections.abc import Callable
from typing import Any

import torch

from _tarry.torch_internals.patching import patch

_WHY = (
    "A backward pass on CUDA tensors cannot work in this process. PyTorch has one accelerator, and "
    "that became Tarry's device when the program first used 'xla', or imported tarry with "
    "PJRT_DEVICE set. Keep the model on one of the two. With PJRT_DEVICE=CUDA, 'xla' is the GPU."
)


@patch("torch.autograd", "_engine_run_backward")
def backward_on_cuda_says_why(original: Any, t_outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Autograd wants a stream for a CUDA tensor, has one only for the accelerator, and asserts."""
    if any(isinstance(each, torch.Tensor) and each.is_cuda for each in t_outputs):
        raise RuntimeError(_WHY)
    try:
        return original(t_outputs, *args, **kwargs)
    except RuntimeError as error:
        if "INTERNAL ASSERT" in str(error) and "_stream" in str(error):
            raise RuntimeError(_WHY) from error
        raise


def call_at_first_use(install: Callable[[], None]) -> None:
    def from_device_module(name: str) -> Any:
        # Tools that look through all modules ask for names such as `__file__`.
        if name.startswith("_"):
            raise AttributeError(name)
        install()
        return getattr(torch.get_device_module("xla"), name)

    placeholder = types.ModuleType("torch.xla")
    vars(placeholder)["__getattr__"] = from_device_module
    vars(torch)["xla"] = placeholder

    @patch("torch.distributed.distributed_c10d", "BackendConfig.__init__")
    def process_group_is_a_use(original: Any, self: Any, backend: str) -> None:
        """There is no backend "xla" until the device is installed."""
        if "xla" in backend:
            install()
        original(self, backend)

    process_group_is_a_use.apply()
