"""Loads the extension, once it is known to match the installed PyTorch."""

import torch

from _tarry._built_for import TORCH


def _check_torch() -> None:
    installed = torch.__version__.split("+")[0]
    if installed != TORCH:
        raise ImportError(
            f"Tarry was built for PyTorch {TORCH}, but PyTorch {installed} is installed. "
            f"Install torch=={TORCH}, or rebuild Tarry against this one with "
            "`pip install --no-build-isolation`."
        )


_check_torch()

import _tarry._C as C  # noqa: E402

__all__ = ["DEVICE", "C", "is_on_device"]

# The device, by the name that it has whether or not `import tarry` has made it "xla".
DEVICE = torch.device("privateuseone")


def is_on_device(value: object) -> bool:
    return isinstance(value, (torch.Tensor, torch.UntypedStorage)) and value.device.type == "xla"
