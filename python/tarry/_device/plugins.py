"""Finds the PJRT plugin that the environment asks for, if it asks for one."""

import importlib.util
import os
import platform
from importlib import metadata
from pathlib import Path

from _tarry import environment
from _tarry.native import C

_ADVICE = {
    "CPU": "Install Tarry with its `pjrt` extra, or `pip install xla-cpu-pjrt`",
    "CUDA": "Install XLA's CUDA plugin, as with `pip install 'jax-cuda12-plugin[with-cuda]'`",
    "TPU": "Install the TPU's plugin with `pip install libtpu`",
}
_OTHER_ADVICE = "Install its PJRT plugin, or set PJRT_LIBRARY_PATH to the plugin's library"
# PyTorch's device indices are signed bytes.
MAX_DEVICES = 127


def device_type() -> str:
    kind = (environment.text("PJRT_DEVICE") or "CPU").partition("_")[0].upper()
    return "CUDA" if kind == "GPU" else kind


def cpu_device_count() -> int:
    count = environment.count("CPU_NUM_DEVICES", 1)
    if not 1 <= count <= MAX_DEVICES:
        raise ValueError(f"CPU_NUM_DEVICES is {count}, but must be from 1 to {MAX_DEVICES}")
    return count


def device_count(plugin: C.Plugin | None) -> int:
    return plugin.device_count if plugin and plugin.platform != "cpu" else cpu_device_count()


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


def load() -> C.Plugin | None:
    kind, path = device_type(), environment.text("PJRT_LIBRARY_PATH")
    implied = "pjrt" if path or kind != "CPU" else "native"
    if environment.choice("TARRY_BACKEND", ("native", "pjrt"), implied) == "native":
        return None
    advice = _ADVICE.get(kind, _OTHER_ADVICE)
    library = Path(path).absolute() if path else _installed(kind)
    if library is None:
        raise RuntimeError(f"There is no PJRT plugin for PJRT_DEVICE={kind}. {advice}.")
    if not library.is_file():
        raise RuntimeError(
            f"The PJRT plugin {library} is not a file. Correct or unset its variable. {advice}."
        )
    # Other plugins refuse this option, and the CPU's logs that it got it.
    count = cpu_device_count() if kind == "CPU" or library.name == "xla_cpu_pjrt.so" else 1
    options: dict[str, int | str] = {"cpu_device_count": count} if count > 1 else {}
    status = library.stat()
    build = f"{status.st_size} {status.st_mtime_ns} {os.environ.get('XLA_FLAGS')} {_processor()}"
    try:
        return C.Plugin(os.fsencode(library), options, build)
    except RuntimeError as error:
        raise RuntimeError(f"{error}. {advice}, in its latest release.") from None
