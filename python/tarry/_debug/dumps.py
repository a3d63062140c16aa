"""Graphs as text: on request, or for every program that runs."""

import hashlib
import os
from collections.abc import Iterable

import torch

from _tarry.native import C
from _tarry.torch_internals.frames import hidden_from_dynamo
from tarry._debug.log import Log, python_frames
from tarry._device.observers import Observer, hash_text
from tarry._distributed import replicas

FORMATS = ("text", "dot", "hlo", "stablehlo", "steps", "llvm")


@hidden_from_dynamo
def dump(tensors: torch.Tensor | Iterable[torch.Tensor], format: str = "text") -> str:
    """Return what is pending for some tensors, as text. Nothing is run, waited for or changed.

    Args:
        tensors: One tensor on the device, or several.
        format: ``text`` or ``dot`` for the ops as they were called; ``hlo`` or ``stablehlo``;
            ``steps`` for the CPU engine's program; or ``llvm`` for its kernels.

    Example:
        >>> "aten::relu" in tarry.dump(torch.ones(2).to("xla").relu())
        True
    """
    if format not in FORMATS:
        raise ValueError(f"The format is {format!r}, but must be one of: {', '.join(FORMATS)}")
    roots = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    for i, root in enumerate(roots):
        if not isinstance(root, torch.Tensor):
            raise TypeError(f"Item {i} to dump is of type {type(root).__name__}, not a tensor")
        if root.device.type != "xla":
            raise ValueError(f"Tensor {i} to dump is on {root.device}, not on the xla device")
        if root.device != roots[0].device:
            raise ValueError(
                f"Tensor {i} to dump is on {root.device}, and not on {roots[0].device}"
            )
    return C.dump(roots, format)


class GraphLog(Observer):
    """Appends a record for each program run, as XLA_SAVE_TENSORS_FILE does in PyTorch/XLA."""

    def __init__(self, path: str, format: str) -> None:
        self._log, self._format = Log(os.path.abspath(path)), format

    def ran(self, run: C.Run) -> None:
        graph = hash_text(run.hash)
        roots = (
            hashlib.sha256(f"{graph}.{i}".encode()).hexdigest()[:16] for i in range(run.outputs)
        )
        lines = [
            "[ScheduleSyncTensorsGraph]",
            *([f"Graph Name: {run.name}"] if run.name else []),
            "TensorsGraphInfo:",
            *(f"  {frame}" for frame in python_frames()),
            f"\nRoot Hashes: ({', '.join(roots)})\n",
            "## BEGIN_GRAPH",
            run.dump(self._format),
            f"Graph Hash: {graph}\n",
            "## END_GRAPH\n\n",
        ]
        self._log.write("\n".join(lines), f".{replicas.rank()}")
