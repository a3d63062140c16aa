"""All that an exported program is, and the checking of its arguments."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from _tarry.graph.nodes import Graph, Ref, leaves
from _tarry.native import C
from _tarry.torch_internals.aliases import pytree
from tarry._export import conditions


@dataclass(frozen=True)
class Size:
    """A dynamic dimension, which is ``scale * symbol + offset``."""

    symbol: str
    scale: int
    offset: int
    example: int


@dataclass(frozen=True)
class TensorInput:
    name: str
    dtype: torch.dtype
    shape: tuple[int | Size, ...]
    # The example's dimensions as they lay in memory, unless it was contiguous.
    order: tuple[int, ...] | None = None


@dataclass(frozen=True)
class ValueInput:
    """An argument that is no tensor: the value that it was exported with, or a dynamic integer."""

    name: str
    value: Any


@dataclass
class State:
    name: str
    kind: str  # "parameter", "buffer", "transient buffer" or "constant"
    value: Any


class Listing(NamedTuple):
    """StableHLO, whose results are the tensors among the outputs and then the `written` inputs."""

    text: str
    # Each is an input of the graph: a place in the state, or past it in the flattened arguments.
    parameters: list[int]
    written: list[int]
    inputs: list[Any]
    takes_seed: bool  # in a last parameter, after those


@dataclass
class Model:
    """The graph takes the state and then the flattened arguments, and writes what it mutates."""

    graph: Graph
    state: list[State]
    inputs: list[TensorInput | ValueInput]
    ranges: dict[str, tuple[int, int | None]]
    conditions: list[tuple[str, Any]]
    names: list[str]  # of the positional arguments
    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec
    # The inputs that a functionalized graph writes only at its end, too late for any that overlap.
    late_writes: list[int] = field(default_factory=list)

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Return the leaves of a call's arguments. Raise, naming one, if it is not as exported."""
        positional, named = self.in_spec.children()
        names = [*self.names, *named.context]
        if len(args) > len(names):
            raise TypeError(
                f"Expected {len(names)} arguments ({', '.join(names)}), but got {len(args)}"
            )
        given = dict(zip(names, args, strict=False))
        for name, value in kwargs.items():
            if name not in names or name in given:
                problem = "was given twice" if name in given else "is unexpected"
                raise TypeError(f"The argument {name!r} {problem}: expected {', '.join(names)}")
            given[name] = value
        values = []
        for name, spec in zip(names, [*positional.children(), *named.children()], strict=True):
            if name not in given:
                raise TypeError(
                    f"The argument {name!r} is missing: expected {len(names)} ({', '.join(names)})"
                )
            try:
                values += [given[name]] if spec.is_leaf() else spec.flatten_up_to(given[name])
            except (ValueError, KeyError) as error:
                raise TypeError(
                    f"The argument {name!r} is not nested as it was exported: {error}"
                ) from None
        symbols: dict[str, tuple[int, str]] = {}
        for expected, value in zip(self.inputs, values, strict=True):
            self._check(expected, value, symbols)
        self._check_conditions(symbols)
        return values

    def _check_conditions(self, symbols: dict[str, tuple[int, str]]) -> None:
        values = {name: value for name, (value, _) in symbols.items()}
        for text, tree in self.conditions:
            if not conditions.holds(tree, values):
                facts = (f"{s} is {n} by {by}" for s, (n, by) in symbols.items() if s in text)
                raise ValueError(f"The program expected {text}, but {' and '.join(facts)}")

    def overlap(self, inputs: list[Any], written: list[int]) -> str | None:
        """Name one of the `written` inputs that shares memory with another that the graph uses."""
        used = [each if i in self._used_inputs else None for i, each in enumerate(inputs)]
        if not C.writes_overlap(used, written, False):
            return None
        culprit = next(i for i in written if C.writes_overlap(used, [i], False))
        return self.name_of(culprit)

    def name_of(self, position: int) -> str:
        held = len(self.state)
        return (self.state[position] if position < held else self.inputs[position - held]).name

    def check_late_writes(self, inputs: list[Any]) -> None:
        if self.late_writes and (name := self.overlap(inputs, self.late_writes)):
            raise ValueError(
                f"The program writes {name!r}, which shares memory with another of its tensors. "
                "run_decompositions() takes them to be separate, so export it without that"
            )

    @functools.cached_property
    def _used_inputs(self) -> set[int]:
        uses = [*((node.args, node.kwargs) for node in self.graph.nodes), self.graph.outputs]
        return {ref.index for ref in leaves(uses, Ref)}

    def _check(self, expected: TensorInput | ValueInput, value: Any, symbols: Any) -> None:
        subject = f"The argument {expected.name!r}"
        if isinstance(expected, ValueInput):
            if isinstance(expected.value, Size) and type(value) is int:
                self._check_size(subject, expected.value, value, symbols)
            elif isinstance(value, torch.Tensor) or not _same(value, expected.value):
                wanted = "an int" if isinstance(expected.value, Size) else repr(expected.value)
                raise ValueError(
                    f"{subject} is {value!r}, but expected {wanted}, as it was exported"
                )
            return
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{subject} is of type {type(value).__name__}, but expected a tensor")
        if value.dtype != expected.dtype:
            raise TypeError(f"{subject} has dtype {value.dtype}, but expected {expected.dtype}")
        pairs = list(zip(expected.shape, value.shape, strict=False))
        if value.dim() != len(expected.shape) or any(
            isinstance(s, int) and s != n for s, n in pairs
        ):
            wanted = ", ".join("any" if isinstance(s, Size) else str(s) for s in expected.shape)
            raise ValueError(f"{subject} has shape {list(value.shape)}, but expected [{wanted}]")
        for dim, (size, got) in enumerate(pairs):
            if isinstance(size, Size):
                self._check_size(
                    f"Dimension {dim} of the argument {expected.name!r}", size, got, symbols
                )

    def _check_size(self, subject: str, size: Size, got: int, symbols: Any) -> None:
        root, rest = divmod(got - size.offset, size.scale)
        if size.symbol in symbols:
            known, source = symbols[size.symbol]
            if (wanted := known * size.scale + size.offset) != got:
                raise ValueError(f"{subject} is {got}, but expected {wanted} to go with {source}")
            return
        if rest:
            raise ValueError(f"{subject} is {got}, but expected {size.scale} * n + {size.offset}")
        low, high = self.ranges.get(size.symbol, (0, None))
        # PyTorch traces with sizes of 2 or more, and takes the graph to hold for 0 and 1 too.
        if root < (low if low > 2 else min(low, 0)) or (high is not None and root > high):
            least = f"at least {low * size.scale + size.offset}"
            most = "" if high is None else f" and at most {high * size.scale + size.offset}"
            raise ValueError(f"{subject} is {got}, but expected {least}{most}")
        symbols[size.symbol] = root, subject[0].lower() + subject[1:]

    def examples(self) -> list[Any]:
        """Return flattened arguments of the example's shapes, which hold no memory."""

        def example(size: Any) -> Any:
            return size.example if isinstance(size, Size) else size

        return [
            torch.empty_permuted(
                [*map(example, each.shape)],
                each.order or tuple(range(len(each.shape))),
                dtype=each.dtype,
                device="meta",
            )
            if isinstance(each, TensorInput)
            else example(each.value)
            for each in self.inputs
        ]


def _same(a: Any, b: Any) -> bool:
    return isinstance(a, torch.ScriptObject) or bool(a == b or (a != a and b != b))
