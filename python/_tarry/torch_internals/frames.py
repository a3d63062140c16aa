"""Keeps Dynamo out of the Python that the device calls, without paying to import Dynamo."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])


def hidden_from_dynamo(function: F) -> F:
    """Make compiled code break its graph at `function`, and compile nothing that it calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function
