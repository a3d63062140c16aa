"""Lets a launch's results be differentiated.

The recorded call's backward pass is run dry, which gives a tape for it too. A launch is then one
node of autograd's graph, whose backward launches that tape.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from _tarry.native import C
from _tarry.torch_internals import call_state, modes
from tarry._capture.effects import unrecorded_ops
from tarry._capture.signature import Unreplayable

# There is a tape for each result alone, and one for all together. Any other choice is a sum.
MAX_DIFFERENTIABLE_RESULTS = 8


def _leaves_under(results: list[Tensor], arguments: list[Tensor], first_node: int) -> list[Tensor]:
    """Return the tensors other than arguments that the results have gradients for."""
    given = {id(each) for each in arguments}
    seen = {None, *(each.grad_fn for each in arguments)}
    pending, leaves = [each.grad_fn for each in results], []
    while pending:
        if (node := pending.pop()) in seen or node is None:
            continue
        seen.add(node)
        if (leaf := getattr(node, "variable", None)) is not None:
            leaves += [leaf] * (id(leaf) not in given)
        elif call_state.number_of(node) < first_node:
            raise Unreplayable("it closes over a tensor that has a history of its own")
        pending += [source for source, _ in node.next_functions]
    return leaves


@contextlib.contextmanager
def _stopping_at(arguments: list[Tensor]) -> Iterator[None]:
    """An argument may be computed from another input, and that path belongs to the caller."""
    with contextlib.ExitStack() as hooks:
        for node in {each.grad_fn for each in arguments if each.grad_fn is not None}:
            hooks.enter_context(node.register_prehook(lambda given: (None,) * len(given)))
        yield


class Backward:
    def __init__(
        self,
        forward: C.Recording,
        arguments: list[Tensor],
        results: list[Tensor],
        first_node: int,
        name: str,
    ) -> None:
        self._name = f"{name} (backward)"
        self._differentiable = [i for i, each in enumerate(results) if each.requires_grad]
        outputs = [results[i] for i in self._differentiable]
        self._leaves = _leaves_under(outputs, arguments, first_node)
        self._wanted = [i for i, each in enumerate(arguments) if each.requires_grad]
        inputs = [arguments[i] for i in self._wanted] + self._leaves
        self._refuse_the_unusual(forward, arguments, inputs, outputs)

        choices = [(i,) for i in self._differentiable] + [tuple(self._differentiable)]
        with _stopping_at(arguments):
            passes = {
                each: self._rehearse(results, each, inputs) for each in dict.fromkeys(choices)
            }

        def is_used(tensor: Tensor) -> bool:
            return any(recording.uses(tensor) for recording, _, _ in passes.values())

        # Only what is needed is saved, so that the rest may be changed in place.
        self._saved = [i for i, each in enumerate(arguments + results) if is_used(each)]
        self._checked = [each for each in self._leaves if is_used(each)]
        self._result_count = len(results)
        saved = [(arguments + results)[i] for i in self._saved]
        self._tapes: dict[tuple[int, ...], tuple[C.Replay, list[bool]]] = {}
        for choice, (recording, seeds, gradients) in passes.items():
            made = [each for each in gradients if each is not None]
            if (replay := recording.finish(saved + seeds, made, forward)) is None:
                raise Unreplayable(recording.refusal)
            self._tapes[choice] = replay, [each is not None for each in gradients]

    @staticmethod
    def _refuse_the_unusual(
        forward: C.Recording, arguments: list[Tensor], inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        storages = {C.storage_number(each) for each in outputs}
        if len(outputs) > MAX_DIFFERENTIABLE_RESULTS:
            raise Unreplayable(f"over {MAX_DIFFERENTIABLE_RESULTS} of its results need gradients")
        if len(storages - {C.storage_number(each) for each in arguments}) < len(outputs):
            raise Unreplayable("a result that needs gradients is a view of another, or of an input")
        if any(each.is_leaf for each in outputs) or not all(map(C.storage_number, inputs)):
            raise Unreplayable("it makes a leaf, or has one that is no plain tensor of the device")
        if any(map(forward.made, inputs)) or any(map(forward.writes, inputs)):
            raise Unreplayable("it makes or changes a tensor whose gradient is needed")
        if any(map(call_state.has_hooks, inputs + outputs)):
            raise Unreplayable("an input or a result has a backward hook")

    @staticmethod
    def _rehearse(
        results: list[Tensor], choice: tuple[int, ...], inputs: list[Tensor]
    ) -> tuple[C.Recording, list[Tensor], tuple[Tensor | None, ...]]:
        outputs = [results[i] for i in choice]
        seeds = [each.new_zeros(each.shape) for each in outputs]
        C.sync()
        recording = C.Recording(True)
        try:
            with modes.without_autocast(), torch.autograd.set_multithreading_enabled(False):
                gradients = torch.autograd.grad(outputs, inputs, seeds, True, allow_unused=True)
        except RuntimeError as error:
            raise Unreplayable(f"its backward pass failed: {str(error).splitlines()[0]}") from None
        finally:
            recording.stop()
        if ops := unrecorded_ops(recording.unusual_ops):
            raise Unreplayable(f"its backward pass calls {ops[0].name()}")
        return recording, seeds, gradients

    def attach(self, arguments: list[Tensor], made: list[Tensor]) -> list[Tensor]:
        """Give a launch's results their history. What its forward pass has saved follows them."""
        inputs = [arguments[i] for i in self._wanted] + self._leaves
        return list(_Launched.apply(self, arguments, made, *inputs))  # type: ignore[no-untyped-call]

    def save(self, context: Any, arguments: list[Tensor], made: list[Tensor]) -> tuple[Tensor, ...]:
        results, kept = made[: self._result_count], made[self._result_count :]
        both = arguments + results
        context.save_for_backward(*(both[i] for i in self._saved), *kept, *self._checked)
        context.mark_non_differentiable(
            *(each for i, each in enumerate(results) if i not in self._differentiable)
        )
        context.set_materialize_grads(False)
        return tuple(results)

    def run(
        self, saved: tuple[Tensor, ...], seeds: tuple[Tensor | None, ...]
    ) -> list[Tensor | None]:
        given = {i: seed for i in self._differentiable if (seed := seeds[i]) is not None}
        choices = [tuple(given)] if tuple(given) in self._tapes else [(i,) for i in given]
        first, kept = (
            saved[: len(self._saved)],
            saved[len(self._saved) : len(saved) - len(self._checked)],
        )
        totals: list[Tensor | None] = [None] * (len(self._wanted) + len(self._leaves))
        for choice in choices:
            replay, is_there = self._tapes[choice]
            # The tape takes each for the only tensor on its storage.
            dense = [given[i].clone(memory_format=torch.contiguous_format) for i in choice]
            if (made := replay.launch([*first, *dense, *kept], [], self._name)) is None:
                raise RuntimeError(f"A tensor that {self._name} needs has been replaced or freed")
            places = (i for i, flag in enumerate(is_there) if flag)
            for i, gradient in zip(places, made, strict=True):
                total = totals[i]
                totals[i] = gradient if total is None else total + gradient
        return totals


class _Launched(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, plan: Backward, arguments: list[Tensor], made: list[Tensor], *_: Tensor
    ) -> tuple[Tensor, ...]:
        context.plan = plan
        return plan.save(context, arguments, made)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *context.plan.run(context.saved_tensors, seeds)
