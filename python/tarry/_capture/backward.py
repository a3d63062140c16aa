"""Gives a replay's results the history that the function's would have had.

The traced call's autograd graph is cut into parts: two nodes are in one part if the same results
lead to them. Each part's backward pass is run dry, which gives a tape, and a replay makes one node
for each part that launches it. So a backward pass from any of the results runs and frees what it
would have, and a result that another is computed from still gets its gradient.
"""

import collections
import weakref
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor

from _tarry.native import C
from _tarry.refusal import Refused
from _tarry.torch_internals import call_state, modes
from tarry._capture.effects import unrecorded_ops
from tarry._capture.outputs import MADE, OLD, Reference

Edge = tuple[Any, int]
# A pool of tensors without values, which stand for the edges between two parts.
BETWEEN = 2


class Differentiation:
    """What a captured function has learnt of how its results are differentiated."""

    refusal: str | None = None

    def check(self, saved: list[Tensor], storages: list[int]) -> str | None:
        """Return why no replay can serve the backward pass that is running, and remember that.

        `storages` are those that the `saved` tensors had in the forward pass.
        """
        if torch.is_grad_enabled():
            why = "its results are differentiated with create_graph=True"
        elif C.storage_serials(saved) != storages:
            # Autograd would use the new values if it saved the tensor, and the old for a view.
            why = "the `.data` of a tensor that it uses is replaced before the backward pass"
        else:
            return None
        self.refusal = why
        return why

    def watch(self, results: list[Tensor], arguments: list[Tensor]) -> None:
        """Check the backward passes of a call that ran its Python."""
        references = [*zip(map(weakref.ref, arguments), C.storage_serials(arguments), strict=True)]

        def hook(_: Any) -> None:
            alive = [(x, storage) for each, storage in references if (x := each()) is not None]
            self.check([x for x, _ in alive], [storage for _, storage in alive])

        for each in results:
            each.grad_fn.register_prehook(hook)  # type: ignore[union-attr]


def _nodes_under(roots: Iterable[Any], ends: Container[Edge] = ()) -> set[Any]:
    """Return the nodes down to the leaves and the `ends`, without those."""
    nodes, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) is not None and node not in nodes and not _is_leaf(node):
            nodes.add(node)
            pending += [edge[0] for edge in node.next_functions if edge not in ends]
    return nodes


def _is_leaf(node: Any) -> bool:
    return hasattr(node, "variable")


class FreedGraph:
    """For a call that ran a backward pass itself, after which its results cannot have another."""

    def __init__(self, made: list[Tensor], freed_roots: list[Any]) -> None:
        self._places = [i for i, each in enumerate(made) if each.requires_grad]
        freed = _nodes_under(freed_roots)
        if any(freed.isdisjoint(_nodes_under([made[i].grad_fn])) for i in self._places):
            raise Refused("it runs a backward pass, and leaves a result that can have another")
        self._anchor = torch.empty(0, requires_grad=True)

    def attach(self, _: list[Any], made: list[Tensor]) -> None:
        with torch.enable_grad():
            _Freed.apply([made[i] for i in self._places], self._anchor)  # type: ignore[no-untyped-call]


class _Freed(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, results: list[Tensor], anchor: Tensor) -> tuple[Tensor, ...]:
        return tuple(results)

    @staticmethod
    def backward(*_: Any) -> Any:
        raise RuntimeError(
            "Trying to backward through the graph a second time. The captured function that gave "
            "this tensor has run a backward pass, which freed the graph."
        )


def _like(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)


def _run_dry(
    outputs: list[Tensor], seeds: list[Tensor], inputs: list[Tensor]
) -> tuple[C.Recording, list[Tensor | None]]:
    stand_ins = [_like(each).requires_grad_() for each in inputs]
    with C.Deferral(), modes.without_autocast(), torch.autograd.set_multithreading_enabled(False):
        recording = C.Recording(True)
        try:
            gradients = C.gradients_between(outputs, seeds, inputs, stand_ins)
        except RuntimeError as error:
            raise Refused(f"its backward pass cannot be recorded: {error}") from None
        finally:
            recording.stop()
    if ops := unrecorded_ops(recording.unusual_ops):
        raise Refused(f"its backward pass calls {ops[0].name()}")
    return recording, gradients


