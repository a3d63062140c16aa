"""What the call tracer knows of each type: whether a guard can see all of its instances' state."""

import collections
import contextvars
import enum
import functools
import gc
import itertools
import operator
import re
import threading
import types
import typing
import weakref
from typing import Any

import numpy as np

from _tarry.native import C
from _tarry.torch_internals import purity

Kind = C.Kind

_HEAP_TYPE = 1 << 9
C_METHODS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
_PYBIND_METHOD = type(vars(C.Region)["close"])
SCALARS = (bool, int, float, complex, str, bytes)
NUMPY_FUNCTIONS = (np.ufunc, type(np.prod))
_CACHE_WRAPPER = type(functools.cache(len))
VIEWS = (*map(type, ({}.keys(), {}.values(), {}.items())), types.MappingProxyType)

_CONSTANT_TYPES = frozenset({
    *SCALARS, types.NoneType, types.EllipsisType, types.NotImplementedType, range, re.Pattern,
    types.CodeType, types.UnionType, types.GenericAlias, operator.itemgetter, *C_METHODS,
    types.GetSetDescriptorType, types.MemberDescriptorType, _PYBIND_METHOD,
    *NUMPY_FUNCTIONS, *purity.CONSTANT_TYPES, C.Replayer,
})  # fmt: skip
_VISIBLE_TYPES = frozenset({
    object, type, dict, list, tuple, set, frozenset, slice, super, property, classmethod,
    staticmethod, collections.OrderedDict, collections.defaultdict, collections.deque,
    types.SimpleNamespace, types.ModuleType, types.FunctionType, types.MethodType, types.CellType,
    types.BuiltinFunctionType, types.MethodWrapperType, functools.partial, _CACHE_WRAPPER,
    threading.local, weakref.ref, contextvars.ContextVar, *purity.VISIBLE_TYPES,
})  # fmt: skip
_FORBIDDEN_TYPES = (types.FrameType, weakref.ProxyType, weakref.CallableProxyType)
# The tracer follows the calls of these itself.
_FOLLOWED = ("__getattr__", "__setattr__", "__delattr__", "__new__")


def is_written_in_c(kind: type) -> bool:
    own = vars(kind)
    return (
        not kind.__flags__ & _HEAP_TYPE
        or isinstance(own.get("__new__"), types.BuiltinFunctionType)
        or any(type(each) is _PYBIND_METHOD for each in own.values())
        or any(type(each) in C_METHODS and each.__objclass__ is kind for each in own.values())
    )


def c_bases_of(kind: type) -> list[type]:
    """Leave out `Generic`, which has no state, and is written in C from Python 3.12."""
    return [base for base in kind.__mro__ if is_written_in_c(base) and base is not typing.Generic]


def has_only_variables(kind: type) -> bool:
    """Whether all of an instance's state is in its `__dict__`."""
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return c_bases_of(kind) == [object] and not has_slots


def _hides_a_call(name: str, value: Any) -> bool:
    """Whether Python would call C code for an operator, with no instruction that shows the call."""
    if not name.startswith("__") or name in _FOLLOWED:
        return False
    function = value.__func__ if isinstance(value, staticmethod | classmethod) else value
    hidden = (types.BuiltinFunctionType, types.MethodWrapperType, functools.partial, _CACHE_WRAPPER)
    return isinstance(function, hidden) and function not in purity.PURE


def kind_of(kind: type) -> C.Kind:
    if kind in _CONSTANT_TYPES or (
        issubclass(kind, np.number | np.bool_ | np.dtype) and is_written_in_c(kind)
    ):
        return Kind.constant
    c_bases = c_bases_of(kind)
    attributes = (
        each for base in kind.__mro__ if base not in c_bases for each in vars(base).items()
    )
    is_autograd_node = "next_functions" in vars(kind) and kind is not purity.FUNCTION_BASE
    if (
        kind in _FORBIDDEN_TYPES
        or is_autograd_node
        or any(itertools.starmap(_hides_a_call, attributes))
    ):
        return Kind.forbidden
    hidden = [
        base
        for base in c_bases
        if base not in _VISIBLE_TYPES and not issubclass(base, tuple | type)
    ]
    if not all(base in SCALARS for base in hidden):
        return Kind.opaque
    return Kind.singleton if hidden or issubclass(kind, enum.Enum) else Kind.visible


def name_of(value: Any) -> str:
    """Run none of the user's code, which might have effects."""
    if isinstance(value, types.ModuleType):
        return str(vars(value).get("__name__"))
    named = (type, types.FunctionType, types.BuiltinFunctionType, _CACHE_WRAPPER, *C_METHODS)
    name = value.__qualname__ if issubclass(type(value), named) else type(value).__name__
    if isinstance(value, types.BuiltinFunctionType) and value.__module__ not in (None, "builtins"):
        return f"{value.__module__}.{value.__name__}"
    return ascii(name.rpartition("<locals>.")[2])[1:-1]


_PARTS = {
    types.SimpleNamespace: ["__dict__"],
    types.CellType: ["cell_contents"],
    types.FunctionType: ["__qualname__"],
    types.MethodType: ["__func__", "__self__"],
    classmethod: ["__func__"],
    staticmethod: ["__func__"],
    contextvars.ContextVar: ["name"],
    functools.partial: ["func", "args", "keywords"],
    slice: ["start", "stop", "step"],
    BaseException: ["args"],
}


def attributes_seen_by_c(kind: type) -> list[str]:
    """Return those that comparing or printing an instance reads."""
    return next((names for base, names in _PARTS.items() if issubclass(kind, base)), [])


def wrapped_by(value: Any) -> list[Any]:
    """Return the containers behind a view or an iterator."""
    kind = type(value)
    is_iterator = "__next__" in vars(kind) and kind is not types.GeneratorType
    is_wrapper = issubclass(kind, VIEWS) or (is_iterator and is_written_in_c(kind))
    return gc.get_referents(value) if is_wrapper else []


def cache_of(wrapper: Any) -> dict[Any, Any]:
    """An `lru_cache` shows its dictionary only to the collector, just before its function."""
    parts = gc.get_referents(wrapper)
    pairs = itertools.pairwise(parts)
    return next((a for a, b in pairs if b is wrapper.__wrapped__ and type(a) is dict), {})


def sets_in_python(descriptor: Any) -> bool:
    if isinstance(descriptor, property):
        setters = [descriptor.fset, descriptor.fdel]
    else:
        setters = [getattr(type(descriptor), name, None) for name in ("__set__", "__delete__")]
    return all(each is None or isinstance(each, types.FunctionType) for each in setters)
