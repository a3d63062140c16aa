"""Takes a call's values apart into tensors and a key, and builds such values again."""

import enum
import functools
import numbers
import pathlib
import types
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import nn

from _tarry.native import is_on_device

# Looking through more than this at each call would take longer than most functions do.
MAX_ITEMS = 20_000
# A CPU tensor counts as a plain value, since what is done with it is not recorded.
MAX_HOST_ELEMENTS = 16

_EXACT = {type(None), str, bytes, torch.dtype, torch.device}
_VALUES: tuple[Any, ...] = (
    *_EXACT,
    *(enum.Enum, range, frozenset, pathlib.PurePath, torch.layout, torch.memory_format),
    types.EllipsisType,
)
_IDENTITIES = (
    *(nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.Generator),
    *(type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType),
)
# Python's flag of a class that a `class` statement made, whose state can all be seen.
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Unreplayable(Exception):
    """Says why, in words that can follow "because"."""


class Identity:
    """Equal only for the same object, whatever its class makes of equality."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


@functools.lru_cache(maxsize=1024)
def slot_names(kind: Any) -> tuple[str, ...] | None:
    """Return None if its instances have state that Python cannot see."""
    visible = (object, tuple, list, dict, types.SimpleNamespace)
    for base in kind.__mro__:
        is_python = base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        is_container = base in visible or issubclass(base, tuple | dict)
        if (not is_python and not is_container) or base.__module__ == "pybind11_builtins":
            return None
    return tuple(
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    )


def attributes(value: Any) -> dict[str, Any]:
    own: dict[str, Any] = getattr(value, "__dict__", {})
    if slots := slot_names(type(value)):  # type: ignore[arg-type]
        return own | {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return own


class Flattened:
    """Two values have equal keys if they differ only in their tensors on the device."""

    def __init__(self, value: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self.containers: list[Any] = []  # that can change, and so have an identity
        self.identities: list[Any] = []
        self._key: list[Any] = []
        self._seen: dict[int, int] = {}
        self._add(value)
        self.key = tuple(self._key)

    def _add(self, value: Any) -> None:
        kind, key = type(value), self._key
        if kind in _EXACT:
            key.append(value)
        elif kind is int or kind is bool:
            key += kind, value
        elif kind is tuple:
            key += kind, len(value)
            for each in value:
                self._add(each)
        elif (earlier := self._seen.get(id(value))) is not None:
            key += Flattened, earlier
        elif isinstance(value, torch.Tensor):
            self._add_tensor(value)
        else:
            _adder_for(kind)(self, value)  # type: ignore[arg-type]

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        if type(tensor) not in (torch.Tensor, nn.Parameter):
            raise Unreplayable(f"it is given or returns a {type(tensor).__name__}")
        if is_on_device(tensor):
            self._seen[id(tensor)] = len(self._key)
            self._key.append(torch.Tensor)
            self.tensors.append(tensor)
        elif tensor.is_cpu and tensor.numel() <= MAX_HOST_ELEMENTS and not tensor.requires_grad:
            self._key += tensor.dtype, tensor.shape, repr(tensor.tolist())
        else:
            raise Unreplayable(f"it is given or returns a tensor on {tensor.device}")

    def _add_number(self, value: Any) -> None:
        # As text, NaN equals itself and the two zeros differ.
        self._key += type(value), repr(value)

    def _add_value(self, value: Any) -> None:
        self._key += type(value), frozenset(value) if isinstance(value, set) else value

    def _add_identity(self, value: Any) -> None:
        self._key.append(Identity(value))
        self.identities.append(value)

    def _add_parts(self, value: slice | types.MethodType) -> None:
        self._key.append(type(value))
        is_slice = isinstance(value, slice)
        names = ("start", "stop", "step") if is_slice else ("__func__", "__self__")
        self._add(tuple(getattr(value, name) for name in names))

    def _add_container(self, value: Any) -> None:
        key, add = self._key, self._add
        if len(key) + (len(value) if isinstance(value, list | dict) else 0) > MAX_ITEMS:
            raise Unreplayable(f"its arguments or results hold more than {MAX_ITEMS} values")
        self._seen[id(value)] = len(key)
        self.containers.append(value)
        named = attributes(value)
        key += type(value), tuple(named)
        for each in named.values():
            add(each)
        if isinstance(value, dict):
            add(tuple(dict.keys(value)))
            add(tuple(dict.values(value)))
        elif isinstance(value, tuple | list):
            add(tuple(value))

    def _refuse(self, value: Any) -> None:
        raise Unreplayable(f"it cannot compare a {type(value).__name__} with an earlier one")


@functools.lru_cache(maxsize=1024)
def _adder_for(kind: Any) -> Callable[[Flattened, Any], None]:
    if issubclass(kind, (*_VALUES, set)):
        return Flattened._add_value
    if issubclass(kind, numbers.Number | np.generic):
        return Flattened._add_number
    if issubclass(kind, _IDENTITIES) or kind is object:
        return Flattened._add_identity
    if kind in (slice, types.MethodType):
        return Flattened._add_parts
    return Flattened._refuse if slot_names(kind) is None else Flattened._add_container


# Is given a launch's results, and its arguments.
Builder = Callable[[list[torch.Tensor], Flattened], Any]


def builder_of(
    result: Any, made: list[torch.Tensor], arguments: Flattened, outside: Collection[int]
) -> Builder:
    """Return what builds a value like `result`, with other tensors in place of those `made`.

    What came from the arguments comes from the launch's. The objects whose ids are in `outside`
    are older than the call, and are returned themselves.
    """
    known: dict[int, Builder] = {}
    for i, tensor in enumerate(made):
        known[id(tensor)] = lambda results, _, i=i: results[i]  # type: ignore[misc]
    for i, tensor in enumerate(arguments.tensors):
        known[id(tensor)] = lambda _, given, i=i: given.tensors[i]  # type: ignore[misc]
    for i, container in enumerate(arguments.containers):
        known[id(container)] = lambda _, given, i=i: given.containers[i]  # type: ignore[misc]

    def plan(value: Any) -> Builder:
        if id(value) in known:
            return known[id(value)]
        if isinstance(value, torch.Tensor) and value.is_cpu and id(value) not in outside:
            raise Unreplayable("it returns a tensor that it made on the CPU")
        is_container = _adder_for(type(value)) is Flattened._add_container  # type: ignore[arg-type]
        if not is_container or isinstance(value, torch.Tensor) or id(value) in outside:
            return lambda *_: value
        items = value.items() if isinstance(value, dict) else ()
        elements = value if isinstance(value, tuple | list) else ()
        return functools.partial(
            _build,
            type(value),
            getattr(value, "default_factory", None),
            [(name, plan(each)) for name, each in attributes(value).items()],
            [(key, plan(each)) for key, each in items],
            [plan(each) for each in elements],
        )

    return plan(result)


def _build(
    kind: Any,
    default_factory: Any,
    named: list[tuple[str, Builder]],
    items: list[tuple[Any, Builder]],
    elements: list[Builder],
    *call: Any,
) -> Any:
    """No constructor runs, since it might record ops or check its arguments."""
    parts = [build(*call) for build in elements]
    if issubclass(kind, tuple):
        is_structseq = hasattr(kind, "n_sequence_fields")
        value = kind(parts) if is_structseq else tuple.__new__(kind, parts)
    else:
        value = _builtin_base(kind).__new__(kind)
        if parts:
            list.extend(value, parts)
    for key, build in items:
        _builtin_base(kind).__setitem__(value, key, build(*call))
    for name, build in named:
        object.__setattr__(value, name, build(*call))
    if default_factory is not None:
        value.default_factory = default_factory
    return value


@functools.lru_cache(maxsize=1024)
def _builtin_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__flags__ & _IMMUTABLE_TYPE)
