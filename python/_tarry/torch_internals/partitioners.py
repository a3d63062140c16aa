"""Splits a joint graph into forward and backward, so that each random op draws exactly once."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._functorch import compile_utils, partitioners

from _tarry.torch_internals import operators
from _tarry.torch_internals.patching import patch

aten = torch.ops.aten
Halves = tuple[fx.GraphModule, fx.GraphModule]

# The partitioners copy a node's `meta` to both halves.
_MARK = "tarry_is_unrepeatable"


@patch("torch._functorch.partitioners", "has_recomputable_rng_ops")
def save_no_generator_states(original: Callable[..., bool], fx_g: fx.GraphModule) -> bool:
    """PyTorch would redraw from a saved state, in an op that neither a tape nor the device runs."""
    return False


@patch("torch._functorch.compile_utils", "get_aten_target")
def merge_no_draws(original: Callable[..., Any], node: fx.Node) -> Any:
    """Equal calls are merged unless they are on a list that lacks `randn_like` and many more."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return compile_utils.rand_ops[0] if is_random else original(node)


@patch("torch._functorch.partitioners", "_extract_fwd_bwd_modules")
def save_what_was_drawn(
    original: Callable[..., Halves],
    joint_module: fx.GraphModule,
    saved_values: list[fx.Node],
    saved_sym_nodes: list[fx.Node],
    *args: Any,
    **kwargs: Any,
) -> Halves:
    """A checkpoint or a memory budget would have the backward pass draw other numbers."""
    # Each call drops from the lists what the backward graph does not use.
    chosen = list(saved_values), list(saved_sym_nodes)
    halves = original(joint_module, saved_values, saved_sym_nodes, *args, **kwargs)
    in_both = _used_unrepeatable_nodes(halves[0]) & _used_unrepeatable_nodes(halves[1])
    if repeated := [node for node in joint_module.graph.nodes if node.name in in_both]:
        saved_values[:], saved_sym_nodes[:] = chosen
        for node in repeated:
            results = _results_to_save(node, saved_values)
            saved_values += [each for each in results if each not in saved_values]
        halves = original(joint_module, saved_values, saved_sym_nodes, *args, **kwargs)
    _drop_unused_draws(halves[1].graph)
    halves[1].recompile()
    return halves


def _used_unrepeatable_nodes(half: fx.GraphModule) -> set[str]:
    calls = (node for node in half.graph.nodes if node.op == "call_function")
    return {node.name for node in calls if node.meta.get(_MARK) and node.users}


def _results_to_save(node: fx.Node, saved: list[fx.Node]) -> list[fx.Node]:
    if isinstance(node.meta.get("val"), torch.Tensor):
        return [node]
    items = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    is_dropout = node.target is aten.native_dropout.default and isinstance(node.args[1], float)
    if is_dropout and len(items) == 2 and items[0] not in saved:
        _compute_from_the_mask(node, items[0], items[1])
        return [items[1]]
    return [item for item in items.values() if isinstance(item.meta.get("val"), torch.Tensor)]


def _compute_from_the_mask(dropout: fx.Node, output: fx.Node, mask: fx.Node) -> None:
    """The mask takes a byte an element, and the output can then be recomputed."""
    source, p = dropout.args[:2]
    assert isinstance(p, float)
    dropout.append(mask)
    output.target = aten.native_dropout_backward.default
    output.args = source, mask, 0.0 if p == 1 else 1 / (1 - p)


def _drop_unused_draws(backward: fx.Graph) -> None:
    """PyTorch keeps them, and they would advance the generator a second time."""
    for node in reversed(backward.nodes):
        is_pure = not node.is_impure(impure_random=False)
        if node.op == "call_function" and is_pure and not node.users:
            backward.erase_node(node)


def partition(
    joint: fx.GraphModule, *args: Any, is_unrepeatable: Callable[[fx.Node], bool], **kwargs: Any
) -> Halves:
    """The backward graph gets saved results of the nodes that may not give the same twice."""
    for node in joint.graph.nodes:
        node.meta[_MARK] = is_unrepeatable(node)
    # Only this one recomputes nothing unless a checkpoint asks.
    split: Callable[..., Halves] = partitioners.default_partition
    names = (operators.name(node.target) for node in joint.graph.nodes)
    if not any(name.startswith(("with_effects", "auto_functionalized")) for name in names):
        split = partitioners.min_cut_rematerialization_partition
    with save_no_generator_states, merge_no_draws, save_what_was_drawn:
        return split(joint, *args, **kwargs)
