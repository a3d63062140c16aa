"""What Lightning asks before it offers its TPU accelerator."""

from torch_xla import _top_level
from torch_xla._unsupported import absent_names

__getattr__ = absent_names(__name__)


def num_available_devices() -> int:
    return _top_level.device_count() if _top_level.HARDWARE == "TPU" else 0
