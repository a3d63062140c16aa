from collections.abc import Iterable
from typing import Any

import torch

from torch_xla.experimental._iterations import Iterations


def scan_layers(
    layers: Iterable[torch.nn.Module],
    input_data: Any,
    partition_fn: object = None,
    is_layer_pure: bool = False,
) -> Any:
    """Apply the layers in turn. On PJRT, those that differ only in their weights are one loop."""
    iterations = Iterations()
    for layer in layers:
        iterations.mark(input_data)
        input_data = layer(input_data)
    iterations.mark(input_data)
    return input_data
