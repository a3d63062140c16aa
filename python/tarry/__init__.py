"""A lazy-tensor compiler for PyTorch. Importing it makes the device ``"xla"`` available."""

from tarry import _install, metrics
from tarry._dumps import dump
from tarry._errors import GraphBreakError, GraphLimitError
from tarry._explain import explain
from tarry._regions import compile
from tarry._steps import device, eager_mode, sync

__version__ = "0.1.0"
__all__ = [
    "GraphBreakError",
    "GraphLimitError",
    "compile",
    "device",
    "dump",
    "eager_mode",
    "explain",
    "metrics",
    "sync",
]

_install.install()