class _Graph:
    """The traced call's tensors, and its autograd graph between them."""

    def __init__(self, tracer: C.CallTracer, made: list[Tensor], first_node: int) -> None:
        self.tracer, self.made, self.arguments = tracer, made, tracer.arguments
        self.between: list[Tensor] = []
        self._leaves = {id(each) for each in self.arguments}
        older = {(x.grad_fn, x.output_nr): x for x in self.arguments if x.grad_fn is not None}
        results = {(x.grad_fn, x.output_nr): x for x in made if x.requires_grad}
        self._tensors: dict[Edge, Tensor] = older | results
        # By node: the results that lead to it, as bits.
        owners = collections.Counter[Any]()
        for i, (root, _) in enumerate(results):
            owners.update(dict.fromkeys(_nodes_under([root], older), 1 << i))
        if any(call_state.number_of(node) < first_node for node in owners):
            raise Refused("it needs the gradient of a tensor subclass")
        # By part: the edges into it and out of it. A dictionary keeps them in order.
        entries = collections.defaultdict[int, dict[Edge, None]](dict)
        exits = collections.defaultdict[int, dict[Edge, None]](dict)
        for edge in results:
            entries[owners[edge[0]]][edge] = None
        for node in sorted(owners, key=call_state.number_of):
            for edge in node.next_functions:
                if edge[0] is not None and owners[edge[0]] != owners[node]:
                    exits[owners[node]][edge] = entries[owners[edge[0]]][edge] = None
        # A part's inputs come from parts that more results lead to.
        self.parts = [
            ([*map(self._tensor_at, entries[part])], [*map(self._tensor_at, exits[part])])
            for part in sorted(exits, key=int.bit_count, reverse=True)
        ]

    def _tensor_at(self, edge: Edge) -> Tensor:
        if _is_leaf(edge[0]):
            leaf: Tensor = edge[0].variable
            if id(leaf) not in self._leaves:
                raise Refused("it needs the gradient of a subclass, a CPU tensor or a new leaf")
            return leaf
        if edge not in self._tensors:
            self._tensors[edge] = C.tensor_at(*edge)
            self.between.append(self._tensors[edge])
        return self._tensors[edge]

    def reference_to(self, tensor: Tensor) -> Reference:
        for pool, tensors in ((MADE, self.made), (BETWEEN, self.between)):
            for i, each in enumerate(tensors):
                if each is tensor:
                    return pool, i
        return OLD, self.tracer.expose(tensor) or 0


