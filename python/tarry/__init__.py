"""A lazy-tensor compiler for PyTorch. Importing it makes the device ``"xla"`` available."""

from _tarry.version import VERSION
from tarry import _install, _moved, metrics
from tarry._capture import capture
from tarry._debug.dumps import dump
from tarry._debug.explain import explain
from tarry._device.closures import add_step_closure
from tarry._device.loader import DeviceLoader
from tarry._device.steps import device, eager_mode, sync
from tarry._distributed.launch import launch
from tarry._distributed.mesh import Mesh, from_local, shard
from tarry._errors import GraphBreakError, GraphLimitError
from tarry._export import export, load
from tarry._regions import compile

__version__ = VERSION
__all__ = [
    "DeviceLoader",
    "GraphBreakError",
    "GraphLimitError",
    "Mesh",
    "add_step_closure",
    "capture",
    "compile",
    "device",
    "dump",
    "eager_mode",
    "explain",
    "export",
    "from_local",
    "launch",
    "load",
    "metrics",
    "shard",
    "sync",
]

# Pickles then name them by where they are documented, and not by a module that may move.
for _name in set(__all__) - {"metrics"}:
    globals()[_name].__module__ = __name__

_install.install()
_moved.keep_old_names()
