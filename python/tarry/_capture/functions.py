"""What the call tracer knows of C functions, which it cannot see into. Any other is refused.

A rule has a letter for each operand, with a method's `self` first, and its last letter holds for
the rest. The letter says how much of the operand the function may look at, which is then guarded:

    -  nothing           t  its type            l  its length          c  its elements
    d  all within it     m  `c` for a dictionary, and otherwise `d`
    h  `d`, and the addresses by which objects hash and print          a  its address
    f  `h`, and it may be called                k  it must be a constant

A method that changes a container needs no rule of its own. It reads the elements, and the tracer
finds at the end that they have changed.
"""

import abc
import builtins
import cmath
import collections
import contextvars
import functools
import itertools
import math
import operator
import os
import re
import string
import sys
import threading
import types
import weakref
from typing import Any

import numpy as np

from _tarry.native import C
from _tarry.torch_internals import purity
from _tarry.torch_internals.registrations import kernel_registrations
from tarry._capture.objects import (
    C_METHODS,
    NUMPY_FUNCTIONS,
    SCALARS,
    VIEWS,
    c_bases_of,
    is_written_in_c,
)

Action = C.Action
Rule = C.Rule

# Any call may depend on these, through `isinstance` or the dispatcher.
REGISTRIES = (abc.get_cache_token, kernel_registrations)


def _named(owner: Any, uses: str, names: str, action: C.Action = Action.compute) -> dict[Any, Rule]:
    found = (getattr(owner, name, None) for name in names.split())
    return {each: Rule(action, uses) for each in found if each is not None}


def _all(functions: Any, uses: str, action: C.Action = Action.compute) -> dict[Any, Rule]:
    # pybind11 wraps each method, and a call goes to the function within.
    return {getattr(each, "__func__", each): Rule(action, uses) for each in functions}


_OPERATORS = """
    abs add and_ concat contains countOf eq floordiv ge gt iadd imul index indexOf inv invert isub
    itruediv le lshift lt matmul mod mul ne neg not_ or_ pos pow rshift sub truediv truth xor
"""
# Functions, and the constructors of C types.
_FUNCTIONS: dict[Any, Rule] = {
    **_named(builtins, "-", "object slice property classmethod staticmethod"),
    **_named(builtins, "t", "callable super"),
    **_named(builtins, "td", "isinstance issubclass"),
    **_named(builtins, "l", "len bool"),
    **_named(builtins, "c", "list tuple enumerate zip reversed range"),
    **_named(builtins, "c-", "next"),
    **_named(builtins, "m", "dict"),
    **_named(builtins, "d", "abs all any divmod pow round sum int float complex chr ord bin hex"),
    **_named(builtins, "h", "set frozenset str repr ascii format hash"),
    **_named(builtins, "f", "map filter sorted min max"),
    **_named(builtins, "a", "id"),
    **_named(builtins, "cd", "iter", Action.iterate),
    **_named(builtins, "t", "type", Action.get_type),
    **_named(builtins, "-", "getattr hasattr", Action.load_attribute),
    **_named(builtins, "-", "setattr delattr", Action.store_attribute),
    **_named(builtins, "-", "vars", Action.get_variables),
    **_named(operator, "h", _OPERATORS + "itemgetter"),
    **_named(operator, "-", "is_ is_not"),
    **_named(operator, "d", "getitem", Action.load_item),
    **_named(itertools, "c", "chain islice repeat cycle count zip_longest pairwise product"),
    **_named(itertools, "c", "permutations combinations"),
    **_named(itertools, "f", "accumulate starmap takewhile dropwhile filterfalse groupby"),
    **_named(functools, "f", "reduce"),
    **_named(functools, "-", "partial"),
    **_named(collections, "m", "OrderedDict"),
    **_named(collections, "c", "deque"),
    **_named(collections, "f", "defaultdict"),
    **_named(types, "-", "SimpleNamespace MethodType"),
    **_named(types, "c", "MappingProxyType"),
    **_named(abc, "t", "_abc_instancecheck _abc_subclasscheck"),
    **_named(sys, "d", "intern"),
    **_named(os, "d", "fspath"),
    **_named(contextvars, "-", "copy_context"),
    **_all((os.getpid, threading.get_ident, sys.getrecursionlimit), "-", Action.query),
    **_all((f for each in (math, cmath) for f in vars(each).values() if type(f) is type(len)), "d"),
    **_all(purity.PURE, "d"),
    **_all(purity.DYNAMO_SWITCHES, "k"),
    **_all(purity.TYPE_TESTS, "c"),
    **_all(purity.QUERIES, "-", Action.query),
    **_all(purity.ADD_PYTHON_TO_BACKWARD, "f", Action.add_python_to_backward),
    **_all((C.in_region, C.device_count, C.has_accelerator, C.mark_iteration, C.Region.close), "-"),
    **_all((C.try_fused_adam, C.Replayer.splice), "d"),
}

# The methods of containers. Any other of theirs gets `h`.
_CONTAINER_METHODS = {
    **dict.fromkeys(["__len__", "__bool__"], "l"),
    **dict.fromkeys(["keys", "values", "items", "copy"], "c"),
    **dict.fromkeys(["__copy__", "__iter__", "__reversed__"], "c"),
    **dict.fromkeys(["extend", "extendleft", "popleft", "popitem", "clear", "reverse"], "c"),
    **dict.fromkeys(["append", "appendleft"], "c-"),
    **dict.fromkeys(["pop", "setdefault", "insert", "__delitem__", "move_to_end"], "cd-"),
    **dict.fromkeys(["__eq__", "__ne__", "__contains__", "index", "count", "remove"], "d"),
    "fromkeys": "tdt",
    "sort": "f",
}
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque, *VIEWS)
_SLOTS = {
    "__getattribute__": Action.call_getter,
    "__setattr__": Action.call_setter,
    "__delattr__": Action.call_setter,
}
_FIELD_SLOTS = {"__get__": Action.call_field_getter, "__set__": Action.call_field_setter}
_REFUSED = Rule(Action.refuse, "-")


