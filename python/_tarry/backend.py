"""The backend that ``torch.compile(backend="tarry")`` finds by its entry point."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from _tarry import engine
from _tarry.graph import effects, from_fx, overlaps, scatters
from _tarry.graph.function import CPU, Function
from _tarry.graph.nodes import leaves
from _tarry.native import DEVICE, C
from _tarry.torch_internals import aot_autograd, dynamo, partitioners, recurrent, resampling


def _devices(module: fx.GraphModule) -> set[torch.device]:
    examples = [node.meta.get("val") for node in from_fx.all_nodes(module)]
    return {tensor.device for tensor in leaves(examples, torch.Tensor)} - {CPU}


def compile_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    functional: bool = True,
    frozen: Sequence[int] = (),
) -> aot_autograd.Boxed:
    """Compile a graph of ATen ops. Nothing runs before the first call."""
    C.count("DynamoExtractCompiledGraph")
    devices = _devices(module)
    if others := sorted(str(each) for each in devices if each.type not in (DEVICE.type, "meta")):
        raise ValueError(f"Tarry compiles for the CPU and xla, but this graph uses {others[0]}")
    if functional:
        scatters.merge_nested(module.graph)
    graph, constants = from_fx.read(module, functional)
    device = next(iter(devices)) if len(devices) == 1 else CPU
    if len(devices) > 1 or device.type == "meta":
        # The device then records each op where it belongs.
        for node in graph.nodes:
            node.is_eager = True
    return Function(graph, device, moves=False, frozen=frozen).with_constants(constants)


def _is_unrepeatable(node: fx.Node) -> bool:
    """A custom op may draw random numbers without saying so."""
    calls = [
        node,
        *(each for inner in from_fx.subgraphs(node) for each in from_fx.all_nodes(inner)),
    ]
    return any(
        effects.is_custom(call.target) or effects.draws(call.target, call.args, call.kwargs)
        for call in calls
    )


def _freezes(options: dict[str, Any]) -> bool:
    if unknown := [str(name) for name in options if name != "freeze"]:
        raise ValueError(
            f"Tarry's backend has only the option 'freeze', and got {', '.join(unknown)}"
        )
    freezes = options.get("freeze", False)
    if freezes not in (True, False):
        raise ValueError(f"The option 'freeze' must be True or False, and got {freezes!r}")
    return bool(freezes)


def backend(module: fx.GraphModule, examples: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    freezes = _freezes(settings.get("options") or {})

    def compile_part(
        graph: fx.GraphModule, inputs: Sequence[Any], weights: Sequence[int]
    ) -> aot_autograd.Boxed:
        return compile_graph(graph, inputs, frozen=weights if freezes else ())

    effects.keep_writes(module)
    partition = functools.partial(partitioners.partition, is_unrepeatable=_is_unrepeatable)
    with effects.void_ops_marked(), resampling.kept_whole(module):
        compiled, assumptions = aot_autograd.compile(module, examples, compile_part, partition)
    return overlaps.guarded(compiled, assumptions, module, examples)


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    # The device's tensors cannot be read while PyTorch traces with fake ones.
    deferral = C.Deferral() if DEVICE.type == "xla" else contextlib.nullcontext()
    with deferral, recurrent.traced_whole():
        yield


engine.start()
dynamo.trace_within(_tracing, backend)
