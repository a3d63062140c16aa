"""The backend that ``torch.compile(backend="tarry")`` finds by its entry point."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners

from _tarry.graph import effects, from_fx, scatters
from _tarry.graph.function import CPU, Function
from _tarry.graph.nodes import leaves
from _tarry.native import C
from _tarry.torch_internals import recurrent, resampling

Boxed = Callable[[list[Any]], list[Any]]


def _devices(module: fx.GraphModule) -> set[torch.device]:
    examples = [node.meta.get("val") for node in module.graph.nodes]
    return {tensor.device for tensor in leaves(examples, torch.Tensor)} - {CPU}


def compile_graph(
    module: fx.GraphModule, examples: Sequence[Any], functional: bool = True
) -> Boxed:
    """Compile a graph of ATen ops. Nothing runs before the first call."""
    C.count("DynamoExtractCompiledGraph")
    devices = _devices(module)
    if others := sorted(str(device) for device in devices if device.type not in ("xla", "meta")):
        raise ValueError(f"Tarry compiles for the CPU and xla, but this graph uses {others[0]}")
    if functional:
        scatters.merge_nested(module.graph)
    graph, constants = from_fx.read(module, functional)
    device = next(iter(devices)) if len(devices) == 1 else CPU
    if len(devices) > 1 or device.type == "meta":
        # The device then records each op where it belongs.
        for node in graph.nodes:
            node.is_eager = True
    run = Function(graph, device, moves=False).with_constants(constants)
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Split forward from backward, recomputing only what is surely pure."""
    acts = (
        str(node.target).startswith(("with_effects", "auto_func")) for node in joint.graph.nodes
    )
    if any(acts):
        return partitioners.default_partition(joint, *args, **kwargs)
    return partitioners.min_cut_rematerialization_partition(joint, *args, **kwargs)


def backend(module: fx.GraphModule, examples: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    if settings.get("options"):
        raise ValueError(
            f"Tarry's backend has no options, and got {', '.join(settings['options'])}"
        )
    effects.keep_writes(module)
    compiler = aot_autograd(
        fw_compiler=compile_graph, partition_fn=_partition, keep_inference_input_mutations=True
    )
    with effects.void_ops_marked(), resampling.kept_whole(module):
        compiled: Callable[..., Any] = compiler(module, examples)
    return compiled


importlib.import_module("tarry")
recurrent.trace_for(backend)
