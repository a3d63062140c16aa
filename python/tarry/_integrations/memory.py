"""Frees the device's memory between the tries of a batch-size finder."""

import sys

import torch

from tarry._device import device_module


def release() -> None:
    """Pending ops hold their operands until a flush, even if nothing needs their results."""
    is_after_failure = sys.exception() is not None
    try:
        device_module.synchronize()
    except torch.OutOfMemoryError:
        # The finder is handling the failure of the try that left this work.
        if not is_after_failure:
            raise
    except RuntimeError as error:
        # A child that cannot use the device has no work on it, and may still train on the CPU.
        if "forked child" not in str(error):
            raise
    device_module.empty_cache()
