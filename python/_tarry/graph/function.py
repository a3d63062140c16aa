"""Runs a graph: as one replayed program, or as several with eager nodes between them."""

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from _tarry.graph import control, host_calls
from _tarry.graph.nodes import Graph, Node, Ref, filler, leaves, mapped
from _tarry.native import C
from _tarry.torch_internals.frames import hidden_from_dynamo

# A graph with one of these sees where in its storage an argument lies.
_ABSOLUTE = ("as_strided", "storage_offset", "view.dtype", "view_as_", "set_", "auto_functional")
CPU = torch.device("cpu")


class Refused(Exception):
    """A node could not be captured."""

    def __init__(self, position: int, why: str) -> None:
        super().__init__(why.removeprefix(C.CAPTURE_REFUSED).partition("\n")[0])
        self.position = position


class _Steps:
    """Some consecutive nodes of a graph, called one by one."""

    def __init__(self, graph: Graph, span: range, inputs: list[int], outputs: list[Any]) -> None:
        self._graph, self._span, self._inputs, self._outputs = graph, span, inputs, outputs
        self._functions: dict[tuple[int, torch.device], Function] = {}

    @classmethod
    def whole(cls, graph: Graph) -> "_Steps":
        return cls(graph, range(len(graph.nodes)), list(range(graph.input_count)), graph.outputs)

    @functools.cached_property
    def _calls(self) -> list[tuple[Any, Any, Any, int]]:
        """Each node's function, arguments and site. A graph is recorded anew for each shape."""
        calls = []
        for node in (self._graph.nodes[n] for n in self._span):
            args, kwargs = _for_the_device((node.args, node.kwargs))
            if _makes_a_tensor_from_nothing(node):
                kwargs["device"] = torch.device("xla")
            kwargs.pop("pin_memory", None)
            record = host_calls.recorder_of(node)
            record = record._op if type(record) is OpOverload else record
            calls.append((record, filler(args), filler(kwargs), C.site_of(*node.place)))
        return calls

    @hidden_from_dynamo
    def record(self, arguments: list[Any]) -> list[Any]:
        """Call the nodes on the device's tensors, whichever device the graph was made for."""
        values = dict(zip(self._inputs, arguments, strict=True))
        nodes, first = self._graph.nodes, self._graph.input_count
        with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
            for n, (record, args, kwargs, site) in zip(self._span, self._calls, strict=True):
                C.set_captured_site(site)
                try:
                    if nodes[n].is_eager:
                        raise host_calls.refuse(f"{_name(nodes[n])} needs values")
                    values[first + n] = record(*args(values), **kwargs(values))
                except Refused as inner:
                    raise Refused(n, str(inner)) from None
                except RuntimeError as error:
                    if C.CAPTURE_REFUSED not in str(error):
                        raise
                    raise Refused(n, str(error)) from None
        outputs: list[Any] = mapped(self._outputs, Ref, lambda ref: values[ref.index])
        return outputs

    def run_eagerly(self, arguments: list[Any], device: torch.device | None = None) -> list[Any]:
        values = dict(zip(self._inputs, arguments, strict=True))
        for n in self._span:
            node = self._graph.nodes[n]
            given = functools.partial(self._eagerly, node, values, device)
            args, kwargs = mapped((node.args, node.kwargs), (Ref, torch.device, Graph), given)
            if device is not None and _makes_a_tensor_from_nothing(node):
                kwargs["device"] = device
            if node.is_effect:
                C.sync()
                C.wait()
            with torch.no_grad():
                values[self._graph.input_count + n] = node.target(*args, **kwargs)
        outputs: list[Any] = mapped(self._outputs, Ref, lambda ref: values[ref.index])
        return outputs

    def _eagerly(self, node: Node, values: Any, device: torch.device | None, value: Any) -> Any:
        if isinstance(value, Ref):
            return values[value.index]
        if isinstance(value, torch.device):
            return device or value
        if node.target is control.autocast:
            return functools.partial(_Steps.whole(value).run_eagerly, device=device)
        tensors = leaves(list(values.values()), torch.Tensor)
        where = device or next((t.device for t in tensors if t.device.type == "xla"), CPU)
        if (id(value), where) not in self._functions:
            self._functions[id(value), where] = Function(value, where, moves=device is not None)
        return self._functions[id(value), where]


def _for_the_device(arguments: Any) -> Any:
    def convert(value: torch.device | Graph) -> Any:
        return _Steps.whole(value).record if isinstance(value, Graph) else torch.device("xla")

    return mapped(arguments, (torch.device, Graph), convert)


def _name(node: Node) -> str:
    return str(getattr(node.target, "_name", None) or getattr(node.target, "__name__", node.target))


