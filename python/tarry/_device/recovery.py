"""Leaves an optimizer as eager would after an error, which comes only once its step is recorded."""

import threading
import weakref

import torch

from _tarry.native import C
from _tarry.torch_internals.frames import hidden_from_dynamo, untraced


class Recovery:
    """Follows the steps of one optimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._failures = 0  # how many jobs had failed in the process by its last step
        self._current: C.HostState | None = None
        self._unfinished: list[C.HostState] = []

    def begin_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        self._current = None
        self.settle()
        self._failures = C.failures()
        self._current = C.HostState(optimizer.state, optimizer.param_groups, has_closure)
        _this_thread.recoveries.add(self)

    def end_step(self, optimizer: torch.optim.Optimizer) -> C.HostState | None:
        step, self._current = self._current, None
        if step is not None:
            step.end_step(optimizer.state, optimizer.param_groups)
            self._unfinished.append(step)
        return step

    def settle(self) -> None:
        """Wait for the steps that the next depends on, and take back those that were skipped."""
        for step in self._unfinished:
            if step.is_at_stake:
                step.wait()
        self.take_back_skipped_steps()

    def take_back_skipped_steps(self) -> None:
        steps = self._unfinished
        self._unfinished = [step for step in steps if step.is_at_stake]
        if self._failures == C.failures() or (optimizer := self._optimizer()) is None:
            return
        if self._current is not None:
            steps.append(self._current)
            self._current = None
        for step in reversed(steps):
            step.take_back_if_skipped(optimizer.state, optimizer.param_groups)
        # The gradients and state that a failed step was to create do not exist in eager.
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.is_leaf and C.holds_a_lost_tensor(parameter.grad):
                    parameter.grad = None
        for parameter, state in list(optimizer.state.items()):
            if C.holds_a_lost_tensor(state):
                del optimizer.state[parameter]


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.recoveries: weakref.WeakSet[Recovery] = weakref.WeakSet()


_this_thread = _ThisThread()


@untraced
@hidden_from_dynamo
def take_back_skipped_steps() -> None:
    for each in list(_this_thread.recoveries):
        each.take_back_skipped_steps()
