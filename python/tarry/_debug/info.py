"""The facts that a bug report needs."""

import os
import platform
from importlib import metadata
from pathlib import Path

import torch

from _tarry import cache, engine, environment
from _tarry.version import VERSION
from tarry._debug.words import size
from tarry._device import plugins

_LIBRARIES = "llvmlite numpy torch_xla transformers accelerate torchao lightning jaxlib"
_SETTINGS = ("TARRY_", "XLA_", "PJRT_", "PT_XLA_", "CPU_NUM_DEVICES", "OMP_")


def _libraries() -> str:
    found = (each for name in _LIBRARIES.split() for each in metadata.distributions(name=name))
    return ", ".join(dict.fromkeys(f"{each.name} {each.version}" for each in found))


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {torch.get_num_threads()} threads"


def _features() -> str:
    target = engine.target()
    has_sleef = engine.load_compiler().has_sleef(target.vector_bytes)
    vectors = f"{target.vector_bytes * 8}-bit vectors"
    return ", ".join([target.name, vectors, *target.features, *["SLEEF"] * has_sleef])


def _cache() -> str:
    name, is_read_only = cache.the_environments()
    folder = Path(name).expanduser().absolute()
    sizes = [file.stat().st_size for file in folder.rglob("*") if file.is_file()]
    return f"{folder}: {len(sizes)} entries, {size(sum(sizes))}" + ", read-only" * is_read_only


def info() -> str:
    settings = [name for name in sorted(os.environ) if name.startswith(_SETTINGS)]
    facts = {
        "Tarry": VERSION,
        "PyTorch": torch.__version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "Libraries": _libraries(),
        "Processor": _processor(),
        "Features": _features(),
        "Backend": plugins.describe(),
        "Cache": _cache(),
        "Settings": " ".join(f"{name}={environment.text(name) or ''}" for name in settings),
    }
    return "\n".join(f"{name + ':':<11}{fact or 'none'}" for name, fact in facts.items())
