"""Records custom ops and effects as calls that the host makes when the program runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from _tarry.graph import effects
from _tarry.graph.nodes import Layout, Node, Ref, leaves, mapped
from _tarry.native import C
from _tarry.torch_internals.frames import hidden_from_dynamo

# Bounds the layouts that one node is remembered with.
_MAX_PREPARED = 64
_CPU = torch.device("cpu")


def refuse(why: str) -> RuntimeError:
    return RuntimeError(C.CAPTURE_REFUSED + why)


def _numbered(value: Any, kind: Any) -> Any:
    count = iter(range(2**63))
    return mapped(value, kind, lambda _: Ref(next(count)))


def _filled(template: Any, tensors: list[torch.Tensor]) -> Any:
    return mapped(template, Ref, lambda ref: tensors[ref.index])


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
        if key not in self._prepared:
            if len(self._prepared) >= _MAX_PREPARED:
                self._prepared.clear()
            self._prepared[key] = self._prepare(args, kwargs, given, template)
        function, returns = self._prepared[key]
        return _filled(returns, function.record(given))

    def _prepare(self, args: Any, kwargs: Any, given: list[torch.Tensor], template: Any) -> Any:
        op, written = self._op, []
        if isinstance(op, OpOverload):
            if any(result.alias_info is not None for result in op._schema.returns):
                raise refuse(f"{op.name()} returns its arguments")
            on_device = effects.is_custom(op) and self._node.device != _CPU
            if on_device and op.has_kernel_for_dispatch_key(torch._C.DispatchKey.PrivateUse1):
                raise refuse(f"{op.name()} has a kernel of its own for the device")
            written = leaves(effects.written_arguments(op, args, kwargs), torch.Tensor)
            name = op._schema.name
        else:
            name = f"{op.name()}::{args[1]}" if op.name() == "call_torchbind" else op.name()
        # The op works on copies, which would hide from it what it writes through another name.
        storages = [tensor.untyped_storage()._cdata for tensor in given]
        if any(storages.count(tensor.untyped_storage()._cdata) > 1 for tensor in written):
            raise refuse(f"{name} writes a tensor that it takes twice")
        layouts = self._layouts(name, given, template)
        returned = [
            torch.empty_strided(shape, strides, dtype=dtype, device="xla")
            for dtype, shape, strides in leaves(layouts, Layout)
        ]
        flags = [any(tensor is each for each in written) for tensor in given]
        call = _Call(op, template)
        function = C.HostFunction(name, call, given, flags, returned, self._node.is_effect)
        return function, _numbered(layouts, Layout)

    def _layouts(self, name: str, given: list[torch.Tensor], template: Any) -> Any:
        """Find what the op returns without running it."""
        op = self._op
        if name == "print" or (isinstance(op, OpOverload) and not op._schema.returns):
            return None
        if self._node.has_returns and op is self._node.target:
            return self._node.returns
        if leaves(template, torch.ScriptObject):
            raise refuse(f"the results of {name} are not known")
        try:
            with FakeTensorMode(allow_fallback_kernels=False):
                fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype) for t in given]
                args, kwargs = _filled(template, fakes)
                results = op(*args, **kwargs)
        except Exception as error:
            raise refuse(f"the results of {name} are not known: {error}") from error
        if leaves(results, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            raise refuse(f"{name} returns a number")
        return mapped(results, torch.Tensor, lambda t: Layout(t.dtype, tuple(t.shape), t.stride()))


class _Redirect(TorchDispatchMode):
    def __init__(self, op: OpOverload, call: HostCall) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._op, self._call = op, call

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._call if op is self._op else op)(*args, **(kwargs or {}))


def _functionalized(node: Node) -> Callable[..., Any]:
    """PyTorch's own copying and viewing around the op, with the op itself recorded."""
    from torch._higher_order_ops import auto_functionalize

    dense = getattr(auto_functionalize, f"{node.target.__name__}_dense")
    call = HostCall(node, node.args[0])

    def run(op: OpOverload, **kwargs: Any) -> Any:
        if not isinstance(op, OpOverload):
            raise refuse(f"{op} is not an op")
        with _Redirect(op, call):
            return dense(op, **kwargs)

    return run


def recorder_of(node: Node) -> Callable[..., Any]:
    """Return what to call, on the device's tensors, in place of the node's target."""
    op = node.target
    if getattr(op, "__name__", "").startswith("auto_functionalized"):
        return _functionalized(node)
    if node.is_effect:
        return HostCall(node, op)
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if (
        isinstance(op, OpOverload)
        and effects.is_custom(op)
        and not op.has_kernel_for_dispatch_key(composite)
    ):
        return HostCall(node, op)
    return op
