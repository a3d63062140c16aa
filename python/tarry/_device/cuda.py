"""What XLA's CUDA plugin needs of its host. JAX's Python does the same for its own users."""

import ctypes
import importlib.util
import os
import shutil
from pathlib import Path

import torch

from _tarry import environment

# That of PyTorch's own CUDA, since the folders of two releases' packages collide.
MAJOR = (torch.version.cuda or "13").partition(".")[0]
ADVICE = f"Install XLA's CUDA plugin, as with `pip install 'jax-cuda{MAJOR}-plugin[with-cuda]'`"

_ALLOCATORS = ("default", "platform", "bfc", "cuda_async", "vmm", "address")
# JAX's name for it, and then its older one.
_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
# Otherwise a division may be two units in the last place from eager's.
_EXACT = "--xla_backend_extra_options=-nvptx-prec-divf32=2"


def _in_nvidias_packages(pattern: str) -> list[Path]:
    spec = importlib.util.find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or []
    return [found for folder in folders for found in sorted(Path(folder).glob(pattern))]


def _toolkit() -> Path | None:
    installed = [folder.parent for folder in _in_nvidias_packages("*/nvvm")]
    others = map(Path, filter(None, (environment.text("CUDA_HOME"), "/usr/local/cuda")))
    return next((each for each in (*installed, *others) if (each / "nvvm").is_dir()), None)


def prepare() -> None:
    """Before the plugin is loaded. A flag that the user has given stays as it is."""
    for library in _in_nvidias_packages(f"*/lib/libnvrtc.so.{MAJOR}"):
        ctypes.CDLL(str(library))
    given = environment.text("XLA_FLAGS") or ""
    wanted = [_EXACT, *(f"--xla_gpu_cuda_data_dir={each}" for each in [_toolkit()] if each)]
    added = [flag for flag in wanted if flag.partition("=")[0] not in given]
    os.environ["XLA_FLAGS"] = " ".join([given, *added]).strip()


def compilers() -> str:
    """Tell apart the cuDNN and the assembler that the plugin will find from other releases."""
    toolkits = [each / "bin" / "ptxas" for each in [_toolkit()] if each]
    assemblers = [
        each for each in (*toolkits, shutil.which("ptxas")) if each and os.path.isfile(each)
    ]
    # The plugin looks in NVIDIA's packages first.
    installed = _in_nvidias_packages("*/lib/libcudnn.so.9")
    try:
        cudnn = ctypes.CDLL(str(installed[0]) if installed else "libcudnn.so.9").cudnnGetVersion()
    except OSError:
        cudnn = None
    return (
        f"cuDNN {cudnn} {[(os.path.getsize(each), os.path.getmtime(each)) for each in assemblers]}"
    )


def _memory_fraction() -> float:
    name = next(filter(environment.text, _FRACTIONS), _FRACTIONS[0])
    text = environment.text(name) or "0.95"
    try:
        if 0 < (fraction := float(text)) <= 1:
            return fraction
    except ValueError:
        pass
    raise ValueError(f"{name} is {text!r}, but must be a number above 0 and at most 1")


def options(card: int | None) -> dict[str, object]:
    """Memory is taken as it is needed, as PyTorch's own allocator does."""
    return {
        "preallocate": environment.flag("XLA_PYTHON_CLIENT_PREALLOCATE"),
        "memory_fraction": _memory_fraction(),
        "allocator": environment.choice("XLA_PYTHON_CLIENT_ALLOCATOR", _ALLOCATORS, "default"),
        **({} if card is None else {"visible_devices": [card]}),
    }
