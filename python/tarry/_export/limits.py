"""Limits that keep the cost of opening a bundle in proportion to its size.

Each is far above what a real model needs. `save` makes the same checks as `load`.
"""

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

import torch

from _tarry.graph.function import sees_storage
from _tarry.graph.nodes import Graph, Ref, leaves
from tarry._export import conditions, memory
from tarry._export.model import Model, Size, TensorInput

MAX_TEXT_BYTES = 2**30
# Each level takes about two of Python's 1,000 frames to decode or to evaluate.
MAX_NESTING = 256
MAX_DIGITS = 400
MAX_NAME_PARTS = 64
MAX_DIMENSIONS = 64  # NumPy's
MAX_ELEMENTS = 2**48
MAX_CONDITION_BITS = 2**14
MAX_SPAN_BYTES = 2**40
MAX_PADDING_BYTES = 2**20
# Blocks may take `MAX_GAP_BYTES` more than `GAP_FACTOR` times the size of their tensors.
MAX_GAP_BYTES = 2**30
GAP_FACTOR = 16
# Past this much memory in gaps, tensors give up their strides where nothing can tell.
KEPT_GAP_BYTES = 2**26
# A cache that stores equal files once has as many links to one as a model has empty KV caches.
MAX_REREADS = 256

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


class Exceeded(ValueError):
    pass


def check(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        shown = f"{amount:,}" if amount < 2**64 else "more than 2^64"
        raise Exceeded(f"{what} is {shown}, and the limit is {limit:,}")


def _integer(digits: str) -> int:
    check("the number of digits in an integer", len(digits), MAX_DIGITS)
    return int(digits)


def parse_json(text: bytes) -> Any:
    """The nesting is measured first, since `json` recurses."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = b"".join(unescaped.translate(None, _NOT_STRUCTURE).split(b'"')[::2])
    depths = itertools.accumulate(1 if each in b"[{" else -1 for each in brackets)
    check("the depth of nesting", max(depths, default=0), MAX_NESTING)
    return json.loads(text.decode(), parse_int=_integer)


def _require_integers(values: Sequence[Any], least: int = 0) -> None:
    """Python would multiply a list or a string in an integer's place, by repeating it."""
    if any(type(each) is not int or each < least for each in values):
        raise TypeError(f"Expected integers of at least {least}")


def check_shape(name: str, shape: Sequence[int]) -> None:
    check(f"the number of dimensions of {name}", len(shape), MAX_DIMENSIONS)
    _require_integers(shape)
    # A size of 0 excuses no other, since strides leave it out.
    check(f"the number of elements of {name}", math.prod(filter(None, shape)), MAX_ELEMENTS)


def check_name(name: str) -> None:
    """Each part of a dotted name becomes a module within the last."""
    check(f"the depth of nesting of the name {name[:40]}", name.count(".") + 1, MAX_NAME_PARTS)


def check_program(model: Model) -> None:
    """Check all but the state's entries."""
    count = len(model.state) + len(model.inputs)
    _check_inputs(model.graph, count)
    if not set(model.late_writes) <= set(range(count)):
        raise IndexError("The program writes an input that it does not have")
    for node in model.graph.all_nodes():
        for inner in leaves((node.args, node.kwargs), Graph):
            _check_inputs(inner, len(leaves(node.args, Ref | int | float | None)))
    for each in model.inputs:
        sizes = each.shape if isinstance(each, TensorInput) else [each.value]
        for size in leaves(sizes, Size):
            _require_integers([abs(size.scale) - 1, abs(size.offset), abs(size.example)])
            largest = max(abs(size.scale), abs(size.offset), abs(size.example))
            check(f"a number in a dynamic size of {each.name}", largest, 2**63 - 1)
        if isinstance(each, TensorInput):
            check_shape(each.name, [n.example if isinstance(n, Size) else n for n in sizes])
    _require_integers([abs(n) for low, high in model.ranges.values() for n in (low, high or 0)])
    for _, tree in model.conditions:
        bits = conditions.most_bits(tree, MAX_CONDITION_BITS)
        check("the number of bits that a condition on sizes may compute", bits, MAX_CONDITION_BITS)


def _check_inputs(graph: Graph, operands: int) -> None:
    check("the number of a graph's inputs", graph.input_count, operands)


def affordable_placements(
    names: list[str], tensors: list[torch.Tensor], places: list[memory.Placement], graph: Graph
) -> list[memory.Placement]:
    """Return where to load tensors of these shapes and dtypes, which were saved at `places`."""
    for name, tensor, place in zip(names, tensors, places, strict=True):
        _require_integers([place.offset, *place.strides])
        check(f"a stride of {name}", max(place.strides, default=0), 2**63 - 1)
        span = memory.span_in_bytes(tensor, place)
        check(f"the number of bytes that the strides of {name} span", span, MAX_SPAN_BYTES)
    blocks = memory.by_block(places)
    for block in blocks:
        # `save` starts each tensor within those before it, or at the start of the block.
        spans = {i: memory.span_in_bytes(tensors[i], places[i]) for i in block}
        total = sum(spans.values())
        for i in block:
            padding = places[i].offset * tensors[i].itemsize - (total - spans[i])
            what = f"the number of unused bytes in the offset of {names[i]}"
            check(what, padding, MAX_PADDING_BYTES)

    def size_of(block: list[int]) -> int:
        return memory.block_size([tensors[i] for i in block], [places[i] for i in block])

    places, held = list(places), sum(each.nbytes for each in tensors)
    if sum(map(size_of, blocks)) > held + KEPT_GAP_BYTES and not sees_storage(graph):
        for i, *others in blocks:
            if not others and size_of([i]) > GAP_FACTOR * tensors[i].nbytes:
                places[i] = memory.with_narrow_gaps(tensors[i], places[i])
    if blocks:
        widest = names[max(blocks, key=size_of)[0]]
        what = f"the number of bytes that {widest} and the other state take, with their strides,"
        check(what, sum(map(size_of, blocks)), MAX_GAP_BYTES + GAP_FACTOR * held)
    return places
