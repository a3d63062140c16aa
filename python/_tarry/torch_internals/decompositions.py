"""Runs one of PyTorch's decompositions on the device, for a lowering to capture."""

from typing import Any

import torch

from _tarry.torch_internals.frames import hidden_from_dynamo


@hidden_from_dynamo
def run(name: str, overload: str, arguments: list[Any]) -> tuple[torch.Tensor | None, ...]:
    from torch._decomp import decomposition_table

    op = getattr(getattr(torch.ops.aten, name.removeprefix("aten::")), overload or "default")
    positional, named = [], {}
    for parameter, value in zip(op._schema.arguments, arguments, strict=True):
        if parameter.kwarg_only:
            named[parameter.name] = value
        else:
            positional.append(value)
    with torch._C.DisableTorchFunction(), torch.no_grad():
        results = decomposition_table[op](*positional, **named)
    return tuple(results) if isinstance(results, tuple | list) else (results,)
