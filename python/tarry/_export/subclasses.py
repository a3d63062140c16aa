"""Rewrites an FX graph whose state has tensor subclasses, such as torchao's, in plain tensors.

A wrapper subclass becomes its inner tensors, and an op that takes one becomes the ops that the
subclass calls on those. torchao's composite ops are inlined, so the result runs without torchao.

`run_decompositions` unwraps subclasses too, but it also functionalizes the whole graph. That
deletes some effects, forgets which tensors share memory, and renames the state.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from _tarry.graph import effects, from_fx
from _tarry.graph.nodes import leaves, mapped
from _tarry.torch_internals import exported, operators
from _tarry.torch_internals.operators import OpOverload

# The results that a trace has nodes for. Any others are constants.
_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


class NeedsSubclass(Exception):
    """The graph returns a subclass, or uses one in a way that cannot be traced."""


def inner_tensors(tensor: Any, name: str) -> dict[str, Any]:
    """Return the plain tensors in a value by dotted name, as in ``weight.scale``."""
    if not exported.is_wrapper(tensor):
        return {name: tensor}
    parts = (
        inner_tensors(getattr(tensor, attribute), f"{name}.{attribute}")
        for attribute in tensor.__tensor_flatten__()[0]
    )
    return {path: inner for part in parts for path, inner in part.items()}


@dataclass
class _Wrapper:
    """Stands for a subclass in the new graph."""

    example: Any
    attributes: dict[str, "fx.Node | _Wrapper"]


def _stand_in(example: Any, nodes: Iterator[fx.Node]) -> fx.Node | _Wrapper:
    if not exported.is_wrapper(example):
        return next(nodes)
    names = example.__tensor_flatten__()[0]
    return _Wrapper(example, {name: _stand_in(getattr(example, name), nodes) for name in names})


def _nodes_of(value: fx.Node | _Wrapper) -> list[fx.Node]:
    if isinstance(value, fx.Node):
        return [value]
    return [node for inner in value.attributes.values() for node in _nodes_of(inner)]


def _rebuilt(value: fx.Node | _Wrapper, tensors: dict[fx.Node, Any]) -> Any:
    if isinstance(value, fx.Node):
        return tensors[value]
    inner = {name: _rebuilt(each, tensors) for name, each in value.attributes.items()}
    like = value.example
    context = like.__tensor_flatten__()[1]
    return type(like).__tensor_unflatten__(inner, context, like.shape, like.stride())


def _spliced(arguments: Any) -> Any:
    """Put each wrapper's inner tensors in its place, among a higher-order op's operands."""
    items: list[Any] = []
    for each in arguments:
        if isinstance(each, _Wrapper):
            items += _nodes_of(each)
        else:
            items.append(_spliced(each) if isinstance(each, list | tuple) else each)
    return tuple(items) if isinstance(arguments, tuple) else items


def _is_inlined(op: Any) -> bool:
    return effects.is_custom(op) and op.namespace == "torchao" and operators.is_composite(op)


class _Rewriter:
    def __init__(self) -> None:
        self._graph = fx.Graph()
        self._attributes: dict[str, Any] = {}

    def rewrite(self, module: fx.GraphModule, wrappers: dict[int, Any]) -> fx.GraphModule:
        """`wrappers` has an example of each input that is to be unwrapped, by position."""
        values: dict[fx.Node, Any] = {}
        for i, node in enumerate(module.graph.find_nodes(op="placeholder")):
            if i in wrappers:
                inner = inner_tensors(wrappers[i], node.name).items()
                inputs = (self._input(path.replace(".", "_"), each) for path, each in inner)
                values[node] = _stand_in(wrappers[i], inputs)
            else:
                values[node] = self._graph.node_copy(node)
        for node in module.graph.nodes:
            if node.op != "placeholder":
                args, kwargs = mapped((node.args, dict(node.kwargs)), fx.Node, values.__getitem__)
                values[node] = self._rewritten(node, args, kwargs)
        return fx.GraphModule(self._attributes, self._graph)

    def _input(self, name: str, example: Any) -> fx.Node:
        node = self._graph.placeholder(name)
        node.target, node.meta["val"] = node.name, example
        return node

    def _rewritten(self, node: fx.Node, args: Any, kwargs: dict[str, Any]) -> Any:
        op, has_wrappers = node.target, bool(leaves((args, kwargs), _Wrapper))
        if node.op == "get_attr":
            value = from_fx.attribute(node)
            # A subgraph is rewritten at each call, since that says which operands are wrappers.
            return value if isinstance(value, fx.GraphModule) else self._hold(value)
        if node.op == "call_module":
            self._attributes[str(op)] = from_fx.attribute(node)
        if op is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if has_wrappers and exported.reads_an_inner_tensor(op):
            return args[0].attributes[args[1]]
        if _is_inlined(op) or (has_wrappers and isinstance(op, OpOverload)):
            return self._traced(node, args, kwargs)
        if leaves(args, fx.GraphModule):
            args = self._with_subgraphs(args)
        if leaves((args, kwargs), _Wrapper):
            raise NeedsSubclass
        new = self._graph.create_node(node.op, op, args, kwargs, node.name)
        new.meta = dict(node.meta)
        return new

    def _hold(self, value: Any) -> fx.Node:
        name = f"held{len(self._attributes)}"
        self._attributes[name] = value
        return self._graph.create_node("get_attr", name)

    def _with_subgraphs(self, args: Any) -> Any:
        operands = leaves(args, fx.Node | _Wrapper | int | float)

        def rewritten(module: fx.GraphModule) -> fx.Node:
            # Every higher-order op ends with the operands of its subgraphs.
            first = len(operands) - len(module.graph.find_nodes(op="placeholder"))
            wrappers = {
                i - first: each.example
                for i, each in enumerate(operands)
                if isinstance(each, _Wrapper)
            }
            return self._hold(_Rewriter().rewrite(module, wrappers))

        return _spliced(mapped(args, fx.GraphModule, rewritten))

    def _traced(self, node: fx.Node, args: Any, kwargs: dict[str, Any]) -> Any:
        """Add the ops that the node's op calls on plain tensors, and return its results."""
        given = leaves((args, kwargs), fx.Node | _Wrapper)
        inputs = list(dict.fromkeys(inner for each in given for inner in _nodes_of(each)))
        has_wrappers = any(isinstance(each, _Wrapper) for each in given)
        op: Any = node.target
        results: list[Any] = []

        def call(*examples: Any) -> list[Any]:
            tensors = dict(zip(inputs, examples, strict=True))
            positional, named = mapped(
                (args, kwargs), fx.Node | _Wrapper, lambda each: _rebuilt(each, tensors)
            )
            results.append(op(*positional, **named))
            made = leaves(results, _TRACED)
            return [inner for each in made for inner in inner_tensors(each, "").values()]

        try:
            examples = [each.meta["val"] for each in inputs]
            traced = exported.retrace(call, examples, None if has_wrappers else op)
        except Exception as error:
            raise NeedsSubclass from error
        values = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for inner in traced.graph.nodes:
            if inner.op == "get_attr":
                values[inner] = self._hold(from_fx.attribute(inner))
            elif inner.op == "call_function":
                values[inner] = self._graph.node_copy(inner, values.__getitem__)
                values[inner].meta["stack_trace"] = node.meta.get("stack_trace")
        outputs = map(values.__getitem__, leaves(traced.graph.output_node().args, fx.Node))
        return mapped(results[0], _TRACED, lambda each: _stand_in(each, outputs))


def unwrap(module: fx.GraphModule, wrappers: dict[int, torch.Tensor]) -> fx.GraphModule:
    """Return a graph that takes the `inner_tensors` of the wrappers, which are by position."""
    if not wrappers and not any(_is_inlined(node.target) for node in from_fx.all_nodes(module)):
        return module
    fakes = {i: exported.fake_for(module, each) for i, each in wrappers.items()}
    return _Rewriter().rewrite(module, fakes)
