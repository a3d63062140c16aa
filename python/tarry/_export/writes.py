"""Which of its inputs an FX graph of ATen ops may write."""

from typing import Any

import torch
from torch import fx

from _tarry.graph import from_fx
from _tarry.graph.nodes import leaves
from _tarry.torch_internals import operators
from _tarry.torch_internals.operators import OpOverload


def _written_by(node: fx.Node) -> list[fx.Node]:
    op = node.target
    if isinstance(op, OpOverload):
        given = operators.named_arguments(op, node.args, node.kwargs)
        written = operators.writable_parameters(op)
        return leaves([value for parameter, value in given if parameter.name in written], fx.Node)
    if getattr(op, "__name__", "") == "with_effects":
        inner = node.args[1]
        is_mutable = isinstance(inner, OpOverload) and operators.schema(inner).is_mutable
        return node.all_input_nodes if is_mutable else []
    return node.all_input_nodes if any(map(written_inputs, from_fx.subgraphs(node))) else []


def _storages(node: fx.Node) -> set[Any]:
    examples = leaves(node.meta.get("val"), torch.Tensor)
    return {each.untyped_storage() for each in examples if each.layout == torch.strided}


def _aliased_by(node: fx.Node) -> list[fx.Node]:
    """The operands that its result may share memory with."""
    op = node.target
    if not isinstance(op, OpOverload) or torch.Tag.maybe_aliasing_or_mutating in op.tags:
        return node.all_input_nodes
    given = operators.named_arguments(op, node.args, node.kwargs)
    declared = leaves([value for parameter, value in given if parameter.alias_info], fx.Node)
    # Composites such as `type_as` may return their operand without saying so.
    return declared + [each for each in node.all_input_nodes if _storages(each) & _storages(node)]


def has_writes(module: fx.GraphModule) -> bool:
    return any(map(_written_by, from_fx.all_nodes(module)))


def written_inputs(module: fx.GraphModule) -> set[int]:
    """Return their positions. It may name too many, and never too few."""
    written: set[fx.Node] = set()
    for node in reversed(module.graph.nodes):
        written.update(_written_by(node))
        if node in written:
            written.update(_aliased_by(node))
    placeholders = module.graph.find_nodes(op="placeholder")
    return {i for i, node in enumerate(placeholders) if node in written}
