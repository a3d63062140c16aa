"""Runs a command on XLA's CUDA plugin, over a stand-in for NVIDIA's driver.

    stand_in.py python examples/train_gpus.py

driver.cpp says what that can show. `make build/cuda-plugin` installs the plugin.
"""

import ctypes
import mmap
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
PLUGIN = HERE.parents[2] / "build" / "cuda-plugin"
BUILT = PLUGIN / "stand-in"
DRIVER = "libcuda.so.1"
LIBRARIES = [
    "cudart.so.13",
    "cublas.so.13",
    "cublasLt.so.13",
    "cudnn.so.9",
    "nccl.so.2",
    "nvidia-ml.so.1",
]
NOT_SUPPORTED = 3


def stubs():
    """For the functions that the plugin and CUDA's runtime name. NVML's fail, as XLA allows."""
    names, function = set(), re.compile(rb"\0((?:cu|_*cuda|cudnn|cublas|nccl|nvml)[A-Z]\w+)(?=\0)")
    for pattern in ("jax_plugins/*/xla_cuda_plugin.so", "nvidia/cu13/lib/libcudart.so.13"):
        (library,) = PLUGIN.glob(pattern)
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
            names.update(function.findall(image))
    for name in sorted(map(bytes.decode, names)):
        result = NOT_SUPPORTED if name.startswith("nvml") else 0
        yield f'extern "C" [[gnu::weak]] int {name}() {{ return {result}; }}\n'


def build():
    source, library = HERE / "driver.cpp", BUILT / DRIVER
    if library.exists() and library.stat().st_mtime > source.stat().st_mtime:
        return
    BUILT.mkdir(exist_ok=True)
    (BUILT / "stubs.cpp").write_text("".join(stubs()))
    flags = ["-fPIC", "-shared", f"-I{PLUGIN / 'nvidia/cu13/include'}", "-o", library]
    subprocess.run(["g++", "-std=c++20", *flags, source, BUILT / "stubs.cpp"], check=True)
    for name in LIBRARIES:
        (BUILT / f"lib{name}").unlink(missing_ok=True)
        (BUILT / f"lib{name}").symlink_to(DRIVER)


def environment():
    build()
    # These two need kernels that really run.
    flags = "--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer="
    return {
        "PJRT_DEVICE": "CUDA",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(PLUGIN), os.environ.get("PYTHONPATH")])),
        "LD_LIBRARY_PATH": str(BUILT),
        # The plugin would find the real one first, which comes with the assembler.
        "LD_PRELOAD": "libcudart.so.13",
        "XLA_FLAGS": f"{flags} {os.environ.get('XLA_FLAGS', '')}",
    }


def counter(name):
    """One of driver.cpp's, in a process that runs on it."""
    return ctypes.c_int64.in_dll(ctypes.CDLL(DRIVER), name).value


if __name__ == "__main__":
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
