"""Tells Tarry where the iterations of a loop meet, so that on PJRT it can compile just one."""

from typing import Any

import torch

from tarry._compat import C, pytree


class Iterations:
    def __init__(self) -> None:
        self._last: list[torch.Tensor] = []

    def mark(self, carry: Any) -> None:
        """Call it before each iteration and after the last. It marks the backward pass too."""
        if torch.compiler.is_compiling():
            return
        leaves = pytree.tree_leaves(carry)
        tensors = [x for x in leaves if isinstance(x, torch.Tensor) and x.device.type == "xla"]
        device = tensors[0].device.index if tensors else torch.accelerator.current_device_index()
        C.mark_iteration(device)
        for tensor in tensors:
            if tensor.grad_fn is not None and not any(tensor is old for old in self._last):
                tensor.grad_fn.register_prehook(lambda _: C.mark_iteration(device))
                break
        self._last = tensors
