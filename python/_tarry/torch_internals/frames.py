"""Keeps tracers out of the Python that the device calls, without paying to import Dynamo."""

import types
from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])

UNTRACED: set[types.CodeType] = set()


def untraced(function: F) -> F:
    """Mark bookkeeping that a replay of `tarry.capture` may skip, along with all that it calls."""
    UNTRACED.add(function.__code__)
    return function


def hidden_from_dynamo(function: F) -> F:
    """Make compiled code break its graph at `function`, and compile nothing that it calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function
