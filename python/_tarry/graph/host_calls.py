"""Records custom ops and effects as calls that the host makes when the program runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from _tarry.graph import effects
from _tarry.graph.nodes import Layout, Node, Ref, leaves, mapped
from _tarry.native import DEVICE, C
from _tarry.refusal import Refused
from _tarry.torch_internals import modes, operators
from _tarry.torch_internals.frames import hidden_from_dynamo
from _tarry.torch_internals.operators import HigherOrderOperator, OpOverload

# Bounds the layouts that one node is remembered with.
_MAX_PREPARED = 64
_CPU = torch.device("cpu")


def _numbered(value: Any, kind: Any) -> Any:
    count = iter(range(2**63))
    return mapped(value, kind, lambda _: Ref(next(count)))


def _filled(template: Any, tensors: list[torch.Tensor]) -> Any:
    return mapped(template, Ref, lambda ref: tensors[ref.index])


def _named(name: str, value: Any) -> list[C.NamedArgument]:
    if isinstance(value, Ref):
        return [C.NamedArgument(name, operand=value.index)]
    is_list = isinstance(value, list | tuple)
    if all(isinstance(each, int | float) for each in (value if is_list else [value])):
        return [C.NamedArgument(name, numbers=list(value) if is_list else value)]
    if is_list:
        return [each for i, item in enumerate(value) for each in _named(f"{name}[{i}]", item)]
    return [C.NamedArgument(name, text=None if value is None else str(value))]


def _named_arguments(op: Any, args: Any, kwargs: Any) -> list[C.NamedArgument] | None:
    """What a compiled model gives its host's function, unless the op is one that it cannot call."""
    if not isinstance(op, OpOverload):
        return None
    given = operators.named_arguments(op, args, kwargs)
    return [each for parameter, value in given for each in _named(parameter.name, value)]


@dataclass
class _Call:
    op: Callable[..., Any]
    arguments: Any  # with a Ref for each tensor

    @hidden_from_dynamo
    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        args, kwargs = _filled(self.arguments, tensors)
        return leaves(self.op(*args, **kwargs), torch.Tensor)


class HostCall:
    def __init__(self, node: Node, op: Any) -> None:
        self._node, self._op = node, op
        self._prepared: dict[str, tuple[C.HostFunction, Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = leaves((args, kwargs), torch.Tensor)
        template = mapped(_numbered((args, kwargs), torch.Tensor), torch.device, lambda _: _CPU)
        objects = [id(each) for each in leaves(template, torch.ScriptObject)]
        key = repr((template, objects, [(t.dtype, t.shape, t.stride()) for t in given]))
        if (prepared := self._prepared.get(key)) is None:
            if len(self._prepared) >= _MAX_PREPARED:
                self._prepared.clear()
            prepared = self._prepared[key] = self._prepare(args, kwargs, given, template)
        function, returns = prepared
        return _filled(returns, function.record(given))

    def _prepare(self, args: Any, kwargs: Any, given: list[torch.Tensor], template: Any) -> Any:
        op, written = self._op, []
        if isinstance(op, OpOverload):
            if any(result.alias_info is not None for result in operators.schema(op).returns):
                raise Refused(f"{op.name()} returns its arguments")
            on_device = effects.is_custom(op) and self._node.device != _CPU
            if on_device and operators.has_a_device_kernel(op):
                raise Refused(f"{op.name()} has a kernel of its own for the device")
            written = leaves(effects.written_arguments(op, args, kwargs), torch.Tensor)
            name = operators.schema(op).name
        else:
            name = f"{op.name()}::{args[1]}" if op.name() == "call_torchbind" else op.name()
        # The op works on copies, which would hide from it what it writes through another name.
        storages = [tensor.untyped_storage() for tensor in given]
        if any(storages.count(tensor.untyped_storage()) > 1 for tensor in written):
            raise Refused(f"{name} writes a tensor that it takes twice")
        layouts = self._layouts(name, given, template)
        returned = [
            torch.empty_strided(shape, strides, dtype=dtype, device=DEVICE)
            for dtype, shape, strides in leaves(layouts, Layout)
        ]
        flags = [any(tensor is each for each in written) for tensor in given]
        call = _Call(op, template)
        named = _named_arguments(op, *template)
        function = C.HostFunction(name, call, given, flags, returned, self._node.is_effect, named)
        return function, _numbered(layouts, Layout)

    def _layouts(self, name: str, given: list[torch.Tensor], template: Any) -> Any:
        """Find what the op returns without running it."""
        op = self._op
        if name == "print" or (isinstance(op, OpOverload) and not operators.schema(op).returns):
            return None
        if self._node.has_returns and op is self._node.target:
            return self._node.returns
        if leaves(template, torch.ScriptObject):
            raise Refused(f"the results of {name} are not known")
        try:
            with modes.shapes_only():
                fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype) for t in given]
                args, kwargs = _filled(template, fakes)
                results = op(*args, **kwargs)
        except Exception as error:
            # It is not a signal handler's, since those wait for the end of a capture.
            raise Refused(f"the results of {name} are not known: {error}") from error
        if leaves(results, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            raise Refused(f"{name} returns a number")
        return mapped(results, torch.Tensor, lambda t: Layout(t.dtype, tuple(t.shape), t.stride()))


def _functionalized(node: Node) -> Callable[..., Any]:
    """PyTorch's own copying and viewing around the op, with the op itself recorded."""
    assert isinstance(node.target, HigherOrderOperator)
    on_copies = operators.copying_form(node.target)
    call = HostCall(node, node.args[0])

    def run(op: OpOverload, **kwargs: Any) -> Any:
        if not isinstance(op, OpOverload):
            raise Refused(f"{op} is not an op")
        with modes.Redirect({op: call}):
            return on_copies(op, **kwargs)

    return run


def recorder_of(node: Node) -> Callable[..., Any]:
    """Return what to call, on the device's tensors, in place of the node's target."""
    op = node.target
    if getattr(op, "__name__", "").startswith("auto_functionalized"):
        return _functionalized(node)
    # It only marks a storage, as the graph is recorded.
    if isinstance(op, OpOverload) and op.name() == "tarry::shard":
        return op
    if node.is_effect or (effects.is_custom(op) and not operators.is_composite(op)):
        return HostCall(node, op)
    return operators.without_its_wrapper(op)
