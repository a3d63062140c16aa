"""Reads an FX graph. This is the pass that removes tokens, and leaves their nodes marked."""

import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx

from _tarry.folders import LIBRARY_FOLDERS
from _tarry.graph import control, effects
from _tarry.graph.nodes import Graph, Layout, Node, Ref, leaves, mapped
from _tarry.native import DEVICE
from _tarry.torch_internals import operators
from _tarry.torch_internals.operators import HigherOrderOperator, OpOverload

_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
# These say nothing at run time that the ops around them do not.
_DROPPED = ("aten::_assert_tensor_metadata", "aten::sym_constrain_range_for_size", "tarry::keep")
_VIEWS = ("aten::view", "aten::_unsafe_view")
_FUNCTIONALIZED = ("auto_functionalized", "auto_functionalized_v2")
_CONTROL: dict[str | None, Any] = {
    "cond": control.cond,
    "while_loop": control.while_loop,
    "scan": control.scan,
    "map_impl": control.map,
}

# The references to a graph's constant tensors, by the `id` of each.
_Constants = dict[int, Ref]


def read(module: fx.GraphModule, functional: bool) -> tuple[Graph, list[torch.Tensor]]:
    """Return the graph, and the constants that it takes after the module's own inputs.

    `functional` promises that no op writes a tensor that is used afterwards.
    """
    constants = _constants_of([module])
    return _read(module, constants, functional), constants


def all_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """With those of the graphs within it."""
    for inner in module.modules():
        if isinstance(inner, fx.GraphModule):
            yield from inner.graph.nodes


def subgraphs(node: fx.Node) -> list[fx.GraphModule]:
    given = [attribute(each) for each in node.all_input_nodes if each.op == "get_attr"]
    return leaves(given, fx.GraphModule)


