"""The precision of matrix products. Tarry's have full precision, which any setting allows."""

_CHOICES = ("default", "high", "highest")
_precision = "default"


def set_mat_mul_precision(precision: str) -> None:
    global _precision
    if precision not in _CHOICES:
        raise ValueError(
            f"The precision is {precision!r}, but must be one of: {', '.join(_CHOICES)}"
        )
    _precision = precision


def get_mat_mul_precision() -> str:
    return _precision
