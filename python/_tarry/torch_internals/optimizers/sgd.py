"""Has SGD's first step record the same ops as its later ones."""

from typing import Any

import torch
from torch import Tensor

from _tarry.native import C, is_on_device
from _tarry.torch_internals.patching import patch


@patch("torch.optim.sgd", "_multi_tensor_sgd", keywords=["momentum", "dampening"])
def momentum_starts_at_zero(
    original: Any,
    params: list[Tensor],
    grads: list[Tensor],
    momentum_buffer_list: list[Tensor | None],
    *others: Any,
    **settings: Any,
) -> None:
    """PyTorch's first step copies the gradient instead, and a plugin would compile both steps."""
    gives_the_same = settings["momentum"] != 0 and settings["dampening"] == 0
    if gives_the_same and not torch.compiler.is_compiling() and C.has_accelerator():
        for i, buffer in enumerate(momentum_buffer_list):
            if buffer is None and is_on_device(grads[i]) and not grads[i].is_sparse:
                momentum_buffer_list[i] = torch.zeros_like(grads[i])
    original(params, grads, momentum_buffer_list, *others, **settings)
