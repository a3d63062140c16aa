"""Lets Hugging Face's `kernels` package accept the device, for which it then has no kernels.

Transformers asks it for kernels when a pretrained model changes mode, and it refuses a device that
is not in its list.
"""

import functools
from typing import Any

from _tarry.imports import when_imported


def _patch(module: Any) -> None:
    if validate := getattr(module, "_validate_device_type", None):

        @functools.wraps(validate)
        def admit_the_device(device_type: str) -> None:
            if device_type != "xla":
                validate(device_type)

        module._validate_device_type = admit_the_device


def allow_the_device() -> None:
    when_imported("kernels*.kernelize", _patch)
