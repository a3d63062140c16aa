"""Frees the device's memory between the tries of a batch-size finder."""

import sys

import torch

from _tarry.native import C
from tarry._device import device_module


def release() -> None:
    """Pending ops hold their operands until a flush, even if nothing needs their results."""
    # A child that cannot use the device has no work on it, and may still train on the CPU.
    if C.is_in_bad_fork():
        return
    is_after_failure = sys.exception() is not None
    try:
        device_module.synchronize()
    except torch.OutOfMemoryError:
        # The finder is handling the failure of the try that left this work.
        if not is_after_failure:
            raise
    device_module.empty_cache()
