"""PyTorch/XLA's interface, on Tarry."""

# The release whose interface this is, and the Tarry that it goes with.
__version__ = "2.9.0+tarry.0.2.0"

from torch_xla import _startup

_startup.start(__version__)

from torch_xla import _XLAC, amp, experimental, runtime
from torch_xla._top_level import (
    compile,
    device,
    device_count,
    devices,
    launch,
    manual_seed,
    real_devices,
    set_custom_compile_options,
    step,
    sync,
)
from torch_xla.core import xla_model as _xla_model  # noqa: F401
from torch_xla.debug import metrics as _metrics  # noqa: F401
from torch_xla.stablehlo import save_as_stablehlo, save_torch_model_as_stablehlo

__all__ = [
    "_XLAC",
    "amp",
    "compile",
    "device",
    "device_count",
    "devices",
    "experimental",
    "launch",
    "manual_seed",
    "real_devices",
    "runtime",
    "save_as_stablehlo",
    "save_torch_model_as_stablehlo",
    "set_custom_compile_options",
    "step",
    "sync",
]
