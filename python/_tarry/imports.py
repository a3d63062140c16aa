"""Patches a module when it is imported, since importing it at start-up would be slow."""

import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

Patch = Callable[[Any], object]


class _Finder:
    def __init__(self) -> None:
        self.patches: list[tuple[str, Patch]] = []

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        patches = [patch for pattern, patch in self.patches if fnmatchcase(name, pattern)]
        spec = PathFinder.find_spec(name, path, target) if patches else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                for patch in patches:
                    patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


_finder = _Finder()


def when_imported(pattern: str, patch: Patch) -> None:
    """Call `patch` with each module whose name matches, now or once it has been imported."""
    if pattern in sys.modules:
        patch(sys.modules[pattern])
        return
    for name, module in list(sys.modules.items()):
        if fnmatchcase(name, pattern):
            patch(module)
    if not _finder.patches:
        sys.meta_path.insert(0, _finder)
    _finder.patches.append((pattern, patch))
