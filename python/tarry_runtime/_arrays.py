"""NumPy's arrays as the C API's tensors. NumPy has no bfloat16, so that is two raw bytes."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tarry_runtime import _c_api as c

Array = NDArray[Any]

NAMES = [name.decode() for name in itertools.takewhile(bool, map(c.dtype_name, itertools.count()))]
DTYPES = [np.dtype("V2" if name == "bfloat16" else name) for name in NAMES]
_NUMBERS = {dtype: number for number, dtype in enumerate(DTYPES)}


def number_of(dtype: np.dtype[Any]) -> int | None:
    """The package `ml_dtypes` has a dtype that is named bfloat16."""
    return _NUMBERS.get(dtype, NAMES.index("bfloat16") if dtype.name == "bfloat16" else None)


def tensors_of(arrays: Sequence[Array]) -> "ctypes.Array[c.Tensor]":
    """The arrays must be row-major, and of the C API's dtypes and ranks."""
    return (c.Tensor * len(arrays))(
        *(c.Tensor(x.ctypes.data, number_of(x.dtype), x.ndim, x.shape) for x in arrays)
    )


def empty_like(tensor: c.Tensor) -> Array:
    return np.empty(tensor.shape[: tensor.rank], DTYPES[tensor.dtype])


def view_of(tensor: c.Tensor) -> Array:
    shape, dtype = tensor.shape[: tensor.rank], DTYPES[tensor.dtype]
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(tensor.data or 0)
    return np.ndarray(shape, dtype, memory)
