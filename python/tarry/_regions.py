"""Compiled regions: code that runs as one program, with its graphs counted."""

import functools
import inspect
import operator
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Hashable
from dataclasses import astuple, dataclass
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

import torch

from _tarry.native import C
from _tarry.torch_internals.frames import untraced
from tarry._debug.log import python_frames
from tarry._debug.xla_debug import report_graph_break
from tarry._device import closures, first_use, steps
from tarry._device.observers import everyone
from tarry._errors import GraphBreakError

P = ParamSpec("P")
R = TypeVar("R")


class _Tries:
    """The trie of each function, which dies with it. Keys are ids, since equal is not the same."""

    def __init__(self) -> None:
        self._tries: weakref.WeakValueDictionary[Hashable, C.GraphTrie] = (
            weakref.WeakValueDictionary()
        )
        self._held: dict[Hashable, tuple[C.GraphTrie, list[weakref.ref[Any]]]] = {}

    def of(self, *owners: object, detail: Hashable = None) -> C.GraphTrie:
        key = (*map(id, owners), detail)
        trie = self._tries.setdefault(key, C.GraphTrie())
        if key not in self._held:

            def forget(_: object) -> None:
                self._held.pop(key, None)
                self._tries.pop(key, None)

            try:
                self._held[key] = trie, [weakref.ref(owner, forget) for owner in owners]
            except TypeError:
                # Then the trie lasts as long as a wrapper, which also keeps the ids from reuse.
                return trie
        return trie


_tries = _Tries()


@dataclass(frozen=True)
class _Options:
    full_graph: bool
    name: str | None
    limit: int | None

    def apply_to(self, trie: C.GraphTrie) -> C.GraphTrie:
        if self.limit is not None:
            trie.set_limit(min(self.limit, sys.maxsize))
        return trie


@untraced
def _enter(trie: C.GraphTrie, name: str, full_graph: bool, will_repeat: bool = False) -> C.Region:
    if closures.waiting and not C.in_region():
        C.sync()
        closures.run()
    return C.enter_region(trie, name, full_graph, True, will_repeat)


@untraced
def _leave(region: C.Region, error: BaseException | None) -> None:
    if isinstance(error, GraphBreakError) and not hasattr(error, "_reported"):
        error._reported = True  # type: ignore[attr-defined]
        inside = [
            f"{f.name} ({f.filename}:{f.lineno})" for f in traceback.extract_tb(error.__traceback__)
        ]
        report_graph_break([*inside[:0:-1], *python_frames()])
    region.leave(error is None)
    if (everyone.observers or closures.waiting) and not C.in_region():
        steps.end_step()


# Pickles of version 0.1.0 name this class and `_Options`, and call the constructor.
class Compiled(Generic[P, R]):
    """A function, method or module whose every call is a compiled region."""

    __wrapped__: Callable[P, R]
    _maker = "tarry.compile"
    _will_repeat = False

    def __init__(self, function: Callable[P, R], options: _Options) -> None:
        if isinstance(function, Compiled):
            function = function.__wrapped__
        if not callable(function):
            raise TypeError(
                f"{self._maker} needs a function or module, not {type(function).__name__}"
            )
        if any(test(function) for test in _SUSPENDS):
            raise TypeError(
                f"{self._maker} cannot wrap a generator or coroutine: its body runs later"
            )
        functools.update_wrapper(self, function, updated=())
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        if isinstance(function, torch.nn.Module):
            self.__signature__ = inspect.signature(function.forward)
        # A bound method is a new object each time that it is looked up.
        owners = (
            (function.__func__, function.__self__) if inspect.ismethod(function) else (function,)
        )
        self._options, self._trie = options, options.apply_to(_tries.of(*owners))

    @property
    def num_graphs(self) -> int:
        """How many different sequences of ops the function has traced."""
        return self._trie.graphs()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._in_region(self.__wrapped__, args, kwargs)

    def _in_region(self, function: Callable[..., R], args: Any, kwargs: Any) -> R:
        region = _enter(
            self._trie,
            self._options.name or self.__name__,
            self._options.full_graph,
            self._will_repeat,
        )
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            _leave(region, error)
            raise
        else:
            _leave(region, None)
        finally:
            # Ctrl-C may have stopped `_leave` at its first line.
            region.close()
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if isinstance(self.__wrapped__, staticmethod) or instance is None:
            return self
        return types.MethodType(self, instance) if inspect.isfunction(self.__wrapped__) else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        # Pickle finds a decorated function under its own name, where this now stands.
        if getattr(sys.modules.get(self.__module__), self.__name__, None) is self:
            return self.__name__
        return compile, (self.__wrapped__, *astuple(self._options))

    def __repr__(self) -> str:
        return f"{self._maker}({self.__wrapped__!r})"


_SUSPENDS = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)


class Scope:
    """A decorator, or a context manager whose graphs are counted by the line that made it."""

    def __init__(self, options: _Options, caller: types.FrameType) -> None:
        self._options, self._code, self._instruction = options, caller.f_code, caller.f_lasti
        self._open = threading.local()

    def __call__(self, function: Callable[P, R]) -> Compiled[P, R]:
        return Compiled(function, self._options)

    @functools.cached_property
    def _trie(self) -> C.GraphTrie:
        return self._options.apply_to(_tries.of(self._code, detail=self._instruction))

    @property
    def num_graphs(self) -> int:
        """How many different sequences of ops the block has traced."""
        return self._trie.graphs()

    def __enter__(self) -> Self:
        name = self._options.name or self._code.co_name
        region = _enter(self._trie, name, self._options.full_graph)
        vars(self._open).setdefault("regions", []).append(region)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        _leave(self._open.regions.pop(), error)


@overload
def compile(
    f: Callable[P, R],
    full_graph: bool = ...,
    name: str | None = ...,
    max_different_graphs: int | None = ...,
) -> Compiled[P, R]: ...
@overload
def compile(
    f: None = ...,
    full_graph: bool = ...,
    name: str | None = ...,
    max_different_graphs: int | None = ...,
) -> Scope: ...
def compile(
    f: Callable[P, R] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
) -> Compiled[P, R] | Scope:
    """Run a function, or a ``with`` block, as one program. Earlier pending work runs first.

    Args:
        f: The function. Without it, the result is a decorator or a context manager.
        full_graph: Whether reading a value inside raises `GraphBreakError`.
        name: The graph's label in dumps and reports.
        max_different_graphs: The op that would start one graph more raises `GraphLimitError`.

    Example:
        >>> @tarry.compile(full_graph=True)
        ... def norm(x):
        ...     return x.square().sum().sqrt()
        >>> norm(torch.tensor([3.0, 4.0]).to("xla")).item()
        5.0
    """
    options = checked_options(full_graph, name, max_different_graphs)
    return Scope(options, sys._getframe(1)) if f is None else Compiled(f, options)


def checked_options(full_graph: bool, name: str | None, limit: int | None) -> _Options:
    first_use.ask()
    if limit is not None:
        rule = f"max_different_graphs is {limit!r}, but must be None or an integer of at least 1"
        if isinstance(limit, bool) or not hasattr(limit, "__index__"):
            raise TypeError(rule)
        if (limit := operator.index(limit)) < 1:
            raise ValueError(rule)
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name is {name!r}, but must be None or a string")
    # A name is one line of the logs.
    return _Options(bool(full_graph), name and " ".join(name.splitlines()), limit)
