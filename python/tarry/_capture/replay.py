"""A call that is traced as it runs, and what it takes to repeat one."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from _tarry.graph import effects
from _tarry.native import C
from _tarry.refusal import Refused
from _tarry.torch_internals import call_state
from tarry._capture.aliases import Aliases
from tarry._capture.backward import Backward, Differentiation, FreedGraph
from tarry._capture.effects import unrecorded_ops
from tarry._capture.optimizers import ReplayedStep, TracedStep
from tarry._capture.outputs import Finder, Outputs

MISS = object()


class _Events:
    """What the call tracer reports as the call runs."""

    def __init__(self, recording: C.Recording) -> None:
        self._recording, self._step_start = recording, 0
        self.steps: list[TracedStep] = []
        self.runs_backward = False
        self.freed_roots: list[Any] = []

    def enter_step(self, function: Callable[..., Any], optimizer: torch.optim.Optimizer) -> None:
        self.steps.append(TracedStep(function, optimizer))
        self._step_start = self._recording.position()

    def leave_step(self, host_tensors: list[Tensor]) -> None:
        self._recording.add_optimizer_step(self._step_start)
        self.steps[-1].host_tensors = host_tensors

    def run_backward(self, roots: tuple[Any, ...], keeps_graph: bool) -> None:
        self.runs_backward = True
        if not keeps_graph:
            self.freed_roots += [each.grad_fn for each in roots if isinstance(each, Tensor)]


class TracedCall:
    """Runs one call for real, while its ops are copied to a tape and its Python is traced."""

    def __init__(self, mode: contextlib.AbstractContextManager[Any] | None) -> None:
        self._mode = mode or contextlib.nullcontext()
        self.first_node = call_state.next_node_number()
        self.draws_on_host = False

    def run(self, roots: list[Any]) -> Any:
        generator, caches_casts = torch.get_rng_state(), torch.is_autocast_cache_enabled()
        with contextlib.ExitStack() as undo:
            undo.callback(torch.set_autocast_cache_enabled, caches_casts)
            # A cast that autocast remembers would be missing from the tape.
            torch.set_autocast_cache_enabled(False)
            self.recording = C.Recording(False)
            undo.callback(self.recording.stop)
            self.events = _Events(self.recording)
            self.tracer = C.CallTracer(self.events)
            with self._mode:
                result = self.tracer.run(roots)
        self.draws_on_host = C.host_bytes([generator]) != C.host_bytes([torch.get_rng_state()])
        return result


def _inference_mode_for(made: list[Tensor], arguments: list[Tensor]) -> bool | None:
    """Return the mode in which the function made its tensors, unless that is its caller's."""
    counters = {C.version_counter_of(each) for each in arguments} - {0}
    modes = {each.is_inference() for each in made if C.version_counter_of(each) not in counters}
    if len(modes) > 1:
        raise Refused("it makes some of its results in inference mode, and some outside")
    return next(iter(modes - {torch.is_inference_mode_enabled()}), None)


class Replay:
    """Repeats a traced call whenever its guards pass. Raises Refused if nothing could."""

    def __init__(
        self, call: TracedCall, result: Any, name: str, differentiation: Differentiation
    ) -> None:
        tracer, recording = call.tracer, call.recording
        if why := recording.refusal or tracer.refusal:
            raise Refused(why)
        if call.draws_on_host:
            raise Refused("it draws random numbers on the CPU")
        # A replay runs custom ops apart from the function's Python, so the two must share no state.
        ops = list(filter(effects.is_custom, unrecorded_ops(recording.unusual_ops)))
        if ops and tracer.first_change:
            raise Refused(f"it calls {ops[0].name()}, which might read `{tracer.first_change}`")
        self.needs_trial = bool(ops)
        self._name, self.guards, self.has_run = name, tracer.guards, False
        find = Finder(tracer)
        self._outputs, made = Outputs(result, find), find.made
        self._aliases = Aliases(tracer.arguments, made, find)
        self._inference_mode = _inference_mode_for(made, tracer.arguments)
        self._steps = [ReplayedStep(each, tracer.expose) for each in call.events.steps]
        self._history: Backward | FreedGraph | None = None
        differentiable = [each for each in made if each.requires_grad]
        if differentiable and call.events.runs_backward:
            self._history = FreedGraph(made, call.events.freed_roots)
        elif differentiable:
            if differentiation.refusal:
                raise Refused(differentiation.refusal)
            self._history = Backward(
                recording, tracer, made, call.first_node, name, differentiation
            )
            differentiation.watch(differentiable, tracer.arguments)
        self._tape = recording.finish(tracer.arguments, made, tracer.sees_offsets)

    def is_outdated(self) -> bool:
        return isinstance(self._history, Backward) and bool(self._history.differentiation.refusal)

    def __call__(self, match: C.Match) -> Any:
        """Return MISS, having done nothing, if the function must run instead."""
        if self._inference_mode is None:
            return self._run(match)
        with torch.inference_mode(self._inference_mode):
            return self._run(match)

    def _run(self, match: C.Match) -> Any:
        objects = match.objects
        if self._steps:
            made = self._launch_with_steps(match, objects)
        else:
            made = self._tape.launch(self.guards, match, [], self._name)
        if made is None:
            return MISS
        self._aliases.restore(objects, made)
        if self._history is not None:
            self._history.attach(objects, made)
        return self._outputs.build(objects, made)

    def _launch_with_steps(self, match: C.Match, objects: list[Any]) -> list[Tensor] | None:
        earlier: list[tuple[list[Tensor], bytes]] = []
        scalars, made = [], None
        try:
            for step in self._steps:
                tensors = step.settled_host_tensors(objects)
                earlier.append((tensors, C.host_bytes(tensors)))
                scalars.append(step.advance(objects, *earlier[-1]))
            made = self._tape.launch(self.guards, match, scalars, self._name)
        finally:
            if made is None:
                stood = sum(each.ran_before_failure for each in scalars)
                for tensors, state in reversed(earlier[stood:]):
                    C.set_host_bytes(tensors, state)
        return made
