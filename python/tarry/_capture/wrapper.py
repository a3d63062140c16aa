"""Decides, for each call, whether to launch, to record or just to run."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.optim.lr_scheduler import LRScheduler

from _tarry.native import C
from _tarry.torch_internals import call_state
from tarry._capture.effects import HostCalls, unrecorded_ops
from tarry._capture.launch import MISS, Draft, Gradients, Launch
from tarry._capture.optimizers import schedulers_of
from tarry._capture.signature import Flattened, Unreplayable
from tarry._capture.watch import Watch
from tarry._capture.witness import Witness, listen_to_optimizers
from tarry._device import closures, device_module, steps
from tarry._device.observers import everyone
from tarry._regions import Compiled, checked_options

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

# Of a function: the signatures that have launches, and as many again that have none yet.
MAX_SIGNATURES = 64
# Of a signature: they differ in their training flags, or in which gradients exist.
MAX_LAUNCHES = 4
# After this many calls in a row that could not be replayed, ever fewer are recorded.
PATIENCE = 4
LONGEST_PAUSE = 64
# After this many new signatures in a row, one is recorded only once it has come again.
MAX_NOVELTIES = 16


def _put(table: dict[Any, T], key: Hashable, value: T, limit: int) -> None:
    """Make it the newest entry, and drop the oldest if there are too many."""
    table.pop(key, None)
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]


class _History:
    """What is known of the calls with one signature."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.drafts: dict[Hashable, Draft] = {}  # the last call in each mode
        # The modules and optimizers that they have used, by id.
        self.used: dict[int, Any] = {}
        self.schedulers: list[LRScheduler] = []
        self.failures, self.pause, self.reason = 0, 0, ""

    def fail(self, reason: str) -> None:
        self.failures += 1
        self.reason = reason
        if self.failures > PATIENCE:
            self.pause = min(2 ** min(self.failures - PATIENCE, LONGEST_PAUSE), LONGEST_PAUSE)

    def learn(self, witness: Witness) -> bool:
        """Return whether the call used nothing new."""
        known = len(self.used)
        for step in witness.steps:
            if id(step.optimizer) not in self.used:
                self.used[id(step.optimizer)] = step.optimizer
                self.schedulers += schedulers_of(step.optimizer)
        self.used |= witness.modules
        return len(self.used) == known


