"""Finds the PyTorch to build for, without importing it. As a script, prints its folder and release.

pip and uv build in an environment of their own, from which the user's packages are hidden. So the
Python that Tarry is being installed for is asked first.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

OLDEST = "2.11"
DEFAULT = "2.13.0"
# With these, pip hides the user's packages.
_ISOLATING = ("PYTHONPATH", "PYTHONNOUSERSITE")


class Torch(NamedTuple):
    folder: str
    release: str


def _ancestors() -> Iterator[Path]:
    process = Path("/proc/self")
    while (parent := (process / "stat").read_text().rpartition(")")[2].split()[1]) != "0":
        yield (process := Path("/proc", parent))


def _target_python() -> str:
    prefix = Path(sys.prefix)
    configuration = _text_of(prefix / "pyvenv.cfg")
    if prefix.name.startswith("pip-build-env-"):
        return _pips_python(configuration)
    if "uv = " in configuration and prefix.parent.name.startswith("builds-"):
        return _uvs_python()
    return sys.executable


def _pips_python(configuration: str) -> str:
    """With `--use-feature=venv-isolation` pip builds in a venv, which records who created it."""
    creator = re.search(r"^command = (.+?) -m venv ", configuration, re.MULTILINE)
    if not creator or not os.path.isfile(creator[1]):
        raise SystemExit(
            "Tarry cannot tell which environment pip is installing into, and so which PyTorch to "
            "build for. Install scikit-build-core there, and pass --no-build-isolation."
        )
    return creator[1]


def _uvs_python() -> str:
    """uv does not say where it installs, but it holds that environment's lock meanwhile."""
    for process in _ancestors():
        if _text_of(process / "comm").strip() != "uv":
            continue
        for file in (Path(os.path.realpath(link)) for link in (process / "fd").iterdir()):
            if file.name == ".lock" and (python := file.parent / "bin" / "python").exists():
                return str(python)
        break
    # Only a virtual environment has such a lock.
    return os.path.realpath(sys.executable)


def _text_of(file: Path) -> str:
    return file.read_text() if file.is_file() else ""


def _among(folders: list[str]) -> Torch | None:
    found = next(iter(metadata.distributions(name="torch", path=folders)), None)
    return found and Torch(str(found.locate_file("torch")), found.version.split("+")[0])


def in_target() -> Torch | None:
    environment = {name: value for name, value in os.environ.items() if name not in _ISOLATING}
    command = [_target_python(), "-P", "-c", "import sys; print(*sys.path, sep='\\n')"]
    torch = _among(subprocess.check_output(command, env=environment, text=True).splitlines())
    if torch and _number(torch.release) < _number(OLDEST):
        raise SystemExit(
            f"Tarry needs PyTorch {OLDEST} or later, and {torch.release} is installed in "
            f"{torch.folder}. It has been left as it is: upgrade it, or use another environment."
        )
    return torch


def _number(release: str) -> list[int]:
    return [int(part) for part in release.split(".")[:2]]


def to_build_for() -> Torch:
    if torch := in_target() or _among(sys.path):
        return torch
    raise SystemExit(f"Building Tarry needs PyTorch: run `pip install torch=={DEFAULT}` first.")


if __name__ == "__main__":
    print(*to_build_for(), sep=";", end="")
