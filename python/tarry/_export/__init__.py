"""``tarry.export`` and ``tarry.load``. What they need is imported when they are first called."""

import os
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from tarry._export.program import Exported


def export(exported_program: "torch.export.ExportedProgram") -> "Exported":
    """Turn an exported program into one that Tarry runs, prints as StableHLO and saves.

    Args:
        exported_program: A result of `torch.export.export`, before or after
            ``run_decompositions()``.

    Example:
        >>> program = tarry.export(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)))
        >>> program.module()(torch.tensor([-1.0, 1.0]))
        tensor([0., 1.])
    """
    from tarry._export.from_torch import convert

    return convert(exported_program)


def load(folder: str | os.PathLike[str]) -> "Exported":
    """Read a bundle that ``save`` wrote. It needs the model's custom ops, if any, but no source.

    Args:
        folder: The bundle.

    Example:
        >>> tarry.export(torch.export.export(torch.nn.ReLU(), (torch.ones(2),))).save("relu")
        >>> tarry.load("relu").module()(torch.tensor([-1.0, 1.0]))
        tensor([0., 1.])
    """
    from tarry._export import bundle
    from tarry._export.program import Exported

    return Exported(bundle.read(folder))
