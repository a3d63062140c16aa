"""Runs a graph: as one replayed program, or as several with eager nodes between them."""

import functools
import operator
import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from _tarry.graph import control, effects, host_calls
from _tarry.graph.nodes import Graph, Node, Ref, filler, leaves, mapped
from _tarry.native import DEVICE, C
from _tarry.refusal import Refused
from _tarry.torch_internals import modes, operators
from _tarry.torch_internals.frames import hidden_from_dynamo

# A graph with one of these sees where in its storage an argument lies.
_ABSOLUTE = ("as_strided", "storage_offset", "view.dtype", "view_as_", "set_", "auto_functional")
CPU = torch.device("cpu")


def sees_storage(graph: Graph) -> bool:
    names = (operators.name(node.target) for node in graph.all_nodes())
    return any(word in name for name in names for word in _ABSOLUTE)


class _Steps:
    """Some consecutive nodes of a graph, called one by one."""

    def __init__(self, graph: Graph, span: range, inputs: list[int], outputs: list[Any]) -> None:
        self._graph, self.span, self.inputs, self.outputs = graph, span, inputs, outputs
        self._functions: dict[tuple[int, torch.device], Function] = {}

    @classmethod
    def whole(cls, graph: Graph) -> "_Steps":
        return cls(graph, range(len(graph.nodes)), list(range(graph.input_count)), graph.outputs)

    @functools.cached_property
    def _calls(self) -> list[tuple[Any, Any, Any, int]]:
        """Each node's function, arguments and site. A graph is recorded anew for each shape."""
        calls = []
        for node in (self._graph.nodes[n] for n in self.span):
            args, kwargs = _for_the_device((node.args, node.kwargs))
            if _makes_a_tensor_from_nothing(node):
                kwargs["device"] = DEVICE
            kwargs.pop("pin_memory", None)
            record = host_calls.recorder_of(node)
            calls.append((record, filler(args), filler(kwargs), C.site_of(*node.place)))
        return calls

    @functools.cached_property
    def _last_used_by(self) -> dict[int, list[int]]:
        """By node: the values that neither a later one nor an output needs."""
        dying: dict[int, list[int]] = {}
        for index, n in _last_uses(self._graph, self.span, self.outputs).items():
            dying.setdefault(n, []).append(index)
        return dying

    @hidden_from_dynamo
    def record(self, arguments: list[Any]) -> list[Any]:
        """Call the nodes on the device's tensors, whichever device the graph was made for."""
        with modes.unobserved(), modes.without_autocast():
            return self.record_nested(arguments)

    def record_nested(self, arguments: list[Any]) -> list[Any]:
        values = dict(zip(self.inputs, arguments, strict=True))
        nodes, first = self._graph.nodes, self._graph.input_count
        for n, (record, args, kwargs, site) in zip(self.span, self._calls, strict=True):
            if nodes[n].is_eager:
                raise Refused(f"{operators.name(nodes[n].target)} needs values", n)
            C.start_captured_node(site)
            try:
                values[first + n] = record(*args(values), **kwargs(values))
            except Refused as inner:
                raise Refused(str(inner), n) from None
            except RuntimeError:
                if (why := C.capture_refusal()) is None:
                    raise
                raise Refused(why, n) from None
        outputs: list[Any] = mapped(self.outputs, Ref, lambda ref: values[ref.index])
        return outputs

    @hidden_from_dynamo
    def run_eagerly(self, arguments: list[Any], device: torch.device | None) -> list[Any]:
        """Call the nodes as they are, or with `device` in place of those that they name."""
        with modes.without_autocast(), torch.no_grad():
            return self._run_nested(arguments, device)

    def _run_nested(self, arguments: list[Any], device: torch.device | None) -> list[Any]:
        values = dict(zip(self.inputs, arguments, strict=True))
        for n in self.span:
            node = self._graph.nodes[n]
            given = functools.partial(self._eagerly, node, values, device)
            args, kwargs = mapped((node.args, node.kwargs), (Ref, torch.device, Graph), given)
            if device is not None and _makes_a_tensor_from_nothing(node):
                kwargs["device"] = device
            if node.is_effect:
                C.sync()
                C.wait()
            call = node.target
            if node.draws_on_cpu and device is not None:
                call = functools.partial(_draw_on_cpu, call, device)
            values[self._graph.input_count + n] = call(*args, **kwargs)
            for index in self._last_used_by.get(n, ()):
                del values[index]
        outputs: list[Any] = mapped(self.outputs, Ref, lambda ref: values[ref.index])
        return outputs

    def _eagerly(self, node: Node, values: Any, device: torch.device | None, value: Any) -> Any:
        if isinstance(value, Ref):
            return values[value.index]
        if isinstance(value, torch.device):
            return device or value
        # A capture would not see the autocast that an enclosing node has turned on.
        if node.target is control.autocast or torch.is_autocast_enabled("cpu"):
            return functools.partial(_Steps.whole(value)._run_nested, device=device)
        where = device or _device_of(value, leaves(list(values.values()), torch.Tensor))
        if (id(value), where) not in self._functions:
            self._functions[id(value), where] = Function(value, where, moves=device is not None)
        return self._functions[id(value), where]


