"""How an integration joins its library: once that is imported, and wholly or not at all."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from _tarry.imports import when_imported

# An object, the name of one of its attributes, and the value that this is to have.
Change = tuple[Any, str, Any]

_warned: set[str] = set()


@contextlib.contextmanager
def unless_misfit(library: str) -> Iterator[None]:
    """Libraries change their insides, and that must cost no more than the integration."""
    try:
        yield
    except Exception as error:
        message = (
            f"Tarry's integration does not fit this release of {library}, which goes on without "
            f"it ({type(error).__name__}: {error})"
        )
        if message in _warned:
            return
        _warned.add(message)
        try:
            warnings.warn(message, stacklevel=1)
        except UserWarning:  # as an error it would fail the library's import
            print(message, file=sys.stderr)


def integrate(
    pattern: str, changes: Callable[[Any], Iterable[Change]], optional: bool = False
) -> None:
    """Make the `changes` of each module whose name matches, unless listing them fails.

    A release without the module is a misfit, unless that is `optional`.
    """
    library, *path = pattern.split(".")

    def fit(module: Any) -> None:
        with unless_misfit(module.__name__.partition(".")[0]):
            for change in list(changes(module)):
                setattr(*change)

    def look_for_module(package: Any) -> None:
        """A module that has moved would never be imported, and so never be missed."""
        with unless_misfit(library):
            files = (Path(folder, *path) for folder in package.__path__)
            if not any(file.is_dir() or file.with_suffix(".py").exists() for file in files):
                raise ModuleNotFoundError(f"No module named {pattern!r}")

    when_imported(pattern, fit)
    if path and not optional:
        when_imported(library, look_for_module)


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Change:
    """`wrapper` runs in place of the function or property, and gets that and its arguments."""
    old = inspect.getattr_static(owner, name)
    original = old
    if isinstance(old, functools.cached_property):
        original = old.func
    elif isinstance(old, property):
        original = old.fget
    if not callable(original):
        raise TypeError(f"{name} is no longer a function")

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    if isinstance(old, functools.cached_property):
        cached = functools.cached_property(function)
        cached.__set_name__(owner, name)
        return owner, name, cached
    return owner, name, old.getter(function) if isinstance(old, property) else function


def amended(owner: Any, name: str, amend: Callable[..., Any]) -> Change:
    """The function still runs, and `amend` then gets its result and its arguments."""
    library = getattr(owner, "__module__", owner.__name__).partition(".")[0]

    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with unless_misfit(library):
            return amend(result, *args, **kwargs)
        return result

    return wrapped(owner, name, wrapper)


def everywhere(change: Change) -> Iterator[Change]:
    """Also change the modules that imported the function by name before Tarry was imported."""
    owner, name, new = change
    old = getattr(owner, name)
    for module in list(sys.modules.values()):
        # A plain `getattr` would make lazy modules load.
        if inspect.getattr_static(module, name, None) is old:
            yield module, name, new
