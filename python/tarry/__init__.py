"""A lazy-tensor compiler for PyTorch. Importing it makes the device ``"xla"`` available."""

from tarry import _install, metrics
from tarry._steps import device, sync

__version__ = "0.1.0"
__all__ = ["device", "metrics", "sync"]

_install.install()
