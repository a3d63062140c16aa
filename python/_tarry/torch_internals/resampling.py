"""Keeps interpolation whole while AOTAutograd traces.

PyTorch's Python dispatcher turns it into indexing, whose gradient is a scatter of every element.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import fx
from torch._C import DispatchKey
from torch.utils._pytree import tree_leaves

from _tarry.torch_internals.patching import require

_NAMES = [
    *(f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
]
_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


def _has_symbols(module: fx.GraphModule) -> bool:
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    sizes = [size for each in values if isinstance(each, torch.Tensor) for size in each.shape]
    return any(isinstance(each, torch.SymInt) for each in (*values, *sizes))


@contextlib.contextmanager
def kept_whole(module: fx.GraphModule) -> Iterator[None]:
    """Symbolic sizes need the decompositions, since PyTorch's own functions would fix them."""
    packets = [] if _has_symbols(module) else [getattr(torch.ops.aten, name) for name in _NAMES]
    ops = [op for packet in packets for op in (packet.default, packet.vec)]
    held = [{key: op.py_kernels[key] for key in _KEYS if key in op.py_kernels} for op in ops]
    require(not ops or any(held), "the Python dispatcher decomposes interpolation")
    try:
        for op, kernels in zip(ops, held, strict=True):
            for key in kernels:
                del op.py_kernels[key]
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in zip(ops, held, strict=True):
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()