def _last_uses(graph: Graph, span: range, outputs: list[Any]) -> dict[int, int]:
    """By value: the last node of the span to use it. Outputs are used at the span's end."""
    users = [*((graph.nodes[n].args, graph.nodes[n].kwargs) for n in span), outputs]
    return {ref.index: n for n, uses in enumerate(users, span.start) for ref in leaves(uses, Ref)}


def _device_of(graph: Graph, operands: list[torch.Tensor]) -> torch.device:
    devices = [*(each.device for each in operands), *(node.device for node in graph.all_nodes())]
    return next((each for each in devices if each and each.type == DEVICE.type), CPU)


def _draw_on_cpu(op: Any, destination: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    """Call an op of a graph that has been moved to `destination` as if it had not been."""
    on_cpu = mapped(
        mapped((args, kwargs), torch.device, lambda _: CPU), torch.Tensor, torch.Tensor.cpu
    )
    results = op(*on_cpu[0], **on_cpu[1])
    originals = effects.written_arguments(op, args, kwargs)
    for original, copy in zip(originals, effects.written_arguments(op, *on_cpu), strict=True):
        original.copy_(copy)
        if results is copy:
            results = original
    return mapped(results, torch.Tensor, lambda each: each.to(destination))


def _for_the_device(arguments: Any) -> Any:
    def convert(value: torch.device | Graph) -> Any:
        return _Steps.whole(value).record_nested if isinstance(value, Graph) else DEVICE

    return mapped(arguments, (torch.device, Graph), convert)


def _makes_a_tensor_from_nothing(node: Node) -> bool:
    """Whether the op would make it on the CPU for want of a device."""
    is_op = isinstance(node.target, operators.OpOverload)
    return is_op and node.kwargs.get("device") is None and _is_factory(node.target)


@functools.cache
def _is_factory(op: Any) -> bool:
    parameters = operators.schema(op).arguments
    takes_tensors = any("Tensor" in str(parameter.type) for parameter in parameters)
    return not takes_tensors and any(p.name == "device" and p.kwarg_only for p in parameters)


class _Part(NamedTuple):
    steps: _Steps
    replayer: C.Replayer | None  # unless its node is eager


class Function:
    """Takes and returns lists. `device` is where the graph computes. Threads may share one.

    If it `moves`, all of its tensors are there, wherever they were when it was traced. Otherwise
    those that were the CPU's still are. The arguments at the `frozen` positions do not change.
    """

    def __init__(
        self,
        graph: Graph,
        device: torch.device,
        moves: bool,
        name: str = "",
        frozen: Collection[int] = (),
    ) -> None:
        self._frozen = set(frozen)
        self._graph, self._device, self._moves, self._name = graph, device, moves, name
        self._destination = device if moves else None
        self._absolute = sees_storage(graph)
        self._whole = _Steps.whole(graph)
        self._last_use = _last_uses(graph, self._whole.span, graph.outputs)
        self._replayer = self._replayer_of(self._whole.record, self._whole)
        # For the next two. A signal handler may call the function while its own thread holds it.
        self._splitting = threading.RLock()
        self._eager = {n for n, node in enumerate(graph.nodes) if self._starts_eager(node)}
        self._parts: dict[int, _Part] = {}  # by first node

    def __call__(self, arguments: list[Any]) -> list[Any]:
        return self.with_constants([])(arguments)

    def with_constants(self, constants: list[Any]) -> Callable[[list[Any]], list[Any]]:
        """Return a function of the arguments before these, which is one frame away from C++."""
        eager, replay = self._eager, self._replayer.__call__

        def call(arguments: list[Any]) -> list[Any]:
            if constants:
                arguments = arguments + constants
            if not eager:
                try:
                    outputs = replay(arguments)
                except Refused as refusal:
                    self._split(refusal.position, 0)
                else:
                    if outputs is None:
                        return self._whole.run_eagerly(arguments, self._destination)
                    return outputs
            return self._run_in_parts(arguments)

        return call

    def stablehlo(
        self, arguments: list[Any], orders: dict[int, tuple[int, ...]]
    ) -> tuple[str, list[int], list[int], bool] | None:
        """Return the text, the tensors that are parameters and written, and whether a seed follows.

        Parameters are row-major, as for `recorder`.
        """
        return self._replayer_of(self.recorder(orders), self._whole).stablehlo(arguments)

    def recorder(self, orders: dict[int, tuple[int, ...]]) -> control.Body:
        """Return a function that records the whole graph on row-major stand-ins.

        The graph gets those in `orders` with their dimensions so ordered in memory, since its views
        may need that.
        """

        def record(given: list[Any]) -> list[Any]:
            copies = {
                i: torch.empty_permuted(given[i].shape, order, dtype=given[i].dtype, device=DEVICE)
                for i, order in orders.items()
            }
            writes = {i: modes.write_count(copy.copy_(given[i])) for i, copy in copies.items()}
            outputs = self._whole.record([copies.get(i, each) for i, each in enumerate(given)])
            for i, copy in copies.items():
                if modes.write_count(copy) > writes[i]:
                    given[i].copy_(copy)
            return outputs

        return record

    def _starts_eager(self, node: Node) -> bool:
        """A program on the device draws from the device's generator alone."""
        if node.is_eager or self._device == CPU:
            return node.is_eager
        if self._moves:
            return node.draws_on_cpu
        return node.device == CPU and effects.draws(node.target, node.args, node.kwargs)

    def _replayer_of(self, record: control.Body, steps: _Steps) -> C.Replayer:
        first = self._graph.input_count
        on_host = [
            not self._moves
            and isinstance(output, Ref)
            and output.index >= first
            and self._graph.nodes[output.index - first].device == CPU
            for output in steps.outputs
        ]
        frozen = [i in self._frozen for i in steps.inputs]
        index = self._device.index if self._device.type == DEVICE.type else -1
        return C.Replayer(record, self._name, index, on_host, self._absolute, frozen)

    def _split(self, refused: int, start: int) -> None:
        """Leave a node to eager, and forget the part that it was in."""
        with self._splitting:
            self._eager.add(refused)
            self._parts.pop(start, None)

    def _part(self, start: int) -> _Part:
        with self._splitting:
            if start in self._parts:
                return self._parts[start]
            graph, first = self._graph, self._graph.input_count
            later = [n for n in tuple(self._eager) if n >= start]
            end = max(min(later, default=len(graph.nodes)), start + 1)
            while end < len(graph.nodes) and graph.nodes[end].target is operator.getitem:
                end += 1
            used = leaves([(node.args, node.kwargs) for node in graph.nodes[start:end]], Ref)
            inputs = sorted({ref.index for ref in used if ref.index < first + start})
            made = range(first + start, first + end)
            outputs = [Ref(i) for i in made if self._last_use.get(i, 0) >= end]
            steps = _Steps(graph, range(start, end), inputs, outputs)
            replayer = None if start in later else self._replayer_of(steps.record, steps)
            return self._parts.setdefault(start, _Part(steps, replayer))

    @hidden_from_dynamo
    def _run_in_parts(self, arguments: list[Any]) -> list[Any]:
        values, start = dict(enumerate(arguments)), 0
        while start < len(self._graph.nodes):
            steps, replayer = self._part(start)
            given = [values[i] for i in steps.inputs]
            try:
                made = None if replayer is None else replayer(given)
            except Refused as refusal:
                self._split(refusal.position, start)
                continue
            if made is None:
                made = steps.run_eagerly(given, self._destination)
            values.update(zip((ref.index for ref in steps.outputs), made, strict=True))
            start = steps.span.stop
            for i in steps.inputs:
                if self._last_use[i] < start:
                    del values[i]
        outputs: list[Any] = mapped(self._graph.outputs, Ref, lambda ref: values[ref.index])
        return outputs
