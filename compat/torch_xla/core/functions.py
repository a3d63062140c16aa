"""Collectives with gradients.

Every replica is taken to compute the same loss from the result, so backward communicates nothing.
"""

from typing import Any

import torch
from torch import Tensor

from torch_xla import _collectives, runtime
from torch_xla._groups import Groups
from torch_xla._unsupported import absent_names

__getattr__ = absent_names(__name__, "AllReduceSumLayer SyncBatchNorm distributed_mm")


class AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, reduce_type: str, scale: float, groups: Groups) -> Tensor:
        ctx.scale = scale
        reduced = _collectives.all_reduce(reduce_type, value, groups=groups)
        if reduce_type == "mul" and ctx.needs_input_grad[0]:
            # The product of the others cannot be had by dividing by a zero.
            is_zero = value == 0
            factor = value.masked_fill(is_zero, 1)
            product = _collectives.all_reduce("mul", factor, groups=groups)
            zeros = _collectives.all_reduce("sum", is_zero.int(), groups=groups)
            ctx.save_for_backward((product / factor).masked_fill(zeros > is_zero.int(), 0))
        elif reduce_type in ("min", "max"):
            ctx.save_for_backward(value == reduced)
        return reduced if scale == 1 else (reduced * scale).to(value.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        for derivative in ctx.saved_tensors:
            gradient = gradient * derivative
        return gradient * ctx.scale, None, None, None


class AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, dim: int) -> Any:
        ctx.dim, ctx.shape = dim, value.shape
        return _collectives.all_gather(value, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        shares = gradient.tensor_split(runtime.world_size(), ctx.dim)
        return shares[runtime.global_ordinal()].reshape(ctx.shape), None


def all_reduce(reduce_type: str, value: Tensor, scale: float = 1.0, groups: Groups = None) -> Any:
    return AllReduce.apply(value, reduce_type, scale, groups)  # type: ignore[no-untyped-call]


def all_gather(value: Tensor, dim: int = 0) -> Any:
    return AllGather.apply(value, dim)  # type: ignore[no-untyped-call]
