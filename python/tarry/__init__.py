"""A lazy-tensor compiler for PyTorch. Importing it makes the device ``"xla"`` available."""

from tarry import _install, _version, metrics
from tarry._dumps import dump
from tarry._errors import GraphBreakError, GraphLimitError
from tarry._explain import explain
from tarry._export import export, load
from tarry._regions import compile
from tarry._steps import device, eager_mode, sync

__version__ = _version.VERSION
__all__ = [
    "GraphBreakError",
    "GraphLimitError",
    "compile",
    "device",
    "dump",
    "eager_mode",
    "explain",
    "export",
    "load",
    "metrics",
    "sync",
]

_install.install()
