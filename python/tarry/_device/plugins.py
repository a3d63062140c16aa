"""Finds the PJRT plugin that the environment asks for, if it asks for one."""

import importlib.util
import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import torch

from _tarry import environment
from _tarry.native import C
from tarry._device import cuda

_ADVICE = {
    "CPU": "Install Tarry with its `pjrt` extra, or `pip install xla-cpu-pjrt`",
    "CUDA": cuda.ADVICE,
    "TPU": "Install the TPU's plugin with `pip install libtpu`",
}
_OTHER_ADVICE = "Install its PJRT plugin, or set PJRT_LIBRARY_PATH to the plugin's library"
# PyTorch's device indices are signed bytes.
MAX_DEVICES = 127
_COUNT_DEVICES = """
import ast, os, sys
from _tarry.native import C
plugin = C.Plugin(os.fsencode(sys.argv[1]), "")
plugin.configure(ast.literal_eval(sys.argv[2]))
print(plugin.devices()[0])
"""


def device_type() -> str:
    kind = (environment.text("PJRT_DEVICE") or "CPU").partition("_")[0].upper()
    return "CUDA" if kind == "GPU" else kind


def cpu_device_count() -> int:
    count = environment.count("CPU_NUM_DEVICES", 1)
    if not 1 <= count <= MAX_DEVICES:
        raise ValueError(f"CPU_NUM_DEVICES is {count}, but must be from 1 to {MAX_DEVICES}")
    return count


def _libraries_in(module: str) -> list[Path]:
    """Look inside a package without importing it, since some import JAX."""
    try:
        spec = importlib.util.find_spec(module)
    except ImportError:
        return []
    folders = (spec and spec.submodule_search_locations) or []
    return [library for folder in folders for library in sorted(Path(folder).glob("*.so"))]


def _installed(kind: str) -> Path | None:
    if kind == "TPU" and (path := environment.text("TPU_LIBRARY_PATH")):
        return Path(path)
    modules = ["libtpu"] * (kind == "TPU") + [
        point.module
        for group in ("xla_plugins", "jax_plugins")
        for point in metadata.entry_points(group=group)
        if kind.lower() in point.name.lower()
    ]
    modules = [each for each in modules if each.endswith(f"cuda{cuda.MAJOR}")] or modules
    libraries = (library for module in modules for library in _libraries_in(module))
    # The largest is the plugin, where a package has helpers beside it.
    return max(libraries, key=lambda library: library.stat().st_size, default=None)


def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return platform.node()
    wanted = ("model name", "flags", "Features", "CPU part")
    return " ".join(sorted({line for line in lines if line.startswith(wanted)}))


def _is_one_of_several_ranks() -> bool:
    return environment.count("LOCAL_WORLD_SIZE", environment.count("WORLD_SIZE", 1)) > 1


class Plugin:
    """Loading one claims no device. Its first program does."""

    def __init__(self, kind: str, path: str | None) -> None:
        advice = _ADVICE.get(kind, _OTHER_ADVICE)
        if (library := Path(path).absolute() if path else _installed(kind)) is None:
            raise RuntimeError(f"There is no PJRT plugin for PJRT_DEVICE={kind}. {advice}.")
        if not library.is_file():
            raise RuntimeError(
                f"The PJRT plugin {library} is not a file. Correct or unset its variable. {advice}."
            )
        self.library = library
        self.card: int | None = None  # if it is to use only one of those that the process sees
        self.kind = "CPU" if library.name == "xla_cpu_pjrt.so" else kind
        # As JAX does. Otherwise XLA prints a line for each program that it partitions.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
        if self.kind == "CUDA":
            cuda.prepare()
        status = library.stat()
        build = (
            f"{status.st_size} {status.st_mtime_ns} {os.environ.get('XLA_FLAGS')} {_processor()}"
        )
        if self.kind == "CUDA":
            build += cuda.compilers()
        try:
            self.native = C.Plugin(os.fsencode(library), build)
        except RuntimeError as error:
            raise RuntimeError(f"{error}. {advice}, in its latest release.") from None

    def use(self, count: int) -> None:
        """With one device for each of several ranks, it is this rank's own card."""
        rank = environment.count("LOCAL_RANK", 0) if _is_one_of_several_ranks() else None
        if self.kind == "CUDA":
            # Ranks take turns at the cards, where PyTorch can tell how many there are.
            cards = torch.cuda.device_count() if rank else 0
            self.card = rank % cards if rank and cards else rank
            self.native.configure(cuda.options(self.card))
        elif self.kind == "TPU" and rank is not None:
            os.environ["TPU_VISIBLE_CHIPS"] = str(rank)
            os.environ["TPU_PROCESS_BOUNDS"] = os.environ["TPU_CHIPS_PER_PROCESS_BOUNDS"] = "1,1,1"
        elif self.kind == "CPU":
            self.native.configure({"cpu_device_count": count} if count > 1 else {})

    def count_devices(self) -> int:
        """Without claiming them, since this process may be a launcher."""
        if self.kind == "CPU":
            return cpu_device_count()
        if _is_one_of_several_ranks():
            return 1
        if self.kind == "CUDA" and (cards := torch.cuda.device_count()):
            return cards
        options = {"preallocate": False} if self.kind == "CUDA" else {}
        command = [sys.executable, "-c", _COUNT_DEVICES, str(self.library), repr(options)]
        asked = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if asked.returncode != 0:
            why = asked.stderr.strip().rpartition("RuntimeError: ")[2]
            raise RuntimeError(f"PJRT_DEVICE={self.kind} has no device to use. {why}")
        return int(asked.stdout.split()[-1])


_in_use: Plugin | None = None


def load() -> tuple[Plugin | None, int]:
    """Return the plugin that the environment asks for, if any, and the number of devices."""
    global _in_use
    kind, path = device_type(), environment.text("PJRT_LIBRARY_PATH")
    implied = "pjrt" if path or kind != "CPU" else "native"
    if environment.choice("TARRY_BACKEND", ("native", "pjrt"), implied) == "native":
        return None, cpu_device_count()
    _in_use = Plugin(kind, path)
    _in_use.use(count := _in_use.count_devices())
    return _in_use, count


def in_use() -> Plugin | None:
    """The plugin that runs the programs, or None for the CPU engine."""
    return _in_use


def take_own_card() -> None:
    """For a rank that was started, or forked, before it was told which it is."""
    if _in_use is None or _in_use.kind == "CPU" or _in_use.native.has_started:
        return
    if _is_one_of_several_ranks():
        _in_use.use(1)
        C.keep_one_device()


def prepare_to_shard() -> None:
    """The CPU engine keeps every tensor whole, so XLA's CPU plugin takes its place."""
    global _in_use
    if _in_use or C.device_count() == 1:
        return
    if environment.text("TARRY_BACKEND"):
        raise RuntimeError("Sharding needs PJRT, but TARRY_BACKEND is 'native'. Set it to 'pjrt'.")
    plugin = Plugin("CPU", None)
    plugin.use(C.device_count())
    C.switch_to(plugin.native)
    _in_use = plugin


def describe() -> str:
    name = f"PJRT for {_in_use.kind}, from {_in_use.library}" if _in_use else "Tarry's CPU engine"
    count = C.device_count()
    return f"{name}, {count} device{'s' * (count != 1)}"