class _Part:
    """Takes the gradients of its `outputs`, and gives those of its `inputs`."""

    def __init__(
        self, outputs: list[Tensor], inputs: list[Tensor], graph: _Graph, forward: C.Recording
    ) -> None:
        self._seeds = [_like(each) for each in outputs]
        recording, gradients = _run_dry(outputs, self._seeds, inputs)
        # Only what is needed is saved, so that the rest may be changed in place.
        saved = [each for each in graph.arguments + graph.made if recording.uses(each)]
        self.outputs, self.inputs, self.saved = (
            [graph.reference_to(each) for each in tensors] for tensors in (outputs, inputs, saved)
        )
        # What the forward pass keeps for the backward one follows its results.
        self.kept = [len(graph.made) + i for i in forward.save_for(recording, graph.made)]
        self._sees_offsets = graph.tracer.sees_offsets
        self._layout = C.layout_of(saved, self._sees_offsets)
        # One tensor that is the gradient of two inputs must stay one, or both would take it over.
        distinct = {id(each): each for each in gradients if each is not None}
        numbers = {key: i for i, key in enumerate(distinct)}
        self._places = [numbers.get(id(each)) for each in gradients]
        self._tape = recording.finish(saved + self._seeds, [*distinct.values()], self._sees_offsets)

    def run(self, saved: list[Tensor], seeds: tuple[Any, ...], name: str) -> list[Tensor | None]:
        if all(each is None for each in seeds):
            return [None] * len(self.inputs)
        first, kept = saved[: len(self.saved)], saved[len(self.saved) :]
        if C.layout_of(first, self._sees_offsets) != self._layout:
            raise RuntimeError(f"A tensor that {name} needs has been given another shape or type")
        # The tape takes each for the only tensor on its storage.
        dense = [
            torch.zeros_like(like)
            if seed is None
            else seed.to_dense().clone(memory_format=torch.contiguous_format)
            for seed, like in zip(seeds, self._seeds, strict=True)
        ]
        made = self._tape.launch_backward([*first, *dense, *kept], self._sees_offsets, name)
        return [None if place is None else made[place] for place in self._places]


class Backward:
    """For a call whose results are differentiated from outside it."""

    def __init__(
        self,
        forward: C.Recording,
        tracer: C.CallTracer,
        made: list[Tensor],
        first_node: int,
        name: str,
        differentiation: Differentiation,
    ) -> None:
        self.name, self.differentiation = f"{name} (backward)", differentiation
        self._refuse_the_unusual(forward, tracer, [each for each in made if each.requires_grad])
        graph = _Graph(tracer, made, first_node)
        self._parts = [_Part(outputs, inputs, graph, forward) for outputs, inputs in graph.parts]
        self._between = [_like(each) for each in graph.between]

    @staticmethod
    def _refuse_the_unusual(
        forward: C.Recording, tracer: C.CallTracer, results: list[Tensor]
    ) -> None:
        if (site := tracer.python_in_backward) is not None:
            file, line, *_ = C.place_of(site)
            raise Refused(f"its backward pass would run Python, which it adds at {file}:{line}")
        if any(each.is_leaf for each in results):
            raise Refused("it returns or stores a new leaf that needs a gradient")
        storages = {each.untyped_storage() for each in results}
        if len(storages - {each.untyped_storage() for each in tracer.arguments}) < len(results):
            raise Refused("a result that needs gradients is a view of another, or of an input")
        if any(each.requires_grad and forward.writes(each) for each in tracer.arguments):
            raise Refused("it changes a tensor whose gradient is needed")

    def attach(self, objects: list[Any], made: list[Tensor]) -> None:
        pools = objects, made, [_like(each) for each in self._between]
        with torch.enable_grad():
            for part in self._parts:
                outputs = [pools[pool][i] for pool, i in part.outputs]
                inputs = [pools[pool][i] for pool, i in part.inputs]
                # A result that a later part gives a history would otherwise keep itself alive.
                saved = [made[i].detach() if pool == MADE else objects[i] for pool, i in part.saved]
                saved += [made[i] for i in part.kept]
                _Replayed.apply(self, part, outputs, saved, *inputs)  # type: ignore[no-untyped-call]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        plan: Backward,
        part: _Part,
        outputs: list[Tensor],
        saved: list[Tensor],
        *_: Tensor,
    ) -> tuple[Tensor, ...]:
        context.plan, context.part = plan, part
        context.save_for_backward(*saved)
        context.storages = C.storage_serials(saved)
        context.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, part = context.plan, context.part
        # A part that has saved nothing can be run again.
        saved = list(context.saved_tensors) if part.saved or part.kept else []
        if why := plan.differentiation.check(saved, context.storages):
            raise RuntimeError(
                f"{plan.name} was replayed by tarry.capture, but {why}. "
                "Call the function again: it now runs its Python whenever it needs gradients."
            )
        return None, None, None, None, *part.run(saved, seeds, plan.name)
