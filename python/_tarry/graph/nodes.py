"""A graph as a flat list of calls. It has no tokens: each node says whether it is an effect."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


@dataclass(frozen=True)
class Ref:
    """A value of a graph. Its inputs are numbered first, and then its nodes."""

    index: int


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass
class Node:
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The function, file and line of the user's that it came from.
    place: tuple[str, str, int] = ("?", "<unknown>", 0)
    # Whether it runs even if nothing uses it.
    is_effect: bool = False
    # Whether it needs values, or has results that cannot be known without them.
    is_eager: bool = False
    # What a host call returns, with a `Layout` for each tensor, if no size in it is symbolic.
    returns: Any = None
    has_returns: bool = False
    # The device of its tensors, if it is known to have any.
    device: torch.device | None = None
    # Whether it takes the CPU's random numbers, wherever the graph is moved.
    draws_on_cpu: bool = False


@dataclass
class Graph:
    input_count: int
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)

    def add(self, node: Node) -> Ref:
        self.nodes.append(node)
        return Ref(self.input_count + len(self.nodes) - 1)

    def all_nodes(self) -> Iterator["Node"]:
        """With those of the graphs that its nodes take."""
        for node in self.nodes:
            yield node
            for inner in leaves((node.args, node.kwargs), Graph):
                yield from inner.all_nodes()


def mapped(value: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """Return nested arguments with `function` applied to each one that is of `kind`."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list):
        return [mapped(item, kind, function) for item in value]
    if isinstance(value, tuple) and not isinstance(value, Layout):
        return tuple(mapped(item, kind, function) for item in value)
    if isinstance(value, dict):
        return {key: mapped(item, kind, function) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*mapped((value.start, value.stop, value.step), kind, function))
    return value


def leaves(value: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    mapped(value, kind, found.append)
    return found


def filler(value: Any) -> Callable[[dict[int, Any]], Any]:
    """Return a function that puts a graph's values in the places of the references."""
    if isinstance(value, Ref):
        return operator.itemgetter(value.index)
    if not leaves(value, Ref):
        return lambda _: value
    if type(value) not in (list, tuple):
        return lambda values: mapped(value, Ref, lambda ref: values[ref.index])
    kind, parts = type(value), [*map(filler, value)]
    return lambda values: kind([part(values) for part in parts])
