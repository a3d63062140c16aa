"""Reads a result of `torch.export.export`."""

import dataclasses
import os
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind, InputSpec, OutputKind

from _tarry.graph import effects, from_fx
from _tarry.graph.nodes import Graph, Node, Ref, mapped
from _tarry.torch_internals import exported
from _tarry.torch_internals.exported import guards
from tarry._export import conditions, memory, subclasses, writes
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
        return Size(guards.python_text(expression), 1, 0, int(example))
    return Size(str(symbol), int(line.LC()), int(line.TC()), int(example))


def _example_of(size: int | Size) -> int:
    return size.example if isinstance(size, Size) else size


def _order(example: torch.Tensor) -> tuple[int, ...] | None:
    """In numbers, since comparing symbolic sizes would add to the program's guards."""
    if example.layout != torch.strided:
        return None
    shape, strides = (
        [_example_of(_size(n)) for n in ns] for ns in (example.shape, example.stride())
    )
    concrete = torch.empty_strided(shape, strides, device="meta")
    return None if concrete.is_contiguous() else memory.order_in_memory(concrete)


def _conditions(program: torch.export.ExportedProgram, examples: list[Any]) -> list[Any]:
    sizes = [_size(size) for each in examples for size in getattr(each, "shape", [each])]
    symbols = {s.symbol: (s.example - s.offset) // s.scale for s in sizes if isinstance(s, Size)}
    return conditions.encode(guards.size_guards(program, examples), symbols)


def _input(name: str, example: Any) -> TensorInput | ValueInput:
    if isinstance(example, torch.Tensor):
        return TensorInput(name, example.dtype, tuple(map(_size, example.shape)), _order(example))
    return ValueInput(name, _size(example))


def _state(spec: Any, value: Any) -> State:
    kind = "transient buffer" if spec.persistent is False else _KINDS[spec.kind]
    return State(spec.target, kind, value)


def _unwrapped(
    program: torch.export.ExportedProgram,
) -> tuple[fx.GraphModule, list[InputSpec], dict[Any, Any]]:
    """Return the graph, its inputs and the state by name, without subclasses if that can be."""
    specs = program.graph_signature.input_specs
    values: dict[Any, Any] = {**program.constants, **program.state_dict}
    held = {i: values[spec.target] for i, spec in enumerate(specs) if spec.kind in _KINDS}
    wrappers = {i: value for i, value in held.items() if exported.is_wrapper(value)}
    try:
        module = subclasses.unwrap(program.graph_module, wrappers)
    except subclasses.NeedsSubclass:
        return program.graph_module, specs, values
    plain_specs = []
    parameters: dict[int, torch.Tensor] = {}  # by `id`, so that tied weights stay tied
    for i, spec in enumerate(specs):
        if i not in wrappers:
            plain_specs.append(spec)
            continue
        for name, inner in subclasses.inner_tensors(wrappers[i], str(spec.target)).items():
            if spec.kind == InputKind.PARAMETER:
                inner = parameters.setdefault(id(inner), torch.nn.Parameter(inner, False))
            values[name] = inner
            plain_specs.append(dataclasses.replace(spec, target=name))
    return module, plain_specs, values


def _detach(state: list[State], written: set[int]) -> None:
    """Replace the original model's tensors, so that nothing that the program does can reach them.

    Parameters that it only reads keep their memory, which may be most of the machine's.
    """
    shared = {id(each.value) for each in state if each.kind == "parameter"}
    shared -= {id(e.value) for i, e in enumerate(state) if i in written or e.kind != "parameter"}
    tensors = {id(e.value): e.value for e in state if isinstance(e.value, torch.Tensor)}
    plain = [each for each in tensors.values() if memory.is_plain(each)]
    new: dict[int, torch.Tensor] = {}
    for block in memory.by_block(memory.placements(plain)):
        members = [plain[i] for i in block]
        if not shared.issuperset(map(id, members)):
            new.update(zip(map(id, members), memory.copies(members), strict=True))
    for key, tensor in tensors.items():
        if key not in new:
            new[key] = tensor.detach() if key in shared else tensor.detach().clone()
        if isinstance(tensor, torch.nn.Parameter):
            new[key] = torch.nn.Parameter(new[key], tensor.requires_grad)
    for entry in state:
        entry.value = new.get(id(entry.value), entry.value)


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


def _write_mutations(graph: Graph, input_specs: list[InputSpec], output_specs: Any) -> list[int]:
    """Make writes of the outputs that stand for mutations, and return the inputs so written."""
    places = {spec.target or spec.arg.name: i for i, spec in enumerate(input_specs)}
    outputs = list(zip(output_specs, graph.outputs, strict=True))
    mutations = [
        (spec.target, value) for spec, value in outputs if spec.kind.name.endswith("_MUTATION")
    ]

    def unshared(value: Any) -> Any:
        is_input = mutations and isinstance(value, Ref) and value.index < graph.input_count
        return graph.add(Node(torch.ops.aten.clone.default, (value,), {})) if is_input else value

    # One input's new value may be another's old one.
    for target, value in [(target, unshared(value)) for target, value in mutations]:
        graph.add(Node(torch.ops.aten.copy_.default, (Ref(places[target]), value), {}))
    graph.outputs = [value for spec, value in outputs if spec.kind == OutputKind.USER_OUTPUT]
    return [places[target] for target, _ in mutations]


def _mark_draws_on_cpu(graph: Graph) -> None:
    """A program traced on the CPU alone moves whole. In any other, the CPU was a choice."""
    if any(node.device and node.device.type != "cpu" for node in graph.all_nodes()):
        for node in graph.all_nodes():
            is_on_cpu = node.device is not None and node.device.type == "cpu"
            node.draws_on_cpu = is_on_cpu and effects.draws(node.target, node.args, node.kwargs)


def convert(program: torch.export.ExportedProgram) -> Exported:
    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(
            f"tarry.export takes a result of torch.export.export, not {type(program).__name__}"
        )
    signature = program.graph_signature
    if signature.backward_signature is not None:
        raise ValueError("tarry.export takes a forward program, and this one has a backward pass")
    module, input_specs, values = _unwrapped(program)
    graph, constants = from_fx.read(module, functional=not writes.has_writes(module))
    late_writes = _write_mutations(graph, input_specs, signature.output_specs)
    _mark_draws_on_cpu(graph)

    # A bundle travels, and its author's folders are no part of it.
    for node in graph.all_nodes():
        function, file, line = node.place
        node.place = function, os.path.basename(file), line

    specs = list(enumerate(input_specs))
    held = [(i, spec) for i, spec in specs if spec.kind in _KINDS]
    given = [(i, spec) for i, spec in specs if spec.kind == InputKind.USER_INPUT]
    state = [_state(spec, values[spec.target]) for _, spec in held]
    state += [State(f"_constant{i}", "constant", value) for i, value in enumerate(constants)]
    order = [*(i for i, _ in held), *range(len(specs), graph.input_count), *(i for i, _ in given)]
    written = {*writes.written_inputs(module), *late_writes}
    _detach(state, {new for new, old in enumerate(order) if old in written})
    placeholders = module.graph.find_nodes(op="placeholder")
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
    assumed = _conditions(program, examples)
    model = Model(graph, state, inputs, ranges, assumed, names, call.in_spec, call.out_spec)
    model.late_writes = [*map(order.index, late_writes)]
    model.check_late_writes([*(entry.value for entry in state), *(None for _ in inputs)])
    return Exported(model)
