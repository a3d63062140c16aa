"""Runs a compiled model on NumPy's arrays, through libtarry. It imports neither PyTorch nor LLVM.

A model's file is machine code, so load only one that you trust.
"""

import ctypes
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tarry_runtime import _arrays, _custom_ops
from tarry_runtime import _c_api as c
from tarry_runtime._c_api import Error

__all__ = ["CMAKE_PREFIX", "Error", "Instance", "Model", "TensorInfo"]

# The folder with libtarry's `lib` and `include`, for CMAKE_PREFIX_PATH.
CMAKE_PREFIX = str(c.LIBRARY.parent.parent)


class TensorInfo(NamedTuple):
    """An input or an output. A dynamic dimension is the range of its sizes."""

    name: str
    dtype: str
    shape: tuple[int | range, ...]
    is_written: bool


def _described(at: Any, model: ctypes.c_void_p) -> list[TensorInfo]:
    found = (
        each.contents
        for each in itertools.takewhile(bool, (at(model, i) for i in itertools.count()))
    )
    return [
        TensorInfo(
            x.name.decode(),
            _arrays.NAMES[x.dtype],
            tuple(
                x.shape[d] if x.shape[d] >= 0 else range(x.least[d], x.most[d] + 1)
                for d in range(x.rank)
            ),
            bool(x.is_written),
        )
        for x in found
    ]


class _Handle:
    """Frees a C object when the last user goes, and not at exit, when a thread may still use it."""

    def __init__(self, create: Any, free: Any, *arguments: Any) -> None:
        self.pointer = ctypes.c_void_p()
        create(*arguments, ctypes.byref(self.pointer))
        weakref.finalize(self, free, self.pointer).atexit = False

    def __reduce__(self) -> Any:
        raise TypeError("A loaded model cannot be copied or pickled: load its file again")


class Model:
    """A loaded file. Threads may share it, each with an `instance` of its own.

    Calling it runs one instance that it keeps, a call at a time.
    """

    def __init__(self, path: str | os.PathLike[str], threads: int = 0) -> None:
        if b"\0" in (name := os.fsencode(path)) or ctypes.c_int(threads).value != threads:
            raise ValueError(f"{path!r} cannot be loaded with {threads} threads")
        self._handle = _Handle(c.model_load, c.model_free, name, threads)
        self.target: str = c.model_target(self._handle.pointer).decode()
        self.inputs = _described(c.model_input, self._handle.pointer)
        self.outputs = _described(c.model_output, self._handle.pointer)
        self._callbacks: list[Any] = []
        self._lock = threading.RLock()
        self._own = self.instance()

    def register(self, op: str, function: Callable[..., Any]) -> None:
        """Give a custom op, such as ``"mylib::scale"``, a function of its arguments as arrays."""
        self._callbacks.append(callback := _custom_ops.callback_for(function))
        c.model_register(self._handle.pointer, op.encode(), callback, None)

    def instance(self, seed: int | None = None) -> "Instance":
        """Return new state: the buffers that the model mutates, and a random generator."""
        instance = Instance(self)
        if seed is not None:
            instance.seed(seed)
        return instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[_arrays.Array]:
        with self._lock:
            return self._own(*args, **kwargs)


class Instance:
    """Calling it runs the model, and returns a list of new arrays. One thread at a time may."""

    def __init__(self, model: Model) -> None:
        # Not the model itself, which holds an instance.
        self._model, self._callbacks = model._handle, model._callbacks
        self._inputs, self._output_count = model.inputs, len(model.outputs)
        self._handle = _Handle(c.instance_create, c.instance_free, self._model.pointer)

    def seed(self, seed: int) -> None:
        c.instance_seed(self._handle.pointer, seed)

    def reset(self) -> None:
        """Give the buffers the values that they had when the model was compiled."""
        c.instance_reset(self._handle.pointer)

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[_arrays.Array]:
        names = [each.name for each in self._inputs]
        if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
            given = ", ".join([f"{len(args)} by position", *kwargs])
            raise TypeError(f"Expected the inputs {', '.join(names)}, but got {given}")
        values = [*args, *(kwargs[name] for name in names[len(args) :])]
        arrays = [*map(_as_input, values, self._inputs)]
        inputs, shapes = _arrays.tensors_of(arrays), (c.Tensor * self._output_count)()
        c.model_output_shapes(self._model.pointer, inputs, len(inputs), shapes, len(shapes))
        outputs = [*map(_arrays.empty_like, shapes)]
        try:
            c.run(
                self._handle.pointer, inputs, len(inputs), _arrays.tensors_of(outputs), len(outputs)
            )
        except Error as failure:
            if (error := vars(_custom_ops.raised).pop("error", None)) is None:
                raise
            error.add_note(str(failure))
            raise error from None
        return outputs


def _as_input(value: Any, expected: TensorInfo) -> _arrays.Array:
    array = np.require(np.asarray(value), requirements=("C", "A"))
    subject = f"The input {expected.name!r}"
    if _arrays.number_of(array.dtype) is None or array.ndim > c.MAX_RANK:
        raise TypeError(
            f"{subject} has dtype {array.dtype} and rank {array.ndim}, "
            f"but expected {expected.dtype}"
        )
    if expected.is_written and not (array is value and array.flags.writeable):
        raise ValueError(
            f"{subject} is written by the model, so it must be a writable, contiguous array"
        )
    return array
