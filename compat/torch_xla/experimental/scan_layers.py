from collections.abc import Iterable
from typing import Any

import torch


def scan_layers(
    layers: Iterable[torch.nn.Module],
    input_data: Any,
    partition_fn: object = None,
    is_layer_pure: bool = False,
) -> Any:
    """Apply the layers in turn. Equal layers share their kernels without being rolled up."""
    for layer in layers:
        input_data = layer(input_data)
    return input_data
