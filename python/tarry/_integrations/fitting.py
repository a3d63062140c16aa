"""How an integration joins its library: once that is imported, and wholly or not at all."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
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
        if library in _warned:
            return
        _warned.add(library)
        message = (
            f"Tarry's integration does not fit this release of {library}, which goes on without "
            f"it ({type(error).__name__}: {error})"
        )
        try:
            warnings.warn(message, stacklevel=1)
        except UserWarning:  # as an error it would fail the library's import
            print(message, file=sys.stderr)


def integrate(pattern: str, changes: Callable[[Any], Iterable[Change]]) -> None:
    """Make the `changes` of each module whose name matches, unless listing them fails."""

    def fit(module: Any) -> None:
        with unless_misfit(module.__name__.partition(".")[0]):
            for change in list(changes(module)):
                setattr(*change)

    when_imported(pattern, fit)


def amended(owner: Any, name: str, amend: Callable[..., Any]) -> Change:
    """The function still runs, and `amend` then gets its result and its arguments."""
    old = inspect.getattr_static(owner, name)
    is_cached = isinstance(old, functools.cached_property)
    original = old.func if is_cached else old
    if not callable(original):
        raise TypeError(f"{name} is no longer a function")
    library = getattr(owner, "__module__", owner.__name__).partition(".")[0]

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with unless_misfit(library):
            return amend(result, *args, **kwargs)
        return result

    if not is_cached:
        return owner, name, function
    cached = functools.cached_property(function)
    cached.__set_name__(owner, name)
    return owner, name, cached
