"""Reads an FX graph. This is the pass that removes tokens, and leaves their nodes marked."""

import operator
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload

from _tarry.folders import LIBRARY_FOLDERS
from _tarry.graph import control, effects
from _tarry.graph.nodes import Graph, Layout, Node, Ref, leaves, mapped

aten = torch.ops.aten
higher = torch.ops.higher_order

_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
# These say nothing at run time that the ops around them do not.
_DROPPED = {
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range_for_size.default,
    torch.ops.tarry.keep.default,
}
_FUNCTIONALIZED = ("auto_functionalized", "auto_functionalized_v2")


def read(module: fx.GraphModule, functional: bool) -> tuple[Graph, list[Any]]:
    """Return the graph, and the constants that it takes after the module's own inputs."""
    names = _constant_names(module)
    inputs = len(module.graph.find_nodes(op="placeholder"))
    graph = Graph(inputs + len(names))
    constants = {name: Ref(inputs + i) for i, name in enumerate(names)}
    graph.outputs = _Reader(graph, functional).inline(module, [*map(Ref, range(inputs))], constants)
    return graph, [operator.attrgetter(name)(module) for name in names]


def _constant_names(module: fx.GraphModule) -> list[str]:
    names = dict.fromkeys(str(node.target) for node in module.graph.find_nodes(op="get_attr"))
    return [name for name in names if isinstance(operator.attrgetter(name)(module), torch.Tensor)]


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
    def __init__(self, graph: Graph, functional: bool) -> None:
        self._graph, self._functional = graph, functional

    def inline(self, module: fx.GraphModule, inputs: Any, constants: dict[str, Ref]) -> list[Any]:
        values: dict[fx.Node, Any] = dict(
            zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        )
        for node in _with_items_after_their_tuples(module.graph):
            args, kwargs = mapped((node.args, dict(node.kwargs)), fx.Node, values.__getitem__)
            if node.op == "get_attr":
                known = constants.get(str(node.target))
                values[node] = known or operator.attrgetter(str(node.target))(module)
            elif node.op == "call_function":
                values[node] = self._call(node, node.target, args, kwargs, node.meta.get("val"))
            elif node.op == "output":
                return list(args[0]) if isinstance(args[0], list | tuple) else [args[0]]
            elif node.op == "call_module" and node.target == "_guards_fn":
                continue
            elif node.op != "placeholder":
                raise ValueError(f"Tarry takes graphs of ATen ops, but this has `{node.op}` nodes")
        return []

    def _subgraph(self, module: fx.GraphModule) -> Graph:
        graph = Graph(len(module.graph.find_nodes(op="placeholder")))
        graph.outputs = _Reader(graph, self._functional).inline(
            module, map(Ref, range(graph.input_count)), {}
        )
        return graph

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
        if op in _DROPPED:
            return None
        if name == "with_effects":
            return self._with_effects(source, args[1], args[2:], kwargs, example)
        if name == "wrap_with_set_grad_enabled":
            return self.inline(args[1], args[2:], {})
        if name == "invoke_subgraph" and isinstance(args[0], fx.GraphModule):
            return self.inline(args[0], args[2:], {})

        if name == "wrap_with_autocast":
            op, args = control.autocast, (args[1], args[2], *args[4:])
        op = {"cond": control.cond, "while_loop": control.while_loop}.get(name or "", op)
        if op in (control.autocast, control.cond, control.while_loop):
            args = mapped(args, fx.GraphModule, self._subgraph)
        elif self._functional and op in (aten.view.default, aten._unsafe_view.default):
            # The tracer's strides may not be eager's, and without writes a copy is as good.
            op = aten.reshape.default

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
        count = len(op._schema.returns) if isinstance(op, OpOverload) else len(results)
        ref = self._call(
            source, op, args, kwargs, tuple(results) if count > 1 else (results or [None])[0]
        )
        if ref is not None:
            self._graph.nodes[ref.index - self._graph.input_count].is_effect = True
        if count <= 1:
            return None, ref
        return None, *(self._graph.add(Node(operator.getitem, (ref, i), {})) for i in range(count))


def _is_eager(op: Any, name: str | None, source: fx.Node, tensors: list[torch.Tensor]) -> bool:
    if any(t.layout != torch.strided or t.device.type not in ("cpu", "xla") for t in tensors):
        return True
    if name is not None:
        return name not in (*_FUNCTIONALIZED, "call_torchbind", "print", "wrap_with_autocast")
    if not isinstance(op, OpOverload):
        return False
    if op.namespace in ("profiler", "c10d", "_c10d_functional", "_c10d_functional_autograd"):
        return True
    # Any other op that needs values says so when it is captured.
    return bool(source.meta.get("unbacked_bindings"))
