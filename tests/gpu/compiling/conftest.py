"""Compiles each program for H100s that are not there, with XLA's real CUDA plugin.

The ops themselves run one by one on the host. `make gpu-compile` installs the plugin.
"""

import os
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

_DUMPS = tempfile.TemporaryDirectory(prefix="tarry-h100-")
_CARDS = 8
sys.path.append(str(Path(__file__).parents[2] / "python"))
os.environ.update(
    TARRY_BACKEND="pjrt",
    TARRY_JIT="never",
    CPU_NUM_DEVICES=str(_CARDS),
    XLA_FLAGS=f"--xla_dump_to={_DUMPS.name} --xla_dump_hlo_as_text --xla_dump_emitter_re=ptx",
)

import tarry  # noqa: E402
from tarry._device import observers, plugins  # noqa: E402

# NVIDIA's figures for the H100 SXM5, as a GpuTargetConfigProto.
_H100 = """
    platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
    runtime_version { major: 13 }  dnn_version_info { major: 9 minor: 19 }
    gpu_device_info {
      cuda_compute_capability { major: 9 }
      core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
      device_memory_size: 85000000000  memory_bandwidth: 3350000000000  l2_cache_size: 52428800
      threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
      registers_per_block_limit: 65536  registers_per_core_limit: 65536
      shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
      shared_memory_per_core: 233472
      block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
    }
"""
_INSTRUCTION = re.compile(
    r"^\s*(?:ROOT )?%?(\S+) = \(?(\w+)\[.*? ([\w-]+)\((.*?)\)(.*)$", re.MULTILINE
)


class Program(NamedTuple):
    text: str  # the HLO that it was given
    hlo: str  # optimised
    ptx: str
    donated_bytes: int
    temporary_bytes: int
    collectives: list

    def products(self):
        """Each one's route, and the types of its two operands."""
        found = []
        for computation in self.hlo.split("\n\n"):
            instructions = _INSTRUCTION.findall(computation)
            types = {name: element for name, element, *_ in instructions}
            for _, _, opcode, operands, rest in instructions:
                route = re.search(r'custom_call_target="__(cublas|cudnn)', rest)
                if route or opcode in ("dot", "convolution"):
                    pair = [types[name] for name in re.findall(r"%([\w.-]+)", operands)[:2]]
                    found.append((route[1] if route else self._route_of(computation), *pair))
        return found

    def _route_of(self, computation):
        name = re.escape(computation.split()[0])
        is_triton = re.search(rf"calls={name},.*__triton", self.hlo)
        return "triton" if is_triton else "loop"


class Compiler(observers.Observer):
    def __init__(self, plugin):
        self.plugin, self.programs, self._seen = plugin, [], set()

    def ran(self, run):
        if run.hash in self._seen:
            return
        self._seen.add(run.hash)
        (_, _, donated, temporaries), collectives = run.compile_for(self.plugin)
        files = sorted(file for file in Path(_DUMPS.name).iterdir() if file.is_file())
        text, hlo, ptx = (
            "\n\n".join(file.read_text() for file in files if file.name.endswith(ending))
            for ending in ("before_optimizations.txt", "after_optimizations.txt", ".ptx")
        )
        for file in files:
            file.unlink()
        self.programs.append(Program(text, hlo, ptx, donated, temporaries, collectives))


@pytest.fixture(scope="session")
def plugin():
    cuda = plugins.Plugin("CUDA", None).native
    cuda.configure({"topology": f"1x1x{_CARDS}", "target_config": _H100}, "cuda")
    return cuda


@pytest.fixture
def compiled(plugin):
    """Gives the programs of a call."""

    def compile_all(function, *arguments):
        tarry.sync(wait=True)
        observers.everyone.add(compiler := Compiler(plugin))
        try:
            kept = function(*arguments)
            tarry.sync(wait=True)
            del kept
        finally:
            observers.everyone.remove(compiler)
        return compiler.programs

    torch.manual_seed(0)
    return compile_all