def _constructor_rule(kind: type) -> Rule:
    """A finalizer may run after the call, where no tracer sees it."""
    if isinstance(getattr(kind, "__del__", None), types.FunctionType):
        return _REFUSED
    base = c_bases_of(kind)[0]
    if base is weakref.ref:
        return Rule(Action.compute, "tf")
    if issubclass(base, BaseException):
        return Rule(Action.compute, "-")
    if issubclass(base, np.number):
        return Rule(Action.compute, "d")
    # These leave their arguments to `__init__`.
    is_mutable = issubclass(base, dict | list | set | collections.deque)
    if is_mutable and isinstance(kind.__init__, types.FunctionType):  # type: ignore[misc]
        return Rule(Action.compute, "-")
    return _FUNCTIONS.get(base, _REFUSED)


def _owner_of(method: Any) -> type | None:
    if type(method) in C_METHODS:
        owner: type = method.__objclass__
        return owner
    receiver = getattr(method, "__self__", None)
    if receiver is None or isinstance(receiver, types.ModuleType):
        return None
    classes = (*(receiver.__mro__ if isinstance(receiver, type) else ()), *type(receiver).__mro__)
    return next((c for c in classes if is_written_in_c(c) and method.__name__ in vars(c)), None)


def _method_rule(owner: type, name: str) -> Rule:
    if name in _SLOTS:
        return Rule(_SLOTS[name], "-")
    if name in _FIELD_SLOTS and owner in (types.GetSetDescriptorType, types.MemberDescriptorType):
        return Rule(_FIELD_SLOTS[name], "-")
    if name == "__new__" or (owner, name) == (type, "__call__"):
        return Rule(Action.construct, "-")
    if (owner, name) == (object, "__reduce_ex__"):
        return Rule(Action.reduce, "-")
    if name in ("__reduce__", "__reduce_ex__", "__getstate__", "__sizeof__", "__dir__"):
        return _REFUSED
    if issubclass(owner, dict) and name in ("get", "__getitem__", "__contains__"):
        return Rule(Action.load_item, "d")
    if issubclass(owner, dict) and name == "__setitem__":
        return Rule(Action.store_item, "-")
    if issubclass(owner, dict) and name in ("update", "__init__"):
        return Rule(Action.compute, "cf" if owner is collections.defaultdict else "m")
    if issubclass(owner, _CONTAINERS):
        return Rule(Action.compute, _CONTAINER_METHODS.get(name, "h"))
    if owner is str and name in ("format", "format_map"):
        return Rule(Action.format, "h")
    if owner is object:
        return Rule(Action.compute, "-" if name == "__init__" else "h")
    if owner is purity.FUNCTION_BASE and name == "apply":
        return Rule(Action.add_python_to_backward, "tc")
    if issubclass(purity.ENGINE, owner) and name == "run_backward":
        return Rule(Action.run_backward, "-d")
    if owner is type and name in ("__instancecheck__", "__subclasscheck__", "mro"):
        return Rule(Action.compute, "t")
    if owner is types.FunctionType and name == "__get__":
        return Rule(Action.compute, "-")
    if issubclass(owner, contextvars.ContextVar | types.GeneratorType | BaseException):
        return Rule(Action.compute, "h" if name in ("__repr__", "__str__") else "c-")
    if (owner, name) == (itertools.chain, "from_iterable"):
        return Rule(Action.compute, "td")
    if owner is np.ufunc and name == "reduce":
        return Rule(Action.compute, "fd")
    is_pure = issubclass(owner, (*SCALARS, range, slice, re.Pattern, re.Match, np.number))
    return Rule(Action.compute, "f") if is_pure or owner in purity.PURE_OWNERS else _REFUSED


def _wraps_an_object(function: Any) -> bool:
    """Whether it is from `np.frompyfunc`, or an `itemgetter` with a key that might change."""
    if isinstance(function, operator.itemgetter):
        return not all(type(key) in SCALARS for key in function.__reduce__()[1])
    return isinstance(function, np.ufunc) and all("O" in each for each in function.types)


def rule_of(function: Any) -> Rule:
    """For a class, a C function or method, or a C attribute of tensors."""
    if isinstance(function, type):
        return _constructor_rule(function)
    if isinstance(function, types.GetSetDescriptorType):
        return Rule(Action.compute, "-") if function.__name__ in purity.TENSOR_FIELDS else _REFUSED
    if isinstance(function, (*NUMPY_FUNCTIONS, operator.itemgetter)):
        return _REFUSED if _wraps_an_object(function) else Rule(Action.compute, "d")
    owner = _owner_of(function)
    if known := _FUNCTIONS.get(vars(owner)[function.__name__] if owner else function):
        return known
    if op := purity.op_name_of(function):
        usual = Action.view if op in ("view", "view_copy") else Action.compute
        return Rule(Action.see_offsets if purity.sees_offsets(op) else usual, "d")
    return _REFUSED if owner is None else _method_rule(owner, function.__name__)


def reads_attributes(template: str) -> bool:
    """Whether `str.format` would, as for ``{0.name}``."""
    fields = string.Formatter().parse(template)
    return any("." in (name or "") or reads_attributes(spec or "") for _, name, spec, _ in fields)
