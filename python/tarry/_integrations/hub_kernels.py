"""Lets Hugging Face's `kernels` package accept the device, for which it then has no kernels.

Transformers asks it for kernels when a pretrained model changes mode, and it refuses a device that
is not in its list.
"""

from typing import Any

from _tarry.imports import when_imported


def _patch(module: Any) -> None:
    if validate := getattr(module, "_validate_device_type", None):
        module._validate_device_type = lambda kind: None if kind == "xla" else validate(kind)


def allow_the_device() -> None:
    when_imported("kernels*.kernelize", _patch)
