"""A lazy-tensor compiler for PyTorch. Importing it makes the device ``"xla"`` available."""

from tarry import _install, _version, metrics
from tarry._closures import add_step_closure
from tarry._dumps import dump
from tarry._errors import GraphBreakError, GraphLimitError
from tarry._explain import explain
from tarry._export import export, load
from tarry._launch import launch
from tarry._loader import DeviceLoader
from tarry._regions import compile
from tarry._steps import device, eager_mode, sync

__version__ = _version.VERSION
__all__ = [
    "DeviceLoader",
    "GraphBreakError",
    "GraphLimitError",
    "add_step_closure",
    "compile",
    "device",
    "dump",
    "eager_mode",
    "explain",
    "export",
    "launch",
    "load",
    "metrics",
    "sync",
]

_install.install()
