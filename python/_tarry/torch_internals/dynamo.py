"""Puts a context around Dynamo's tracing for our backend, which is only called afterwards."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch._dynamo import symbolic_convert
from torch._dynamo.callback import callback_handler

from _tarry.native import C
from _tarry.torch_internals.frames import hidden_from_dynamo
from _tarry.torch_internals.patching import patch

Context = Callable[[], contextlib.AbstractContextManager[Any]]

_contexts: list[tuple[object, Context]] = []  # each with its backend
_until_the_compile_ends = contextlib.ExitStack()


def _context_for(compiler: Any) -> Context | None:
    compiler = getattr(compiler, "_torchdynamo_orig_backend", compiler)
    compiler = getattr(compiler, "compiler_fn", compiler)
    return next((context for backend, context in _contexts if backend is compiler), None)


def is_tracing_for_tarry() -> bool:
    """On this thread."""
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    return translator is not None and _context_for(translator.output.compiler_fn) is not None


@patch(
    "torch._dynamo.guards",
    "GuardManager.add_lambda_guard",
    "RootGuardManager.add_epilogue_lambda_guard",
)
def guards_keep_interruptions(
    original: Callable[..., Any], manager: Any, guard: Callable[[Any], Any], *rest: Any
) -> Any:
    """Dynamo takes a Ctrl-C in one of its Python guards for a failed guard, and recompiles."""
    return original(manager, C.keeping_interruptions(guard), *rest)


@patch("torch._dynamo.convert_frame", "compile_frame")
def trace_in_the_backends_context(
    original: Callable[..., Any],
    code: Any,
    globals: Any,
    locals: Any,
    builtins: Any,
    closure: Any,
    compiler_fn: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Dynamo's callbacks do not say which backend it compiles for, and must not raise."""
    if context := _context_for(compiler_fn):
        # The guards are made after the tracing.
        _until_the_compile_ends.enter_context(guards_keep_interruptions)
    with (context or contextlib.nullcontext)():
        return original(code, globals, locals, builtins, closure, compiler_fn, *args, **kwargs)


class _LastingCallbacks(list[Any]):
    """`torch.compiler.reset()` clears Dynamo's callbacks, and would not tell us afterwards."""

    def __init__(self, others: list[Any], ours: Callable[[Any], None]) -> None:
        super().__init__([*others, ours])
        self._ours = ours

    def clear(self) -> None:
        self[:] = [self._ours]


# A `backward()` within a compiled function calls these two while Dynamo is still watching for
# frames, and holds the lock that compiling one would need.
@hidden_from_dynamo
def _start_compile(_: Any) -> None:
    _until_the_compile_ends.enter_context(trace_in_the_backends_context)


@hidden_from_dynamo
def _end_compile(_: Any) -> None:
    _until_the_compile_ends.close()


def trace_within(context: Context, backend: object) -> None:
    """Only two of Dynamo's callbacks stay. They put the patches in and out at each compile."""
    _contexts.append((backend, context))
    handler = callback_handler
    handler.start_callbacks = _LastingCallbacks(handler.start_callbacks, _start_compile)
    handler.end_callbacks = _LastingCallbacks(handler.end_callbacks, _end_compile)
