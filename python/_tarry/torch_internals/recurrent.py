"""Lets Dynamo trace nn.LSTM, nn.GRU and nn.RNN, for one backend and no other.

Dynamo refuses them because PyTorch's decompositions unroll the steps, and so fix the length. Ours
are an op for each layer and direction.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch._dynamo import symbolic_convert
from torch._dynamo.variables.builder import VariableBuilder
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from _tarry.graph.nodes import leaves
from _tarry.native import C

_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


def _is_tracing_for(backend: object) -> bool:
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    compiler = None if translator is None else translator.output.compiler_fn
    compiler = getattr(compiler, "_torchdynamo_orig_backend", compiler)
    return getattr(compiler, "compiler_fn", compiler) is backend


def _suits(tensors: list[torch.Tensor], kinds: tuple[type, ...]) -> bool:
    return not torch._C._are_functorch_transforms_active() and all(
        type(tensor) in kinds
        and tensor.dtype in (torch.float32, torch.float64)
        and tensor.device.type in ("cpu", "xla")
        and not torch.is_autocast_enabled(tensor.device.type)
        for tensor in tensors
    )


def _admit_modules(is_ours: Callable[[], bool]) -> None:
    original = VariableBuilder.wrap_module

    @functools.wraps(original)
    def wrap_module(builder: VariableBuilder, value: torch.nn.Module) -> Any:
        if (
            isinstance(value, torch.nn.RNNBase)
            and value.proj_size == 0
            and is_ours()
            and _suits(list(value.parameters()), (torch.nn.Parameter, torch.Tensor))
        ):
            with torch._dynamo.config.patch(allow_rnn=True):
                return original(builder, value)
        return original(builder, value)

    VariableBuilder.wrap_module = wrap_module  # type: ignore[assignment, method-assign]


def _replace_decomposition(name: str, is_ours: Callable[[], bool]) -> None:
    def kernel(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stand_ins = (FakeTensor, FunctionalTensor)
        if not kwargs and is_ours() and _suits(leaves(args, torch.Tensor), stand_ins):
            cell, states = C.Cell.__members__[name], leaves(args[1], torch.Tensor)
            if results := C.try_trace_recurrent(cell, args[0], states, *args[2:]):
                return tuple(results)
        return original(*args, **kwargs)

    op = getattr(torch.ops.aten, name).input
    originals = {key: op.py_kernels[key] for key in _KEYS}
    # The device's own kernel would otherwise come first.
    if op.has_kernel_for_dispatch_key(key := DispatchKey.AutogradPrivateUse1):
        originals[key] = functools.partial(op._op_dk, key)
    op.py_kernels.update({key: functools.partial(kernel, f) for key, f in originals.items()})
    op._dispatch_cache.clear()


def trace_for(backend: object) -> None:
    is_ours = functools.partial(_is_tracing_for, backend)
    _admit_modules(is_ours)
    for name in C.Cell.__members__:
        _replace_decomposition(name, is_ours)
