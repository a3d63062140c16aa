"""Python functions as the C API's custom ops."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from tarry_runtime import _arrays
from tarry_runtime import _c_api as c

_FAILURE = ctypes.create_string_buffer(b"its function raised an exception")

# `error` is what this thread's last function raised, for the run to raise again.
raised = threading.local()


def _call(
    function: Callable[..., Any], arguments: list[c.Argument], results: list[c.Tensor]
) -> None:
    """The function gets copies, since it may keep them."""
    values: dict[str, Any] = {}
    written = []
    for argument in arguments:
        value: Any = None if argument.text is None else argument.text.decode()
        if argument.tensor:
            memory = _arrays.view_of(argument.tensor.contents)
            value = memory.copy()
            written += [(memory, value)] if argument.is_written else []
        name, is_item, _ = argument.name.decode().partition("[")
        values[name] = [*values.get(name, []), value] if is_item else value
    returned = function(*values.values())
    given = (
        [] if returned is None else returned if isinstance(returned, tuple | list) else [returned]
    )
    if len(given) != len(results):
        raise ValueError(
            f"The function returned {len(given)} arrays, but the op has {len(results)} results"
        )
    for value, result in zip(map(np.asarray, given), results, strict=True):
        memory = _arrays.view_of(result)
        if value.shape != memory.shape or _arrays.number_of(value.dtype) != result.dtype:
            raise ValueError(
                f"The function returned {value.dtype} of shape {value.shape}, but the op gives "
                f"{_arrays.NAMES[result.dtype]} of shape {memory.shape}"
            )
        written.append((memory, value.view(memory.dtype)))
    for memory, value in written:
        memory[...] = value


def callback_for(function: Callable[..., Any]) -> Any:
    def call(
        _: int, arguments: Any, argument_count: int, results: Any, result_count: int
    ) -> int | None:
        try:
            _call(function, arguments[:argument_count], results[:result_count])
        except BaseException as error:
            raised.error = error
            return ctypes.addressof(_FAILURE)
        return None

    return c.CustomOp(call)
