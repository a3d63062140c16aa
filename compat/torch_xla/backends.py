"""The precision of float32 products on an accelerator. Until this sets it, PyTorch's counts."""

from tarry._compat import C

_CHOICES = ("default", "high", "highest")
_precision = "default"


def set_mat_mul_precision(precision: str) -> None:
    global _precision
    if precision not in _CHOICES:
        raise ValueError(
            f"The precision is {precision!r}, but must be one of: {', '.join(_CHOICES)}"
        )
    if C.has_accelerator():
        C.finish_all_threads()
    C.set_precision(C.Precision.__members__[precision])
    _precision = precision


def get_mat_mul_precision() -> str:
    return _precision
