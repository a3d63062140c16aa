"""Runs an entry's trials in eager and on the device, and compares their results.

A trial is a function of a `Mover`, which copies its arguments to one side. All trials are recorded
before any result is read. Tolerances are those of `torch.testing.assert_close`, or the looser ones
that the entry itself declares for the CPU.
"""

import functools
from numbers import Number

import torch
from accuracy import assert_as_accurate, error_ratio
from exceptions import Refusal, Rounding
from moving import Mover, Perturber, Widener
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.utils._pytree import tree_leaves

# Their results hold arbitrary values.
UNINITIALISED = ("empty", "new_empty", "resize_")


class NotApplicable(Exception):
    """Eager on the CPU does not do this either, or it gives nothing to compare."""


def tolerances(entry, dtype):
    rtol, atol = torch.testing._comparison.default_tolerances(dtype)
    for info in entry.decorators or ():
        if getattr(info, "device_type", None) not in (None, "cpu") or not getattr(
            info, "active_if", True
        ):
            continue
        for decorator in getattr(info, "decorators", [info]):
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                rtol, atol = max(rtol, decorator.d[dtype].rtol), max(atol, decorator.d[dtype].atol)
            elif isinstance(decorator, precisionOverride) and dtype in decorator.d:
                atol = max(atol, decorator.d[dtype])
    return {"rtol": rtol, "atol": atol}


class Comparison:
    """`exception` is the one difference that the entry may show, or None."""

    def __init__(self, entry, exception=None):
        self._entry, self._exception = entry, exception
        self.was_excused = False
        self.worst_error_ratio = 0

    def run(self, trials):
        recorded = [each for each in map(self._record, list(trials)) if each]
        if not recorded and not self.was_excused:
            raise NotApplicable
        for trial, got, want, is_random in recorded:
            wide = functools.cache(lambda mover, trial=trial: tree_leaves(trial(mover())))
            for i, (ours, eagers) in enumerate(zip(got, want, strict=True)):
                self._compare(ours, eagers, is_random, lambda by, i=i, wide=wide: wide(by)[i])

    def _record(self, trial):
        torch.manual_seed(0)
        before = torch.get_rng_state()
        try:
            want = tree_leaves(trial(Mover("cpu")))
        except Exception:
            return None
        is_random = not torch.equal(before, torch.get_rng_state())
        try:
            got = tree_leaves(trial(Mover("xla")))
        except Exception as error:
            if not (isinstance(self._exception, Refusal) and self._exception.matches(error)):
                raise
            self.was_excused = True
            return None
        return (trial, got, want, is_random) if got or want else None

    def _compare(self, ours, eagers, is_random, in_float64):
        if isinstance(eagers, torch.Tensor):
            self._compare_tensors(ours, eagers, is_random, in_float64)
        elif isinstance(eagers, str | torch.device) or (is_random and isinstance(eagers, Number)):
            # The former name their device.
            assert type(ours) is type(eagers), f"{ours!r} instead of {eagers!r}"
        elif isinstance(eagers, float | complex):
            bounds = tolerances(self._entry, torch.float32)
            torch.testing.assert_close(ours, eagers, equal_nan=True, **bounds)
        else:
            assert ours == eagers, f"{ours!r} instead of {eagers!r}"

    def _compare_tensors(self, ours, eagers, is_random, in_float64):
        assert (ours.shape, ours.dtype) == (eagers.shape, eagers.dtype), "shape or dtype"
        ours, eagers = ours.detach().cpu(), eagers.detach()
        if self._entry.name.startswith(UNINITIALISED):
            return
        if is_random:
            assert ours.isfinite().all() or not eagers.isfinite().all(), "not finite"
            return
        bounds = tolerances(self._entry, eagers.dtype)
        try:
            torch.testing.assert_close(ours, eagers, equal_nan=True, **bounds)
        except AssertionError:
            is_rounded = eagers.is_floating_point() or eagers.is_complex()
            if not (is_rounded and isinstance(self._exception, Rounding)):
                raise
            exact = in_float64(Widener)
            if self._exception.is_ill_conditioned:
                perturbed = in_float64(Perturber).to(eagers.dtype)
                eagers = perturbed if error_ratio(perturbed, eagers, exact) > 1 else eagers
            ratio = assert_as_accurate(ours, eagers, exact)
            self.was_excused, self.worst_error_ratio = True, max(self.worst_error_ratio, ratio)
