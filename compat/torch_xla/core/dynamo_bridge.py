"""Compiles an FX graph of any operators, for callers that have their own front end."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from tarry._compat import (
    compile_graph,
    hidden_from_dynamo,
    pytree,
    reparametrize_module,
    trace_on_fakes,
)
from torch_xla._unsupported import absent_names

__getattr__ = absent_names(__name__)


def _kind(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, value.shape, value.stride()
    return repr(value)


class _Extracted:
    """Traces the graph down to ATen's ops for each kind of arguments, on fake tensors."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._traced: dict[Hashable, tuple[Callable[[list[Any]], list[Any]], pytree.TreeSpec]] = {}

    @hidden_from_dynamo
    def __call__(self, *args: Any) -> Any:
        function, tensors, structure = self.prepare(args)
        with torch.no_grad():
            return pytree.tree_unflatten(function(tensors), structure)

    def prepare(self, args: Sequence[Any]) -> tuple[Any, list[torch.Tensor], pytree.TreeSpec]:
        state = dict((*self._module.named_parameters(), *self._module.named_buffers()))
        inputs, layout = pytree.tree_flatten((state, tuple(args)))
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        key = layout, *map(_kind, inputs)
        if key not in self._traced:
            self._traced[key] = self._trace(inputs, layout, tensors)
        function, structure = self._traced[key]
        return function, tensors, structure

    def _trace(
        self, inputs: list[Any], layout: pytree.TreeSpec, tensors: list[torch.Tensor]
    ) -> tuple[Callable[[list[Any]], list[Any]], pytree.TreeSpec]:
        structures = []

        def flat(*fakes: torch.Tensor) -> list[Any]:
            unused = iter(fakes)
            given = [next(unused) if isinstance(each, torch.Tensor) else each for each in inputs]
            state, args = pytree.tree_unflatten(given, layout)
            with reparametrize_module(self._module, state, True):
                outputs, structure = pytree.tree_flatten(
                    fx.Interpreter(self._module).run(*args, enable_io_processing=False)
                )
            structures.append(structure)
            return outputs

        # Detached, a tensor that is passed twice is still two inputs.
        examples = [tensor.detach() for tensor in tensors]
        with torch.no_grad():
            graph = trace_on_fakes(flat, examples)
        return compile_graph(graph, examples), structures[0]


@hidden_from_dynamo
def extract_compiled_graph(
    xla_model: fx.GraphModule, xla_args: Sequence[Any]
) -> Callable[..., Any]:
    """Return a function with the graph's arguments and results. Extracting runs nothing."""
    extracted = _Extracted(xla_model)
    extracted.prepare(xla_args)
    return extracted