def _makes_a_tensor_from_nothing(node: Node) -> bool:
    """Whether the op would make it on the CPU for want of a device."""
    schema = getattr(node.target, "_schema", None)
    return schema is not None and node.kwargs.get("device") is None and _is_factory(node.target)


@functools.cache
def _is_factory(op: Any) -> bool:
    parameters = op._schema.arguments
    takes_tensors = any("Tensor" in str(parameter.type) for parameter in parameters)
    return not takes_tensors and any(p.name == "device" and p.kwarg_only for p in parameters)


class Function:
    """Takes and returns lists. `device` is where the graph computes.

    If it `moves`, all of its tensors are there, wherever they were when it was traced. Otherwise
    those that were the CPU's still are.
    """

    def __init__(self, graph: Graph, device: torch.device, moves: bool, name: str = "") -> None:
        self._graph, self._device, self._moves, self._name = graph, device, moves, name
        names = (_name(node) for node in graph.all_nodes())
        self._absolute = any(word in name for name in names for word in _ABSOLUTE)
        self._eager = {n for n, node in enumerate(graph.nodes) if node.is_eager}
        self._splitting = threading.Lock()
        self._last_use = {
            ref.index: n
            for n, uses in enumerate(
                [*((node.args, node.kwargs) for node in graph.nodes), graph.outputs]
            )
            for ref in leaves(uses, Ref)
        }
        self._parts: dict[
            int, tuple[int, list[int], list[int], Callable[[list[Any]], list[Any]]]
        ] = {}
        self.replayer = self._replayer(_Steps.whole(graph), graph.outputs)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        return self.with_constants([])(arguments)

    def with_constants(self, constants: list[Any]) -> Callable[[list[Any]], list[Any]]:
        """Return a function of the arguments before these, which is one frame away from C++."""
        eager, replay = self._eager, self.replayer.__call__

        def call(arguments: list[Any]) -> list[Any]:
            if constants:
                arguments = arguments + constants
            if not eager:
                try:
                    return replay(arguments)
                except (Refused, RuntimeError) as error:
                    self._split(error, range(len(self._graph.nodes)))
            return self._run_in_parts(arguments)

        return call

    def _replayer(self, steps: _Steps, outputs: list[Any]) -> C.Replayer:
        first = self._graph.input_count
        on_host = [
            not self._moves
            and isinstance(output, Ref)
            and output.index >= first
            and self._graph.nodes[output.index - first].device == CPU
            for output in outputs
        ]
        index = -1 if self._device == CPU else self._device.index
        return C.Replayer(steps.record, self._name, index, on_host, self._absolute)

    def _split(self, error: Exception, span: range) -> None:
        """Leave to eager the node that was refused, or all of them if their arguments were."""
        if not isinstance(error, Refused) and not str(error).startswith(C.CAPTURE_REFUSED):
            raise error
        if not span:
            self._eager.add(-1)
        with self._splitting:
            self._eager.update([error.position] if isinstance(error, Refused) else span)
            self._parts.pop(span.start, None)

    def _part(
        self, start: int
    ) -> tuple[int, list[int], list[int], Callable[[list[Any]], list[Any]]]:
        """Return where the part ends, the values that it takes and gives, and its function."""
        with self._splitting:
            if start in self._parts:
                return self._parts[start]
            graph, first = self._graph, self._graph.input_count
            later = (n for n in self._eager if n >= start)
            end = max(min(later, default=len(graph.nodes)), start + 1)
            while end < len(graph.nodes) and graph.nodes[end].target is operator.getitem:
                end += 1
            used = leaves([(node.args, node.kwargs) for node in graph.nodes[start:end]], Ref)
            inputs = sorted({ref.index for ref in used if ref.index < first + start})
            made = [i for i in range(first + start, first + end) if self._last_use.get(i, 0) >= end]
            steps = _Steps(graph, range(start, end), inputs, [*map(Ref, made)])
            run: Callable[[list[Any]], list[Any]]
            if start in self._eager:
                run = functools.partial(
                    steps.run_eagerly, device=self._device if self._moves else None
                )
            else:
                run = self._replayer(steps, [*map(Ref, made)])
            return self._parts.setdefault(start, (end, inputs, made, run))

    @hidden_from_dynamo
    def _run_in_parts(self, arguments: list[Any]) -> list[Any]:
        values, start = dict(enumerate(arguments)), 0
        while start < len(self._graph.nodes):
            end, inputs, made, run = self._part(start)
            try:
                values.update(zip(made, run([values[i] for i in inputs]), strict=True))
            except (Refused, RuntimeError) as error:
                if start in self._eager:
                    raise
                self._split(error, range(start, end))
                continue
            for i in inputs:
                if self._last_use[i] < end:
                    del values[i]
            start = end
        outputs: list[Any] = mapped(self._graph.outputs, Ref, lambda ref: values[ref.index])
        return outputs