def attribute(node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _constants_of(modules: list[fx.GraphModule]) -> list[torch.Tensor]:
    nodes = (node for module in modules for node in all_nodes(module) if node.op == "get_attr")
    return list(
        {id(each): each for each in leaves([*map(attribute, nodes)], torch.Tensor)}.values()
    )


def _read(module: fx.GraphModule, constants: list[torch.Tensor], functional: bool) -> Graph:
    inputs = len(module.graph.find_nodes(op="placeholder"))
    graph = Graph(inputs + len(constants))
    refs = {id(each): Ref(inputs + i) for i, each in enumerate(constants)}
    graph.outputs = _Reader(graph, refs, functional).inline(module, map(Ref, range(inputs)))
    return graph


def _with_items_after_their_tuples(graph: fx.Graph) -> Iterable[fx.Node]:
    """Order the nodes so that no tuple need pass from one part of a graph to another."""
    order: dict[fx.Node, None] = {}

    def visit(node: fx.Node) -> None:
        order.setdefault(node)
        for user in node.users:
            if user.target is operator.getitem and user.all_input_nodes == [node]:
                visit(user)

    for node in graph.nodes:
        visit(node)
    return order


def _place(node: fx.Node) -> tuple[str, str, int]:
    for file, line, function in reversed(_FRAME.findall(node.meta.get("stack_trace") or "")):
        if not file.startswith(LIBRARY_FOLDERS):
            return function, file, int(line)
    return "?", "<unknown>", 0


def _is_concrete(value: Any) -> bool:
    tensors = leaves(value, torch.Tensor)
    sizes = [size for tensor in tensors for size in (*tensor.shape, *tensor.stride())]
    symbols = leaves(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return not symbols and all(isinstance(size, int) for size in sizes)


def _layout(tensor: torch.Tensor) -> Layout:
    return Layout(tensor.dtype, tuple(tensor.shape), tensor.stride())


class _Reader:
    def __init__(self, graph: Graph, constants: _Constants, functional: bool) -> None:
        self._graph, self._constants, self._functional = graph, constants, functional

    def inline(self, module: fx.GraphModule, inputs: Any) -> list[Any]:
        values: dict[fx.Node, Any] = dict(
            zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        )
        for node in _with_items_after_their_tuples(module.graph):
            args, kwargs = mapped((node.args, dict(node.kwargs)), fx.Node, values.__getitem__)
            if node.op == "get_attr":
                value = attribute(node)
                values[node] = self._constants.get(id(value), value)
            elif node.op == "call_function":
                values[node] = self._call(node, node.target, args, kwargs, node.meta.get("val"))
            elif node.op == "output":
                return list(args[0]) if isinstance(args[0], list | tuple) else [args[0]]
            elif node.op == "call_module" and node.target == "_guards_fn":
                continue
            elif node.op != "placeholder":
                raise ValueError(f"Tarry takes graphs of ATen ops, but this has `{node.op}` nodes")
        return []

    def _with_subgraphs(self, args: Any) -> tuple[tuple[Any, ...], list[Ref]]:
        """Read the graphs among the arguments. Each takes the constants of them all, last."""
        constants = _constants_of(leaves(args, fx.GraphModule))
        args = mapped(args, fx.GraphModule, lambda each: _read(each, constants, self._functional))
        return tuple(args), [self._constants[id(each)] for each in constants]

    def _call(
        self, source: fx.Node, op: Any, args: Any, kwargs: dict[str, Any], example: Any
    ) -> Any:
        name = op.name() if isinstance(op, HigherOrderOperator) else None
        if (
            op is operator.getitem
            and isinstance(args[0], list | tuple)
            and isinstance(args[1], int)
        ):
            return args[0][args[1]]
        if isinstance(op, OpOverload) and op.name() in _DROPPED:
            return None
        if name == "with_effects":
            return self._with_effects(source, args[1], args[2:], kwargs, example)
        if name == "wrap_with_set_grad_enabled":
            return self.inline(args[1], args[2:])
        if name == "invoke_subgraph" and isinstance(args[0], fx.GraphModule):
            return self.inline(args[0], args[2:])
        if name == "wrap_with_autocast" and not _has_tensors_on(args[4], args[0]):
            return self.inline(args[4], args[5:])

        if name == "wrap_with_autocast":
            args, constants = self._with_subgraphs((args[1], args[2], *args[4:]))
            op, args = control.autocast, (*args, *constants)
        elif name in _CONTROL:
            args, constants = self._with_subgraphs(args)
            op, args, kwargs = _CONTROL[name], (*args[:-1], [*args[-1], *constants]), {}
        elif self._functional and isinstance(op, OpOverload) and op.name() in _VIEWS:
            # The tracer's strides may not be eager's, and without writes a copy is as good.
            op = torch.ops.aten.reshape.default

        tensors = leaves(example, torch.Tensor)
        node = Node(op, tuple(args), kwargs, _place(source))
        node.device = tensors[0].device if tensors else None
        node.is_effect = name in _FUNCTIONALIZED or effects.is_effect(op)
        node.is_eager = _is_eager(op, name, source, tensors)
        if (node.is_effect or effects.is_custom(op)) and "val" in source.meta:
            node.has_returns = _is_concrete(example) and not leaves(example, int | float)
            node.returns = mapped(example, torch.Tensor, _layout) if node.has_returns else None
        return self._graph.add(node)

    def _with_effects(self, source: fx.Node, op: Any, args: Any, kwargs: Any, example: Any) -> Any:
        """Give the op's results after a None, which stands where the token was."""
        results = list(example[1:]) if isinstance(example, list | tuple) else [None]
        count = len(operators.schema(op).returns) if isinstance(op, OpOverload) else len(results)
        ref = self._call(
            source, op, args, kwargs, tuple(results) if count > 1 else (results or [None])[0]
        )
        if ref is not None:
            self._graph.nodes[ref.index - self._graph.input_count].is_effect = True
        if count <= 1:
            return None, ref
        return None, *(self._graph.add(Node(operator.getitem, (ref, i), {})) for i in range(count))


def _has_tensors_on(module: fx.GraphModule, device_type: str) -> bool:
    examples = [node.meta.get("val") for node in all_nodes(module)]
    return any(each.device.type == device_type for each in leaves(examples, torch.Tensor))


def _is_eager(op: Any, name: str | None, source: fx.Node, tensors: list[torch.Tensor]) -> bool:
    if any(t.layout != torch.strided or t.device.type not in ("cpu", DEVICE.type) for t in tensors):
        return True
    if name is not None:
        return name not in (*_FUNCTIONALIZED, "call_torchbind", "print", "wrap_with_autocast")
    if not isinstance(op, OpOverload):
        return False
    if op.namespace in ("profiler", "c10d", "_c10d_functional", "_c10d_functional_autograd"):
        return True
    # Any other op that needs values says so when it is captured.
    return bool(source.meta.get("unbacked_bindings"))
