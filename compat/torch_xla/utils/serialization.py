"""Checkpoints with a file for each tensor, so that the host holds only one at a time."""

import itertools
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tarry._compat import C, rewritten
from torch_xla._transfers import _maybe_convert_to_cpu, is_plain_xla_tensor
from torch_xla.core.xla_model import is_master_ordinal


@dataclass(eq=False)
class TensorReference:
    tid: int


def _folder(path: str | os.PathLike[str]) -> Path:
    return Path(f"{os.fspath(path)}.tensors")


def save(
    data: Any, path: str | os.PathLike[str], master_only: bool = True, global_master: bool = False
) -> None:
    C.finish_collectives()
    if master_only and not is_master_ordinal(local=not global_master):
        _maybe_convert_to_cpu(data, convert=False)
        return
    folder, numbers = _folder(path), itertools.count()
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir()

    def write(tensor: torch.Tensor) -> TensorReference:
        number = next(numbers)
        torch.save(tensor.cpu(), folder / f"tensor_{number}.pt")
        return TensorReference(number)

    torch.save(rewritten(data, is_plain_xla_tensor, write), path)


def load(path: str | os.PathLike[str]) -> Any:
    """Return the data with its tensors on the host. It is unpickled, so it must be trusted."""
    return rewritten(
        torch.load(path, weights_only=False),
        lambda value: isinstance(value, TensorReference),
        lambda reference: torch.load(_folder(path) / f"tensor_{reference.tid}.pt"),
    )
