"""The one way to change PyTorch.

A patch is a decorated function whose docstring says why it exists. It checks what it relies on as
it is applied, so that a release of PyTorch which has changed that gives an error and no wrong
result. A test claims it with ``@pytest.mark.patches("its_name")``.
"""

import functools
import importlib
import inspect
import threading
import types
from collections.abc import Callable, Collection
from inspect import Parameter
from pathlib import Path
from typing import Any

import torch

from _tarry.imports import when_imported

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class TorchChanged(RuntimeError):
    """A part of PyTorch that Tarry relies on is not as it was in the releases that it knows."""


def require(holds: object, what: str) -> None:
    """`what` completes "Tarry relies on ..."."""
    if not holds:
        raise TorchChanged(
            f"Tarry relies on {what}, which is not so in PyTorch {torch.__version__}, or another "
            "library has changed it. Install a release of PyTorch that Tarry supports."
        )


class Patch:
    """Replaces each attribute at a dotted path in `module` with what `change` makes of it.

    `apply` does that for good. A ``with`` block does it until the last thread has left.
    """

    def __init__(self, module: str, paths: Collection[str], change: Callable[[Any], Any]) -> None:
        self._module, self._paths, self._change = module, paths, change
        self._lock, self._users = threading.Lock(), 0
        self._undo: list[Callable[[], None]] = []

    def apply(self) -> None:
        """Patch the module now, or once something imports it."""
        # A module that has moved would never be imported, and so never be missed.
        file = Path(torch.__path__[0]).parent.joinpath(*self._module.split("."))
        require(file.is_dir() or file.with_suffix(".py").exists(), f"the module {self._module}")
        when_imported(self._module, self._add_user)

    def __enter__(self) -> None:
        try:
            module = importlib.import_module(self._module)
        except ModuleNotFoundError as error:
            require(error.name != self._module, f"the module {self._module}")
            raise
        self._add_user(module)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            while self._users == 0 and self._undo:
                self._undo.pop()()

    def _add_user(self, module: types.ModuleType) -> None:
        with self._lock:
            if self._users == 0:
                # All are checked before any is changed.
                for owner, name, new in [self._changed(module, path) for path in self._paths]:
                    self._undo.append(_set(owner, name, new))
            self._users += 1

    def _changed(self, module: types.ModuleType, path: str) -> tuple[Any, str, Any]:
        owner: Any = None
        value: Any = module
        for name in path.split("."):
            require(hasattr(value, name), f"there being a {self._module}.{path}")
            owner, value = value, getattr(value, name)
        return owner, name, self._change(value)


def _set(owner: Any, name: str, new: Any) -> Callable[[], None]:
    """Return a function that puts the old value back."""
    old, is_inherited = getattr(owner, name), isinstance(owner, type) and name not in vars(owner)
    setattr(owner, name, new)
    return lambda: delattr(owner, name) if is_inherited else setattr(owner, name, old)


def rewrite(module: str, *paths: str) -> Callable[[Callable[[Any], Any]], Patch]:
    """Make a patch of a function from the old value to the new, which makes its own checks."""
    return functools.partial(Patch, module, paths)


def patch(
    module: str, *paths: str, keywords: Collection[str] = ()
) -> Callable[[Callable[..., Any]], Patch]:
    """Make a patch of a function that takes the original, and then the original's arguments.

    The parameters that it names, and any `keywords` that it looks for among the rest, must be the
    original's. The patched function has the original's name, signature and docstring.
    """

    def decorate(ours: Callable[..., Any]) -> Patch:
        def change(original: Callable[..., Any]) -> Callable[..., Any]:
            _check_parameters(ours, original, keywords)
            return _wrapper(ours, original)

        return Patch(module, paths, change)

    return decorate


def _wrapper(ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def patched(*args: Any, **kwargs: Any) -> Any:
        return ours(original, *args, **kwargs)

    # TorchScript compiles the original's source, and looks its names up in the wrapper's globals.
    names = getattr(original, "__globals__", globals())
    wrapper = types.FunctionType(patched.__code__, names, closure=patched.__closure__)
    return functools.update_wrapper(wrapper, original)


def _check_parameters(
    ours: Callable[..., Any], original: Callable[..., Any], keywords: Collection[str]
) -> None:
    if inspect.isbuiltin(original) or inspect.ismethoddescriptor(original):
        return  # some releases do not tell, and others give a placeholder
    theirs = inspect.signature(original).parameters
    if theirs and all(each.kind in _VARIADIC for each in theirs.values()):
        return  # another library's bare wrapper does not tell either
    _, *taken = inspect.signature(ours).parameters.values()
    named = {each.name: each for each in taken if each.kind not in _VARIADIC}
    kinds = {each.kind for each in taken}
    our_order = [name for name, each in named.items() if each.kind in _POSITIONAL]
    their_order = [name for name, each in theirs.items() if each.kind in _POSITIONAL]

    def accepts(their: Parameter) -> bool:
        if their.name in named:
            return named[their.name].default is not Parameter.empty or their.default is their.empty
        by_place = their.kind in (*_POSITIONAL, Parameter.VAR_POSITIONAL)
        by_name = their.kind not in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL)
        return (not by_place or Parameter.VAR_POSITIONAL in kinds) and (
            not by_name or Parameter.VAR_KEYWORD in kinds
        )

    require(
        our_order == their_order[: len(our_order)]
        and theirs.keys() >= {*named, *keywords}
        and all(map(accepts, theirs.values())),
        f"{original.__qualname__} taking ({', '.join([*named, *keywords])})",
    )
