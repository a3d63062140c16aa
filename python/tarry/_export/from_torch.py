"""Reads a result of `torch.export.export`."""

import os
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from _tarry.graph import from_fx
from _tarry.graph.nodes import Graph, Node, Ref, mapped
from tarry._export import conditions
from tarry._export.model import Model, Size, State, TensorInput, ValueInput
from tarry._export.program import Exported

_KINDS = {
    InputKind.PARAMETER: "parameter",
    InputKind.BUFFER: "buffer",
    InputKind.CONSTANT_TENSOR: "constant",
    InputKind.CUSTOM_OBJ: "constant",
}


def _size(size: Any) -> Any:
    if not isinstance(size, torch.SymInt):
        return size
    expression, example = size.node.expr, size.node.hint
    if expression.is_number:
        return int(expression)
    symbol = min(expression.free_symbols, key=str)
    line = expression.as_poly(symbol) if len(expression.free_symbols) == 1 else None
    if line is None or line.degree() != 1 or not all(c.is_Integer for c in line.all_coeffs()):
        return Size(str(expression), 1, 0, int(example))
    return Size(str(symbol), int(line.LC()), int(line.TC()), int(example))


def _input(name: str, example: Any) -> TensorInput | ValueInput:
    if isinstance(example, torch.Tensor):
        return TensorInput(name, example.dtype, tuple(map(_size, example.shape)))
    return ValueInput(name, _size(example))


def _state(program: torch.export.ExportedProgram, spec: Any) -> State:
    kind = "transient buffer" if spec.persistent is False else _KINDS[spec.kind]
    holder = program.state_dict if spec.target in program.state_dict else program.constants
    return State(spec.target, kind, holder[spec.target])


def _with_inputs(graph: Graph, order: list[int]) -> Graph:
    """Return the graph with only these inputs, in this order. Any other, a token, is None."""
    places = {old: new for new, old in enumerate(order)}

    def moved(ref: Ref) -> Ref | None:
        if ref.index >= graph.input_count:
            return Ref(ref.index - graph.input_count + len(order))
        return Ref(places[ref.index]) if ref.index in places else None

    for node in graph.nodes:
        node.args, node.kwargs = mapped((node.args, node.kwargs), Ref, moved)
    return Graph(len(order), graph.nodes, mapped(graph.outputs, Ref, moved))


def _write_mutations(graph: Graph, signature: Any) -> None:
    """Make writes of the outputs that stand for mutations, and leave the user's outputs alone."""
    places = {spec.target or spec.arg.name: i for i, spec in enumerate(signature.input_specs)}
    outputs = list(zip(signature.output_specs, graph.outputs, strict=True))
    writes = [
        (spec.target, value) for spec, value in outputs if spec.kind.name.endswith("_MUTATION")
    ]

    def unshared(value: Any) -> Any:
        is_input = writes and isinstance(value, Ref) and value.index < graph.input_count
        return graph.add(Node(torch.ops.aten.clone.default, (value,), {})) if is_input else value

    # One input's new value may be another's old one.
    for target, value in [(target, unshared(value)) for target, value in writes]:
        graph.add(Node(torch.ops.aten.copy_.default, (Ref(places[target]), value), {}))
    graph.outputs = [value for spec, value in outputs if spec.kind == OutputKind.USER_OUTPUT]


def convert(program: torch.export.ExportedProgram) -> Exported:
    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(
            f"tarry.export takes a result of torch.export.export, not {type(program).__name__}"
        )
    signature = program.graph_signature
    if signature.backward_signature is not None:
        raise ValueError("tarry.export takes a forward program, and this one has a backward pass")
    graph, constants = from_fx.read(program.graph_module, functional=False)
    _write_mutations(graph, signature)

    # A bundle travels, and its author's folders are no part of it.
    for node in graph.all_nodes():
        function, file, line = node.place
        node.place = function, os.path.basename(file), line

    specs = list(enumerate(signature.input_specs))
    held = [(i, spec) for i, spec in specs if spec.kind in _KINDS]
    given = [(i, spec) for i, spec in specs if spec.kind == InputKind.USER_INPUT]
    state = [_state(program, spec) for _, spec in held]
    state += [State(f"_constant{i}", "constant", value) for i, value in enumerate(constants)]
    order = [*(i for i, _ in held), *range(len(specs), graph.input_count), *(i for i, _ in given)]
    placeholders = program.graph.find_nodes(op="placeholder")
    inputs = [
        _input(spec.arg.name, getattr(spec.arg, "value", placeholders[i].meta.get("val")))
        for i, spec in given
    ]
    ranges = {
        str(symbol): (
            int(bounds.lower) if bounds.lower.is_Integer else -(2**63),
            int(bounds.upper) if bounds.upper.is_Integer else None,
        )
        for symbol, bounds in program.range_constraints.items()
    }
    call = program.module_call_graph[0].signature
    assert call is not None
    count = call.in_spec.child(0).num_children
    names = [*(call.forward_arg_names or []), *(f"arg{i}" for i in range(count))][:count]
    graph = _with_inputs(graph, order)
    examples = [placeholders[i].meta.get("val") for i, _ in given]
    sizes = [size for each in examples for size in getattr(each, "shape", [each])]
    assumed = list(conditions.assumed(sizes))
    return Exported(
        Model(graph, state, inputs, ranges, assumed, names, call.in_spec, call.out_spec)
    )
