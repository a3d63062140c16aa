"""Names of PyTorch's that are private, or differ between its releases."""

from typing import Any

import torch
import torch.distributed as dist
from torch._C import _disabled_torch_function_impl as disabled_torch_function
from torch.nn.utils.stateless import _reparametrize_module as reparametrize_module
from torch.utils import _pytree as pytree

__all__ = [
    "all_gather_single",
    "default_store",
    "disabled_torch_function",
    "pytree",
    "reduce_scatter_single",
    "reparametrize_module",
    "storage_id",
    "trace_on_fakes",
]

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that tensors share if they share a storage."""
    return int(tensor.untyped_storage()._cdata)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def trace_on_fakes(function: Any, examples: list[torch.Tensor]) -> torch.fx.GraphModule:
    """Return the ATen ops that `function` calls. Tensors that it closes over become constants."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
