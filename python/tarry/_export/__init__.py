"""``tarry.export`` and ``tarry.load``. What they need is imported when they are first called."""

import os
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from tarry._export.program import Exported


def export(exported_program: "torch.export.ExportedProgram") -> "Exported":
    """Take a result of `torch.export.export`, before or after ``run_decompositions()``."""
    from tarry._export.from_torch import convert

    return convert(exported_program)


def load(folder: str | os.PathLike[str]) -> "Exported":
    """Read what ``save`` wrote. It needs the model's custom ops, if it has any, but no source."""
    from tarry._export import bundle
    from tarry._export.program import Exported

    return Exported(bundle.read(folder))
