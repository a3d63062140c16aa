"""Gives torchao's 8-bit product a form for the device.

Its own is made for cuBLAS. It prints its input, to learn whether that is fake, which runs all that
is pending at every layer. For odd sizes it also moves both matrices to the CPU.
"""

import functools
from typing import Any

import torch

from _tarry.imports import when_imported


def _patch(module: Any) -> None:
    if original := getattr(module, "safe_int_mm", None):

        @functools.wraps(original)
        def safe_int_mm(input: torch.Tensor, mat2: torch.Tensor) -> Any:
            if input.device.type == "xla":
                return input.to(torch.int32) @ mat2.to(torch.int32)
            return original(input, mat2)

        module.safe_int_mm = safe_int_mm


def multiply_on_the_device() -> None:
    when_imported("torchao.kernel.intmm", _patch)
