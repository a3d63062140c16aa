"""tarry.h, for ctypes."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from importlib import resources
from pathlib import Path
from typing import Any

MAX_RANK = 16
OUT_OF_MEMORY = 6
_Shape = c_int64 * MAX_RANK


class Error(RuntimeError):
    """A model cannot be loaded or run. `status` is the C API's `tarry_status`."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("dtype", c_int32), ("rank", c_int32), ("shape", _Shape))


class TensorInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", _Shape),
        ("least", _Shape),
        ("most", _Shape),
        ("is_written", c_int32),
    )


class Argument(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("tensor", POINTER(Tensor)),
        ("text", c_char_p),
        ("is_written", c_int32),
    )


_Tensors = (POINTER(Tensor), c_size_t)
CustomOp = ctypes.CFUNCTYPE(c_void_p, c_void_p, POINTER(Argument), c_size_t, *_Tensors)

LIBRARY = Path(str(resources.files("tarry_runtime") / "lib" / "libtarry.so"))
_library = ctypes.CDLL(str(LIBRARY))


def _function(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_library, f"tarry_{name}")
    function.restype, function.argtypes = result, arguments
    return function


def _checked(status: int) -> None:
    if status:
        message = last_error().decode(errors="backslashreplace")
        raise MemoryError(message) if status == OUT_OF_MEMORY else Error(message, status)


last_error = _function("last_error", c_char_p)
dtype_name = _function("dtype_name", c_char_p, c_int32)
model_load = _function("model_load", _checked, c_char_p, c_int, POINTER(c_void_p))
model_free = _function("model_free", None, c_void_p)
model_target = _function("model_target", c_char_p, c_void_p)
model_input = _function("model_input", POINTER(TensorInfo), c_void_p, c_size_t)
model_output = _function("model_output", POINTER(TensorInfo), c_void_p, c_size_t)
model_output_shapes = _function("model_output_shapes", _checked, c_void_p, *_Tensors, *_Tensors)
model_register = _function("model_register", _checked, c_void_p, c_char_p, CustomOp, c_void_p)
instance_create = _function("instance_create", _checked, c_void_p, POINTER(c_void_p))
instance_free = _function("instance_free", None, c_void_p)
instance_seed = _function("instance_seed", _checked, c_void_p, c_uint64)
instance_reset = _function("instance_reset", _checked, c_void_p)
run = _function("run", _checked, c_void_p, *_Tensors, *_Tensors)
