"""The tensor subclasses in a result of `torch.export.export`, and holding its state."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def is_wrapper(value: object) -> bool:
    """Whether it is of a tensor subclass that says which tensors it is made of."""
    return bool(is_traceable_wrapper_subclass(value))


def reads_an_inner_tensor(op: object) -> bool:
    return getattr(op, "_name", None) == "export::access_subclass_inner_tensor"


def fake_for(module: torch.fx.GraphModule, tensor: torch.Tensor) -> Any:
    """Return a fake of the tensor that ops can take together with the graph's own examples."""
    from torch._guards import detect_fake_mode

    mode: Any = detect_fake_mode([node.meta.get("val") for node in module.graph.nodes])
    return mode.from_tensor(tensor, static_shapes=True)


def retrace(
    function: Callable[..., Any], examples: list[Any], composite: Any
) -> torch.fx.GraphModule:
    """Trace a function on a graph's own examples, whose sizes stay the graph's symbols.

    Given a `composite` op, only that op is decomposed, so a `reshape` in it holds for any strides.
    Given None, the trace is below autograd, where tensor subclasses act.
    """
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import detect_fake_mode
    from torch.fx.experimental.proxy_tensor import make_fx

    mode: Any = detect_fake_mode(examples)
    with mode, enable_python_dispatcher(), torch.no_grad():
        table = {} if composite is None else {composite: composite.decompose}
        return make_fx(function, table, pre_dispatch=bool(table))(*examples)


def fields_of(named_tuple: Any) -> list[str]:
    return list(named_tuple._fields)


Place = tuple[torch.nn.Module, str]


class StateHolder(torch.nn.Module):
    """Keeps values under any dotted names, even those that `register_buffer` would refuse."""

    def tarry_hold(self, dotted_name: str, kind: str, value: Any) -> Place:
        *path, name = dotted_name.split(".")
        owner: torch.nn.Module = self
        for part in path:
            if part not in owner._modules:
                owner._modules[part] = torch.nn.Module()
            owner = owner._modules[part]  # type: ignore[assignment]
        if kind == "parameter":
            owner._parameters[name] = value
        elif isinstance(value, torch.Tensor):
            owner._buffers[name] = value
            if kind != "buffer":
                owner._non_persistent_buffers_set.add(name)
        else:
            vars(owner)[name] = value
        return owner, name

    def tarry_converter(self, convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return what `to`, `cpu` and their like call on each tensor, in place of `convert`."""
        return convert

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Self:
        super()._apply(self.tarry_converter(fn), recurse)  # type: ignore[no-untyped-call]
        return self


def values_at(places: list[Place]) -> list[Any]:
    return [
        owner._parameters[name]
        if name in owner._parameters
        else owner._buffers[name]
        if name in owner._buffers
        else vars(owner)[name]
        for owner, name in places
    ]
