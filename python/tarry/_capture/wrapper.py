"""Decides, for each call, whether to replay it, to trace it or just to run it."""

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from _tarry.native import C
from _tarry.refusal import Refused
from _tarry.torch_internals import call_state
from tarry._capture.backward import Differentiation
from tarry._capture.effects import HostCalls, unrecorded_ops
from tarry._capture.replay import MISS, Replay, TracedCall
from tarry._device import closures, steps
from tarry._device.observers import everyone
from tarry._regions import Compiled, checked_options

P = ParamSpec("P")
R = TypeVar("R")

# For one key. They differ in what their guards check, such as training flags.
MAX_REPLAYS = 8
# How many calls in a row may be traced in vain: with one key, and with any.
PATIENCE, PATIENCE_IN_ALL = 4, 16
LONGEST_PAUSE = 64


class _Backoff:
    """Tracing slows a call down, so it is tried exponentially less often while it gains nothing."""

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self.reset()

    def reset(self) -> None:
        self._misses = self._pause = 0

    def is_pausing(self) -> bool:
        self._pause -= 1
        return self._pause >= 0

    def count_miss(self) -> None:
        self._misses += 1
        excess = min(self._misses - self._patience, LONGEST_PAUSE)
        self._pause = min(2**excess, LONGEST_PAUSE) if excess > 0 else 0


class _History:
    """What is known of the calls with one key."""

    def __init__(self) -> None:
        self.is_new = True
        self.replays: tuple[Replay, ...] = ()  # the latest to be used comes first
        self.backoff = _Backoff(PATIENCE)
        self.refusal: str | None = None  # of the last call that was traced

    def put_first(self, replay: Replay) -> None:
        others = (each for each in self.replays if each is not replay and not each.is_outdated())
        self.replays = (replay, *others)[:MAX_REPLAYS]


def _definition_of(function: Any) -> str:
    if isinstance(function, torch.nn.Module):
        function = function.forward
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f" (defined at {code.co_filename}:{code.co_firstlineno})" if code else ""


# Pickles of version 0.1.0 name this class, and call the constructor.
class Captured(Compiled[P, R]):
    """A function, method or module whose Python is skipped wherever that changes nothing."""

    _maker = "tarry.capture"

    def __init__(self, function: Callable[P, R]) -> None:
        super().__init__(function, checked_options(False, None, None))
        self._histories = C.Histories(_History, torch.nn.Module)
        self._backoff = _Backoff(PATIENCE_IN_ALL)
        self._host_calls = HostCalls()
        self._differentiation = Differentiation()
        self._has_run = False

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        # Its ops are then part of a larger program.
        if C.in_region():
            return self._in_region(self.__wrapped__, args, kwargs)
        if closures.waiting:
            C.sync()
            closures.run()
        try:
            history: _History = self._histories.of(args, kwargs)
        except Refused as why:
            self._report(str(why))
            return self._in_region(self.__wrapped__, args, kwargs)
        roots = [self.__wrapped__, args, kwargs, *call_state.function_modes()]
        failed = ""
        for replay in history.replays:
            if replay.is_outdated() or (match := replay.guards.check(roots)) is None:
                continue
            if replay.needs_trial:
                return self._try_out(replay, history, roots)  # type: ignore[no-any-return]
            result: R = replay(match)
            if result is not MISS:
                self._count_hit(history, replay)
                return result
            failed = "one of its ops fails, or its optimizer's step has other ops than before"
        match = None  # which would keep the call's tensors alive
        return self._run_python(history, roots, failed)  # type: ignore[no-any-return]

    def _try_out(self, replay: Replay, history: _History, roots: list[Any]) -> Any:
        """Run the function once more, to see that its custom ops leave alone what it reads."""
        self._report("it has a custom op, so it is run once more before it is replayed")
        result = self._in_region(*roots[:3])
        if replay.guards.check(roots) is None:
            history.replays = tuple(each for each in history.replays if each is not replay)
        replay.needs_trial = False
        return result

    def _count_hit(self, history: _History, replay: Replay) -> None:
        if not replay.has_run:
            replay.has_run = True
            history.backoff.reset()
            self._backoff.reset()
        if history.replays[:1] != (replay,):
            history.put_first(replay)
        if everyone.observers:
            steps.end_step()

    def _run_python(self, history: _History, roots: list[Any], failed: str) -> Any:
        reason = failed or (self._reason_for_miss(history, roots) if everyone.observers else "")
        if history.is_new:
            # It may well be the only call of its kind.
            history.is_new = False
        elif history.backoff.is_pausing() or self._backoff.is_pausing():
            reason = history.refusal or reason
        else:
            return self._trace(history, roots, reason)
        self._report(reason)
        if self._has_run:
            return self._in_region(*roots[:3])
        self._has_run, ops = True, C.UnusualOps()
        try:
            return self._in_region(*roots[:3])
        finally:
            ops.stop()
            self._host_calls.learn(ops.names)

    @staticmethod
    def _reason_for_miss(history: _History, roots: list[Any]) -> str:
        if history.is_new:
            return "it is the first call with these shapes, numbers and modes"
        for replay in history.replays:
            if not replay.is_outdated() and replay.guards.check(roots) is None:
                return replay.guards.difference()
        return "no call with these shapes, numbers and modes had been traced yet"

    def _trace(self, history: _History, roots: list[Any], reason: str) -> Any:
        history.backoff.count_miss()
        call = TracedCall(self._host_calls.mode())
        try:
            result = self._in_region(call.run, (roots,), {})
        except BaseException:
            self._report(reason)
            raise
        try:
            self._require_ops_on_tape(call.recording.unusual_ops)
            history.put_first(Replay(call, result, self.__name__, self._differentiation))
            history.refusal = None
            self._backoff.count_miss()
        except Refused as why:
            reason = history.refusal = str(why)
        except Exception as error:
            # The call has run, and its result must not be lost.
            reason = history.refusal = str(Refused(f"preparing its replay failed: {error!r}"))
        self._report(reason)
        return result

    def _require_ops_on_tape(self, names: set[str]) -> None:
        if not self._host_calls.learn(names):
            raise Refused(f"it calls {unrecorded_ops(names)[0].name()} for the first time")
        if self._host_calls.refusal and unrecorded_ops(names):
            raise Refused(self._host_calls.refusal)

    def _report(self, reason: str) -> None:
        if everyone.observers:
            has_line = " at " in reason
            everyone.ran_python(
                self.__name__, reason + ("" if has_line else _definition_of(self.__wrapped__))
            )

    def __reduce__(self) -> Any:
        reduced = super().__reduce__()
        return reduced if isinstance(reduced, str) else (capture, (self.__wrapped__,))


class CapturedLoopBody(Captured[P, R]):
    """Each set of its shapes is known to come many times, so it never runs op by op."""

    _will_repeat = True


def capture(f: Callable[P, R]) -> Captured[P, R]:
    """Run `f` as one program, and skip its Python wherever that provably changes nothing.

    A call has the results and the effects that `f` would have had. It is replayed if all that an
    earlier call read is unchanged, other than the values of tensors on the device. Otherwise its
    Python runs, and `tarry.explain` says why.

    Args:
        f: A function, a method or a module.

    Example:
        >>> step = tarry.capture(lambda x: (x * x).sum())
        >>> [step(torch.full((2,), value).to("xla")).item() for value in (1.0, 2.0, 3.0)]
        [2.0, 8.0, 18.0]
    """
    return Captured(f)
