"""Finds the tensors that a function reaches without being given them, and notices replacements.

A tape knows only the storages that it used. If a parameter is replaced while its old storage lives
on, only Python's bindings show that the function would now use another.
"""

import dis
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from _tarry.native import C, is_on_device
from _tarry.torch_internals.call_state import MODULE_TABLES
from tarry._capture.signature import attributes, slot_names

# How far to look from the function, through containers, objects and other functions.
MAX_DEPTH = 5
MAX_LENGTH = 1024
LENGTH = ...


@functools.lru_cache(maxsize=1024)
def _globals_read_by(code: types.CodeType) -> frozenset[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(names.union(*map(_globals_read_by, inner)))


class Watch:
    def __init__(self, function: Any, others: Iterable[Any]) -> None:
        """Watch what `function` reaches, and the modules and optimizers among `others`."""
        # Flat lists of a holder, a key and a value, for `C.first_rebound`.
        self._bindings: list[Any] = []
        self._flags: list[Any] = []
        # The same for tensors that are in no module, and that the function may never use.
        self._loose: list[tuple[Any, Any, torch.Tensor]] = []
        self.tensors: list[torch.Tensor] = []
        # By id: each object that was looked at, and whether it leads to a tensor.
        self.seen: dict[int, tuple[Any, bool]] = {}
        self._namespace = getattr(function, "__globals__", None)
        for each in (*others, function):
            self._visit(each, 0)
        self._fingerprint = C.fingerprint(self.tensors)

    def parameters(self) -> list[torch.Tensor]:
        return [t for t in self.tensors if t.requires_grad and t.is_leaf and is_on_device(t)]

    def keep_what_is_used(self, recording: C.Recording) -> None:
        for holder, key, tensor in self._loose:
            if recording.uses(tensor) or not C.storage_number(tensor):
                self._bindings += holder, key, tensor
        self._loose = []
        self.seen = {}

    def is_in_same_mode(self) -> bool:
        return C.first_rebound(self._flags) < 0

    def change(self) -> str | None:
        """Say what is no longer as it was, if anything."""
        if (place := C.first_rebound(self._bindings)) >= 0:
            holder, key, value = self._bindings[place : place + 3]
            if key is LENGTH:
                return f"the length of a {type(holder).__name__} changed"
            is_named = isinstance(key, str) and key != "cell_contents"
            return f"{repr(key) if is_named else 'a ' + type(value).__name__} was replaced"
        if C.fingerprint(self.tensors) != self._fingerprint:
            return "a tensor got other memory, or a CPU tensor other values"
        return None

    def _visit(self, value: Any, depth: int) -> bool:
        if value is None or isinstance(value, str | int | float | type | types.ModuleType):
            return False
        if id(value) in self.seen:
            return self.seen[id(value)][1]
        is_ours = isinstance(value, torch.Tensor | nn.Module | torch.optim.Optimizer)
        if depth >= MAX_DEPTH and not is_ours:
            return False
        self.seen[id(value)] = value, is_ours
        if isinstance(value, torch.Tensor):
            self._visit_tensor(value)
        elif isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, torch.optim.Optimizer):
            self._visit_optimizer(value)
        else:
            found = [self._follow(*part, depth + 1) for part in self._parts_of(value)]
            self.seen[id(value)] = value, any(found)
            if any(found) and isinstance(value, list | dict):
                self._bindings += value, LENGTH, len(value)
        return self.seen[id(value)][1]

    def _follow(self, holder: Any, key: Any, value: Any, depth: int) -> bool:
        """`holder` is None if it cannot change."""
        leads_on = self._visit(value, depth)
        if leads_on and holder is not None:
            if isinstance(value, torch.Tensor):
                self._loose.append((holder, key, value))
            else:
                self._bindings += holder, key, value
        return leads_on

    def _parts_of(self, value: Any) -> Iterator[tuple[Any, Any, Any]]:
        if isinstance(value, types.FunctionType):
            for cell in value.__closure__ or ():
                if cell != types.CellType():
                    yield cell, "cell_contents", cell.cell_contents
            yield None, None, (value.__defaults__, value.__kwdefaults__)
            # A library's globals hold no model, and are many.
            if (names := value.__globals__) is self._namespace or self._namespace is None:
                read = _globals_read_by(value.__code__)
                yield from ((names, name, names[name]) for name in read if name in names)
        elif isinstance(value, types.MethodType):
            yield from ((None, None, each) for each in (value.__self__, value.__func__))
        elif isinstance(value, functools.partial):
            yield None, None, (value.func, value.args, value.keywords)
        elif isinstance(value, dict | list | tuple):
            if len(value) <= MAX_LENGTH:
                holder = None if isinstance(value, tuple) else value
                items = dict.items(value) if isinstance(value, dict) else enumerate(value)
                yield from ((holder, key, each) for key, each in list(items))
        elif slot_names(type(value)) is not None:  # type: ignore[arg-type]
            # A wrapper of ours holds its own launches, which are not the function's business.
            named = attributes(value)
            names = {"__wrapped__": named["__wrapped__"]} if "__wrapped__" in named else named
            yield from ((value, name, each) for name, each in list(names.items()))

    def _bind_all(self, table: dict[Any, Any] | list[Any]) -> None:
        self._bindings += table, LENGTH, len(table)
        for key, each in list(table.items() if isinstance(table, dict) else enumerate(table)):
            self._bindings += table, key, each
            self._visit(each, MAX_DEPTH)

    def _visit_tensor(self, tensor: torch.Tensor) -> None:
        self.tensors.append(tensor)
        # A subclass such as torchao's keeps its data in attributes.
        for name, inner in vars(tensor).items():
            if isinstance(inner, torch.Tensor):
                self._bindings += tensor, name, inner
                self._visit(inner, 0)

    def _visit_module(self, module: nn.Module) -> None:
        own = vars(module)
        self._flags += own, "training", own["training"]
        for name in MODULE_TABLES:
            if isinstance(own.get(name), dict):
                self._bind_all(own[name])
        for name, each in list(own.items()):
            if name[:1] != "_" or isinstance(each, torch.Tensor):
                self._follow(own, name, each, MAX_DEPTH - 1)

    def _visit_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        own = vars(optimizer)
        self._bindings += own, "state", optimizer.state, own, "param_groups", optimizer.param_groups
        self._bind_all(optimizer.param_groups)
        self._bind_all(optimizer.state)
        for group in optimizer.param_groups:
            self._bind_all(group["params"])
        # What is on the CPU, such as a count of steps, is read anew for each launch.
        for state in optimizer.state.values():
            for name, each in state.items():
                if isinstance(each, torch.Tensor) and is_on_device(each):
                    self._bindings += state, name, each
                    self._visit(each, 0)
