"""Builds what a traced call returned and stored, from the objects and tensors of a replay."""

import collections
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from _tarry.native import C
from _tarry.refusal import Refused
from tarry._capture.objects import c_bases_of

# A value is one of a match's objects, a tensor of the launch, a constant, or a new container.
OLD, MADE, CONSTANT, BUILT = range(4)
Reference = tuple[int, int]
Pools = tuple[list[Any], list[Tensor], list[Any], list[Any]]

_BUILDABLE = (
    *(object, tuple, list, dict, set),
    *(collections.OrderedDict, collections.defaultdict, types.SimpleNamespace),
)


class _Container(NamedTuple):
    kind: Reference
    base: Any  # the nearest C type
    elements: list[Reference]
    items: list[tuple[Reference, Reference]]
    variables: list[tuple[str, Reference]]
    slots: list[tuple[str, Reference]]

    def build(self, pools: Pools) -> Any:
        """No constructor runs, since it might record ops or have effects."""
        kind, base = pools[self.kind[0]][self.kind[1]], self.base
        elements = [pools[pool][i] for pool, i in self.elements]
        if issubclass(base, tuple):
            value = base.__new__(kind, elements)
        else:
            value = base.__new__(kind)
            if elements:
                base.__init__(value, elements)
        for (key_pool, key), (pool, i) in self.items:
            base.__setitem__(value, pools[key_pool][key], pools[pool][i])
        if self.variables:
            own = object.__getattribute__(value, "__dict__")
            own.update({name: pools[pool][i] for name, (pool, i) in self.variables})
        for name, (pool, i) in self.slots:
            object.__setattr__(value, name, pools[pool][i])
        return value


def _set_item(dictionary: Any, key: Any, value: Any) -> None:
    is_ordered = isinstance(dictionary, collections.OrderedDict)
    (collections.OrderedDict if is_ordered else dict).__setitem__(dictionary, key, value)


_SETTERS: dict[str, Callable[[Any, Any, Any], None]] = {
    "item": _set_item,
    "attribute": object.__setattr__,
}


def _slots_of(value: Any) -> dict[str, Any]:
    members = (
        member
        for base in type(value).__mro__
        if "__slots__" in vars(base) or base is collections.defaultdict
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    )
    found = {}
    for member in members:
        try:
            found[member.__name__] = member.__get__(value)
        except AttributeError:
            continue
    return found


class Finder:
    """Finds where a replay gets each value of a traced call from."""

    def __init__(self, tracer: C.CallTracer) -> None:
        self.tracer = tracer
        self.made: list[Tensor] = []  # which a launch must give
        self._known: dict[int, tuple[Reference, Any]] = {}  # with the value, to keep its id
        self.constants: list[Any] = []
        self.containers: list[_Container] = []

    def __call__(self, value: Any) -> Reference:
        if id(value) not in self._known:
            self._known[id(value)] = self._add(value), value
        return self._known[id(value)][0]

    def is_new_address(self, value: Any) -> bool:
        """Whether it is the `id` of something that each replay makes afresh."""
        known = self._known.get(value) if type(value) is int else None
        return known is not None and known[0][0] in (MADE, BUILT)

    def _add(self, value: Any) -> Reference:
        if self.tracer.is_constant(value):
            self.constants.append(value)
            return CONSTANT, len(self.constants) - 1
        if (place := self.tracer.expose(value)) is not None:
            return OLD, place
        if type(value) is torch.Tensor:
            if names := list(vars(value)):
                raise Refused(f"it returns or stores a new tensor with the attribute `{names[0]}`")
            self.made.append(value)
            return MADE, len(self.made) - 1
        container = self._container_like(value)
        self.containers.append(container)
        return BUILT, len(self.containers) - 1

    def _container_like(self, value: Any) -> _Container:
        kind = type(value)
        base: Any = c_bases_of(kind)[0]
        if base not in _BUILDABLE and not issubclass(base, tuple):
            raise Refused(f"it returns or stores a new {kind.__name__}, which no replay can make")
        variables = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
        elements = base.__iter__(value) if issubclass(base, tuple | list | set) else ()
        items = base.items(value) if issubclass(base, dict) else ()
        return _Container(
            self(kind),
            base,
            [self(each) for each in elements],
            [(self(key), self(each)) for key, each in items],
            [(name, self(each)) for name, each in variables.items()],
            [(name, self(each)) for name, each in _slots_of(value).items()],
        )


class Outputs:
    """A call's result and its stores. This holds no object that was older than the call."""

    def __init__(self, result: Any, find: Finder) -> None:
        self._constants, self._containers = find.constants, find.containers
        self._writes: list[tuple[Callable[[Any, Any, Any], None], int, Any, Reference]] = []
        self._gradients: list[tuple[int, Reference]] = []
        try:
            self._result = find(result)
            for kind, holder, key, value in find.tracer.writes():
                if kind == "gradient":
                    self._gradients.append((find(holder)[1], find(value)))
                else:
                    self._writes.append((_SETTERS[kind], find(holder)[1], key, find(value)))
        except RecursionError:
            raise Refused("its result contains itself, or is nested too deeply") from None
        keys = [key for _, _, key, _ in self._writes]
        if any(map(find.is_new_address, find.constants + keys)):
            raise Refused("it returns or stores the `id` of a new object")

    def build(self, objects: list[Any], made: list[Tensor]) -> Any:
        """Repeat the writes, and return the result."""
        pools: Pools = objects, made, self._constants, []
        for container in self._containers:
            pools[BUILT].append(container.build(pools))
        for store, holder, key, (pool, i) in self._writes:
            store(objects[holder], key, pools[pool][i])
        if self._gradients:
            leaves = [objects[holder] for holder, _ in self._gradients]
            C.swap_gradients(leaves, [pools[pool][i] for _, (pool, i) in self._gradients])
        return pools[self._result[0]][self._result[1]]
