"""The helpers that programs use apart from FSDP. For sharding, PyTorch's `fully_shard` works."""

import functools

import torch

from torch_xla._unsupported import absent_names
from torch_xla.distributed.spmd import apply_xla_patch_to_nn_linear
from torch_xla.utils.checkpoint import checkpoint

__all__ = ["apply_xla_patch_to_nn_linear", "checkpoint_module"]
__getattr__ = absent_names(__name__)


def checkpoint_module(module: torch.nn.Module) -> torch.nn.Module:
    """Make the module recompute its activations in the backward pass."""
    module.forward = functools.partial(
        checkpoint, module.forward, use_reentrant=False, early_stop=False
    )
    return module
