"""An exported model's dynamic sizes, as the symbols and formulas of a compiled one."""

import re
import struct
from typing import Any

import torch

from _tarry.graph.nodes import Graph, Ref, leaves, mapped
from _tarry.native import C
from _tarry.refusal import Refused
from _tarry.torch_internals import operators
from _tarry.torch_internals.exported import guards
from _tarry.torch_internals.exported.symbolic import SymbolicSizes
from tarry._export import conditions
from tarry._export.model import Model, Size, TensorInput


def _names_in(tree: Any) -> set[str]:
    if isinstance(tree, list):
        return set().union(*map(_names_in, tree[1:]))
    return {tree} if isinstance(tree, str) else set()


class DynamicSizes:
    """A size that a condition equates with a formula of others is no symbol of its own."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._examples: dict[str, int] = {}
        self._places: dict[str, tuple[str, Size]] = {}  # where each first appears
        for each in model.inputs:
            is_tensor = isinstance(each, TensorInput)
            sizes = each.shape if isinstance(each, TensorInput) else [each.value]
            for dim, size in enumerate(sizes):
                if isinstance(size, Size):
                    self._examples[size.symbol] = (size.example - size.offset) // size.scale
                    place = f"dimension {dim} of {each.name!r}" if is_tensor else repr(each.name)
                    self._places.setdefault(size.symbol, (place, size))
        # A bundle of version 1 may have a condition on a stride, which no call binds.
        self._conditions = [c for c in model.conditions if _names_in(c[1]) <= set(self._examples)]
        self._defined: dict[str, Any] = {}
        for _, tree in self._conditions:
            self._define(tree)
        self.symbols = [name for name in self._examples if name not in self._defined]
        if len(self.symbols) > C.MAX_SYMBOLS:
            raise Refused(
                f"it has {len(self.symbols)} independent dynamic sizes, and the limit is "
                f"{C.MAX_SYMBOLS}. Give dimensions that are equal the same Dim"
            )

    def _define(self, tree: Any) -> None:
        match tree:
            case ["Equality", a, b]:
                for name, value in (a, b), (b, a):
                    used = set().union(_names_in(value), *map(_names_in, self._defined.values()))
                    is_free = isinstance(name, str) and name not in {*self._defined, *used}
                    if is_free and _names_in(value):
                        self._defined[name] = value
                        return

    def _range(self, name: str) -> tuple[int, int]:
        low, high = self._model.ranges.get(name, (0, None))
        # PyTorch traces with sizes of 2 or more, and takes the graph to hold for 1 too.
        least = 1 if low == 2 else max(low, 0)
        return least, C.MAX_SIZE if high is None else min(high, C.MAX_SIZE)

    def arguments(self, sizes: list[Any], device: str) -> list[Any]:
        """Return the flattened arguments for these values of the symbols, without memory."""
        values = dict(zip(self.symbols, sizes, strict=True))
        for name, tree in self._defined.items():
            values[name] = conditions.evaluate(tree, values)

        def at(size: Any) -> Any:
            return (
                size.scale * values[size.symbol] + size.offset if isinstance(size, Size) else size
            )

        return [
            torch.empty([*map(at, each.shape)], dtype=each.dtype, device=device)
            if isinstance(each, TensorInput)
            else at(each.value)
            for each in self._model.inputs
        ]

    def describe(self, sizes: list[int]) -> str:
        places = (self._places[name] for name in self.symbols)
        pairs = zip(places, sizes, strict=True)
        return " and ".join(f"{where} is {s.scale * n + s.offset}" for (where, s), n in pairs)

    def add_to(self, target: C.ModelDescription, state: list[torch.Tensor]) -> None:
        """Give it the symbols, the conditions on them, the parameters and the hints."""

        def formula(tree: Any) -> int:
            if isinstance(tree, list):
                return target.formula(tree[0], [*map(formula, tree[1:])], 0)
            if isinstance(tree, float) or (isinstance(tree, int) and abs(tree) >= 2**63):
                return target.formula("real", [], struct.unpack("q", struct.pack("d", tree))[0])
            if isinstance(tree, int):
                return target.formula("integer", [], tree)
            if tree in self._defined:
                return formula(self._defined[tree])
            return target.formula("size", [], self.symbols.index(tree))

        def dimension(size: int | Size) -> C.Dimension:
            if isinstance(size, int):
                return C.Dimension(offset=size)
            if size.symbol in self.symbols and size.scale > 0:
                return C.Dimension(self.symbols.index(size.symbol), size.scale, size.offset)
            return C.Dimension(
                formula=formula(["Add", ["Mul", size.scale, size.symbol], size.offset])
            )

        for name in self.symbols:
            target.add_symbol(*self._range(name), self._examples[name])
        for text, tree in self._conditions:
            target.add_condition(text, formula(tree))
        for name in self._defined:
            least, most = self._range(name)
            within = ["And", ["GreaterThan", name, least], ["LessThan", name, most]]
            target.add_condition(f"{self._places[name][0]} to be within its range", formula(within))
        for each in self._model.inputs:
            if isinstance(each, TensorInput):
                target.add_parameter(each.name, each.dtype, [*map(dimension, each.shape)], None)
            elif isinstance(each.value, Size):
                target.add_parameter(each.name, torch.int64, [], dimension(each.value))
        for tree in self._hints(state) if self.symbols else ():
            target.add_hint(formula(tree))

    def _hints(self, state: list[torch.Tensor]) -> list[Any]:
        """The trees of the sizes of the graph's tensors, and of the numbers that it computes."""
        symbolic = SymbolicSizes()
        sizes = [symbolic.symbol(name, self._examples[name]) for name in self.symbols]
        fakes = [*map(symbolic.fake, state)]
        with symbolic.running():
            _follow(self._model.graph, symbolic, [*fakes, *self.arguments(sizes, "cpu")])
        trees = (
            conditions.parse(guards.python_text(each), symbolic.names)
            for each in symbolic.expressions
        )
        return [tree for tree in trees if tree is not None]


def _follow(graph: Graph, symbolic: SymbolicSizes, inputs: list[Any]) -> list[Any]:
    def given(value: Ref | Graph | torch.device) -> Any:
        if isinstance(value, Graph):
            return lambda operands: _follow(value, symbolic, operands)
        return values[value.index] if isinstance(value, Ref) else torch.device("cpu")

    values = list(inputs)
    for node in graph.nodes:
        args, kwargs = mapped((node.args, node.kwargs), (Ref, Graph, torch.device), given)
        # The tracer's strides need not be these, and a copy has the same sizes as a view.
        call = (
            torch.reshape
            if operators.name(node.target) in ("aten::view", "aten::_unsafe_view")
            else node.target
        )
        is_void = isinstance(call, operators.OpOverload) and not operators.schema(call).returns
        values.append(None if is_void or operators.name(call) == "print" else call(*args, **kwargs))
        # The windows of an adaptive pool depend on a quotient that no tensor's size shows.
        if pool := re.match(r"aten::_?adaptive_\w+_pool(\d)d", operators.name(call)):
            pooled = next(iter(leaves(values[-1], torch.Tensor)))
            for dim in range(-int(pool[1]), 0):
                symbolic.note(args[0].shape[dim] // torch.sym_max(pooled.shape[dim], 1))
    for value in leaves(values, (torch.Tensor, torch.SymInt, torch.SymFloat)):
        symbolic.note(value)
    outputs: list[Any] = mapped(graph.outputs, Ref, given)
    return outputs
