"""Lets Dynamo trace nn.LSTM, nn.GRU and nn.RNN, for one backend and no other.

Dynamo refuses them because PyTorch's decompositions unroll the steps, and so fix the length. Ours
are an op for each layer and direction.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_leaves

from _tarry.native import DEVICE, C
from _tarry.torch_internals import dynamo
from _tarry.torch_internals.patching import patch, require

_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


def _suits(tensors: list[torch.Tensor], kinds: tuple[type, ...]) -> bool:
    return not torch._C._are_functorch_transforms_active() and all(
        type(tensor) in kinds
        and tensor.dtype in (torch.float32, torch.float64)
        and tensor.device.type in ("cpu", DEVICE.type)
        and not torch.is_autocast_enabled(tensor.device.type)
        for tensor in tensors
    )


@patch("torch._dynamo.variables.builder", "VariableBuilder.wrap_module")
def admit_recurrent_modules(original: Callable[..., Any], self: Any, value: torch.nn.Module) -> Any:
    """Dynamo's own switch would admit them for every backend, and those that we would unroll."""
    if (
        isinstance(value, torch.nn.RNNBase)
        and value.proj_size == 0
        and dynamo.is_tracing_for_tarry()
        and _suits(list(value.parameters()), (torch.nn.Parameter, torch.Tensor))
    ):
        with torch._dynamo.config.patch(allow_rnn=True):
            return original(self, value)
    return original(self, value)


def _kernel(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
    is_ours = dynamo.is_tracing_for_tarry() and not kwargs
    if is_ours and _suits(tensors, (FakeTensor, FunctionalTensor)):
        cell, states = C.Cell.__members__[name], tree_leaves(args[1])
        if results := C.try_trace_recurrent(cell, args[0], states, *args[2:]):
            return tuple(results)
    return original(*args, **kwargs)


@contextlib.contextmanager
def _decomposition_replaced(name: str) -> Iterator[None]:
    op = getattr(torch.ops.aten, name).input
    require(all(key in op.py_kernels for key in _KEYS), f"the Python dispatcher decomposes {op}")
    before = dict(op.py_kernels)
    originals = {key: before[key] for key in _KEYS}
    # The device's own kernel would otherwise come first.
    if op.has_kernel_for_dispatch_key(key := DispatchKey.AutogradPrivateUse1):
        originals[key] = functools.partial(op._op_dk, key)
    try:
        op.py_kernels.update({k: functools.partial(_kernel, name, f) for k, f in originals.items()})
        op._dispatch_cache.clear()
        yield
    finally:
        for key in originals.keys() - before.keys():
            op.py_kernels.pop(key, None)
        op.py_kernels.update(before)
        op._dispatch_cache.clear()


@contextlib.contextmanager
def traced_whole() -> Iterator[None]:
    """Other threads' exports see the same kernels meanwhile, and get PyTorch's results."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(admit_recurrent_modules)
        for name in C.Cell.__members__:
            patches.enter_context(_decomposition_replaced(name))
        yield
