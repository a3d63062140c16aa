"""AOTAutograd, which turns Dynamo's graph into a forward and a backward graph of ATen ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd import descriptors
from torch._guards import TracingContext

Boxed = Callable[[list[Any]], list[Any]]


@dataclass
class Assumptions:
    """The graphs are right only for arguments that share memory as AOTAutograd took them to."""

    # The positions of the arguments that are written.
    written: list[int] = field(default_factory=list)
    # If so, it rebuilds those that share a storage from one base, at the examples' offsets.
    # Otherwise it took each written argument to overlap no other.
    has_shared_bases: bool = False


def _metadata() -> Any:
    return TracingContext.get().fw_metadata


def _read_assumptions(forward: fx.GraphModule, into: Assumptions) -> None:
    sources = [node.meta.get("desc") for node in forward.graph.find_nodes(op="placeholder")]
    sources = [each for each in sources if not isinstance(each, descriptors.ForwardTokenAOTInput)]
    for source, use in zip(sources, _metadata().input_info, strict=False):
        while isinstance(source, descriptors.SubclassGetAttrAOTInput):
            source = source.base
        if isinstance(source, descriptors.ViewBaseAOTInput | descriptors.SyntheticBaseAOTInput):
            into.has_shared_bases = True
        elif use.mutates_data and isinstance(source, descriptors.PlainAOTInput):
            into.written.append(source.idx)


def compile(
    module: fx.GraphModule,
    examples: Sequence[Any],
    compile_graph: Callable[[fx.GraphModule, Sequence[Any], Sequence[int]], Boxed],
    partition: Callable[..., Any],
) -> tuple[Callable[..., Any], Assumptions]:
    """`compile_graph` is also given the positions of the parameters and buffers."""
    assumptions = Assumptions()

    def compile_boxed(graph: fx.GraphModule, examples: Any, weights: Sequence[int] = ()) -> Boxed:
        compiled = compile_graph(graph, examples, weights)
        compiled._boxed_call = True  # type: ignore[attr-defined]
        return compiled

    def compile_forward(graph: fx.GraphModule, examples: Any) -> Boxed:
        _read_assumptions(graph, assumptions)
        return compile_boxed(graph, examples, _metadata().static_input_indices)

    compiler = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=compile_boxed,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    # The backward pass is traced now, under the caller's autocast by default. That would lower the
    # gradients of what the function keeps in float32, as a backward pass outside autocast does not.
    setting = config.backward_pass_autocast
    with config.patch(backward_pass_autocast="off" if setting == "same_as_forward" else setting):
        return compiler(module, examples), assumptions
