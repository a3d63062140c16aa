"""Judges a result by its error against float64, relative to eager's own error."""

import torch

# One running sum of some hundred terms errs about three times as much as eager's sum of partial
# sums, and a result's largest error varies by luck around that.
MAX_ERROR_RATIO = 8


def widened(dtype):
    return (
        torch.complex128
        if dtype.is_complex
        else torch.float64
        if dtype.is_floating_point
        else dtype
    )


def error_ratio(ours, eagers, exact):
    """Our largest error over eager's, which counts as at least a rounding of the largest element.

    It is infinite if they differ where either is not finite.
    """
    rounding = torch.finfo(eagers.dtype).eps / 2
    ours, eagers, exact = (t.detach().cpu().to(widened(t.dtype)) for t in (ours, eagers, exact))
    finite = ours.isfinite() & eagers.isfinite() & exact.isfinite()
    same = (ours == eagers) | (ours.isnan() & eagers.isnan())
    if not (finite | same).all():
        return float("inf")
    if same.all():
        return float(finite.any())
    our_error, eager_error = ((t - exact)[finite].abs().max() for t in (ours, eagers))
    return (our_error / max(eager_error, rounding * exact[finite].abs().max())).item()


def assert_as_accurate(ours, eagers, exact):
    """Return the ratio of the errors."""
    assert (ours.shape, ours.dtype) == (eagers.shape, eagers.dtype), "shape or dtype"
    ratio = error_ratio(ours, eagers, exact)
    assert ratio <= MAX_ERROR_RATIO, f"The error against float64 is {ratio:.3g} times eager's"
    return ratio
