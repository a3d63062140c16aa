"""A recorded call, and what it takes to repeat one."""

import gc
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from _tarry.native import C
from tarry._capture.backward import Backward
from tarry._capture.optimizers import settings_of
from tarry._capture.signature import Flattened, Unreplayable, builder_of
from tarry._capture.watch import Watch
from tarry._capture.witness import Witness

MISS = object()


def _present(tensors: list[Tensor | None]) -> list[Tensor]:
    return [each for each in tensors if each is not None]


class Gradients:
    """The `.grad` of each leaf before a call. If the call uses them, they count as arguments."""

    def __init__(self, arguments: Flattened, parameters: list[Tensor]) -> None:
        self.leaves = [t for t in arguments.tensors if t.requires_grad and t.is_leaf] + parameters
        self.values = [each.grad for each in self.leaves]
        self.pattern = [each is not None for each in self.values]


class Draft:
    """What one call did. Raises Unreplayable if no tape can repeat that."""

    def __init__(
        self,
        witness: Witness,
        arguments: Flattened,
        before: Gradients,
        result: Any,
        may_collect: bool,
    ) -> None:
        recording = witness.recording
        if refusal := recording.refusal or witness.refusal:
            raise Unreplayable(refusal)
        if [settings_of(each.optimizer) for each in witness.steps] != witness.settings:
            raise Unreplayable("it changes an optimizer's settings, as a scheduler's step does")
        after = [each.grad for each in before.leaves]
        self.trains = bool(witness.steps) or any(
            new is not old or (old is not None and recording.uses(old))
            for old, new in zip(before.values, after, strict=True)
        )
        if self.trains and not all(each.is_leaf for each in arguments.tensors):
            raise Unreplayable("it runs a backward pass, and an argument has a history")
        self.given = arguments.tensors + (_present(before.values) if self.trains else [])
        if (layout := C.layout_of(self.given)) is None:
            raise Unreplayable("a gradient is no plain tensor of the device")
        self.layout, self.starts = layout

        whole = Flattened((arguments.containers, arguments.tensors, result))
        storages = {C.storage_number(each) for each in self.given}
        self.results = [
            each
            for each in whole.tensors[len(arguments.tensors) :]
            if C.storage_number(each) in storages or recording.made(each)
        ]
        if C.layout_of(self.given + self.results) is None:
            raise Unreplayable("a result is no plain tensor, or is on another device")
        # By leaf: whether it keeps its gradient, loses it, or gets a new one.
        self.changes = [
            None if new is old else new is not None
            for old, new in zip(before.values, after, strict=True)
        ]
        made = self.results + [
            t for t, c in zip(after, self.changes, strict=True) if c and t is not None
        ]
        self.is_differentiable = not self.trains and any(t.requires_grad for t in self.results)
        if self.is_differentiable:
            recording.save_for_backward(made)
        elif recording.keeps_more_than(made) and not (
            may_collect and gc.collect() and not recording.keeps_more_than(made)
        ):
            raise Unreplayable("it keeps a tensor that it made, without returning it")
        if (replay := recording.finish(self.given, made, None)) is None:
            raise Unreplayable(recording.refusal)
        self.replay = replay
        flags = tuple(each.training for each in witness.modules.values())
        # Calls that differ in these are not compared with each other.
        self.mode: Hashable = flags, self.layout, self.trains and tuple(before.pattern)
        older = [C.storage_number(each) for each in whole.tensors if not recording.made(each)]
        older = [each for each in older if each not in storages]
        self.outcome = whole.key, self.trains and self.changes, older
        self.saw_gradients = any(before.pattern)

    def forget_tensors(self) -> None:
        self.given, self.results = [], []

    def repeats(self, other: "Draft") -> bool:
        return self.outcome == other.outcome and self.replay.repeats(other.replay)


class Launch:
    """Repeats a call that has been made twice alike, for as long as nothing it uses is replaced."""

    def __init__(
        self,
        name: str,
        drafts: tuple[Draft, Draft],
        witness: Witness,
        watch: Watch,
        arguments: Flattened,
        before: Gradients,
        result: Any,
    ) -> None:
        earlier, draft = drafts
        recording = witness.recording
        self.watch, self._name, self._steps = watch, name, witness.steps
        self._replay, self._layout = draft.replay, draft.layout
        self._trains, self._changes, self._count = draft.trains, draft.changes, len(draft.results)
        self._build = builder_of(result, draft.results, arguments, watch.seen)
        # Code that names an absolute offset shows itself only when an argument starts elsewhere.
        self._starts = draft.starts if earlier.starts == draft.starts else None
        # Code that clears or clips gradients shows itself only when there are some.
        ignores_gradients = not draft.trains and (earlier.saw_gradients or draft.saw_gradients)
        self._parameters = None if ignores_gradients else watch.parameters()
        self._pattern = before.pattern
        # If an argument is also reached directly, the tape cannot tell the two uses apart.
        reached = {C.storage_number(each) for each in watch.tensors}
        numbers = (C.storage_number(each) for each in arguments.tensors)
        self._pinned = [(i, number) for i, number in enumerate(numbers) if number in reached]
        self._written_arguments = [i for i, t in enumerate(draft.given) if recording.writes(t)]
        self._written = [each for each in watch.tensors if recording.writes(each)]
        self._backward = None
        if draft.is_differentiable:
            self._backward = Backward(
                recording, draft.given, draft.results, witness.first_node, name
            )
        watch.keep_what_is_used(recording)

    def __call__(self, arguments: Flattened, starts: bytes) -> Any:
        """Return MISS, having done nothing, if the function must run instead."""
        given, leaves = arguments.tensors, []
        if self._parameters is not None and (self._trains or torch.is_grad_enabled()):
            before = Gradients(arguments, self._parameters)
            if before.pattern != self._pattern:
                return MISS
            leaves = before.leaves
            if self._trains and any(self._pattern):
                given = given + _present(before.values)
                layout, starts = C.layout_of(given) or (b"", b"")
                if layout != self._layout:
                    return MISS
        if self._starts not in (None, starts) or any(
            C.storage_number(given[i]) != number for i, number in self._pinned
        ):
            return MISS
        made = (
            self._run_with_steps(given)
            if self._steps
            else self._replay.launch(given, [], self._name)
        )
        if made is None:
            return MISS
        torch.autograd.graph.increment_version(
            self._written + [given[i] for i in self._written_arguments]
        )
        if self._backward is not None:
            made = self._backward.attach(given, made)
        elif self._trains:
            gradients = iter(made[self._count :])
            for leaf, change in zip(leaves, self._changes, strict=True):
                if change is not None:
                    leaf.grad = next(gradients) if change else None
        return self._build(made, arguments)

    def _run_with_steps(self, given: list[Tensor]) -> list[Tensor] | None:
        states, made = [step.host_state() for step in self._steps], None
        try:
            made = self._replay.launch(given, [step.rehearse() for step in self._steps], self._name)
        finally:
            if made is None:
                for step, state in zip(self._steps, states, strict=True):
                    step.restore(state)
        return made