class Captured(Compiled[P, R]):
    """A function, method or module whose Python is skipped once its ops are known."""

    _maker = "tarry.capture"

    def __init__(self, function: Callable[P, R]) -> None:
        super().__init__(function, checked_options(False, None, None))
        self._lock = threading.RLock()
        self._launching: dict[Hashable, _History] = {}
        self._waiting: dict[Hashable, _History] = {}
        self._host_calls = HostCalls()
        self._novelties = 0
        listen_to_optimizers()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        # Its ops are then part of a larger program.
        if C.in_region():
            return self._in_region(self.__wrapped__, args, kwargs)
        try:
            key, arguments, starts = self._signature(args, kwargs)
        except Unreplayable as why:
            return self._run_because(str(why), args, kwargs)
        with self._lock:
            table = self._launching if key in self._launching else self._waiting
            novelties = self._novelties = 0 if key in table else self._novelties + 1
            history = table.get(key) or _History()
            _put(table, key, history, MAX_SIGNATURES)
        if novelties > MAX_NOVELTIES:
            return self._run_because("each call has another signature", args, kwargs)
        result: R = self._launch(history, arguments, starts)
        if result is not MISS:
            return result
        if history.pause > 0:
            history.pause -= 1
            return self._run_because(history.reason, args, kwargs)
        return self._record(key, history, arguments, args, kwargs)

    @staticmethod
    def _signature(args: Any, kwargs: Any) -> tuple[Hashable, Flattened, bytes]:
        if (settings := call_state.settings()) is None:
            raise Unreplayable("a mode, a transform or a hook has to see each of its ops")
        try:
            arguments = Flattened((args, tuple(kwargs), tuple(kwargs.values())))
        except RecursionError:
            raise Unreplayable("its arguments are nested too deeply") from None
        if (layout := C.layout_of(arguments.tensors)) is None:
            raise Unreplayable("its arguments are not all plain tensors of one device")
        return (
            (arguments.key, layout[0], settings, device_module.index_of(None)),
            arguments,
            layout[1],
        )

    def _run_because(self, reason: str, args: Any, kwargs: Any) -> R:
        everyone.ran_python(self.__name__, reason)
        return self._in_region(self.__wrapped__, args, kwargs)

    def _launch(self, history: _History, arguments: Flattened, starts: bytes) -> Any:
        for launch in history.launches:
            if not launch.watch.is_in_same_mode():
                continue
            if change := launch.watch.change():
                history.launches = [each for each in history.launches if each is not launch]
                history.drafts, history.used, history.schedulers = {}, {}, []
                everyone.ran_python(self.__name__, change)
                continue
            if closures.waiting:
                C.sync()
                closures.run()
            if (result := launch(arguments, starts)) is not MISS:
                history.failures = 0
                if everyone.observers:
                    steps.end_step()
                return result
        return MISS

    def _record(
        self, key: Hashable, history: _History, arguments: Flattened, args: Any, kwargs: Any
    ) -> R:
        # A first call without gradients needs none, and may well be the only one of its kind.
        watch = None
        if history.drafts or torch.is_grad_enabled():
            watch = Watch(self.__wrapped__, [*arguments.identities, *history.used.values()])
        before = Gradients(arguments, watch.parameters() if watch else [])
        epochs = [each.last_epoch for each in history.schedulers]
        witness = Witness(self._host_calls.mode())
        result: R = self._in_region(witness.run, (self.__wrapped__, *args), kwargs)
        try:
            if epochs != [each.last_epoch for each in history.schedulers]:
                raise Unreplayable("it steps a learning-rate scheduler")
            is_all_watched = history.learn(witness)
            if not self._host_calls.learn(witness.recording.unusual_ops):
                return result
            if self._host_calls.refusal and unrecorded_ops(witness.recording.unusual_ops):
                raise Unreplayable(self._host_calls.refusal)
            if not witness.recording.refusal and self._signature(args, kwargs)[0] != key:
                raise Unreplayable("it rebinds or changes attributes of its arguments")
            draft = Draft(witness, arguments, before, result, may_collect=history.failures == 1)
            earlier = history.drafts.get(draft.mode)
            _put(history.drafts, draft.mode, draft, MAX_LAUNCHES)
            try:
                if earlier is not None and not draft.repeats(earlier):
                    raise Unreplayable("it recorded other ops or numbers than the call before")
                if earlier is not None and watch is not None and is_all_watched:
                    if change := watch.change() or (
                        not watch.is_in_same_mode() and "a flag changed"
                    ):
                        raise Unreplayable(f"during the call {change}")
                    drafts = earlier, draft
                    launch = Launch(
                        self.__name__, drafts, witness, watch, arguments, before, result
                    )
                    self._add(key, history, launch)
            finally:
                draft.forget_tensors()
        except (Unreplayable, RecursionError) as why:
            history.fail(str(why))
            everyone.ran_python(self.__name__, history.reason)
        return result

    def _add(self, key: Hashable, history: _History, launch: Launch) -> None:
        with self._lock:
            history.launches = [launch, *history.launches][:MAX_LAUNCHES]
            self._waiting.pop(key, None)
            _put(self._launching, key, history, MAX_SIGNATURES)

    def __reduce__(self) -> Any:
        reduced = super().__reduce__()
        return reduced if isinstance(reduced, str) else (Captured, (self.__wrapped__,))


def capture(f: Callable[P, R]) -> Captured[P, R]:
    """Run `f` as one program, and skip its Python once two like calls have recorded the same ops.

    Calls are alike if their arguments differ only in the values of tensors on the device. A call
    that cannot be repeated so keeps running its Python, and `tarry.explain` says why.
    """
    return Captured(f)
