"""Lets Hugging Face's `kernels` package accept the device, for which it then has no kernels.

Transformers asks it for kernels when a pretrained model changes mode, and it refuses a device that
is not in its list. It is patched when it is imported, since importing it here would be slow.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def _is_ours_to_patch(name: str) -> bool:
    return name.startswith("kernels.") and name.endswith(".kernelize")


def _patch(module: Any) -> None:
    if validate := getattr(module, "_validate_device_type", None):
        module._validate_device_type = lambda kind: None if kind == "xla" else validate(kind)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if _is_ours_to_patch(name) else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def allow_the_device() -> None:
    for name in filter(_is_ours_to_patch, list(sys.modules)):
        _patch(sys.modules[name])
    sys.meta_path.insert(0, _Finder())
