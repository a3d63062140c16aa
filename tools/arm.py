"""Sets up what building for aarch64 and emulating it need, on Debian or Ubuntu.

    arm.py tools    installs the cross compiler, QEMU and llvm-mca, if any is missing
    arm.py python   makes build/arm/venv, whose Python is emulated and has PyTorch's aarch64 wheel
    arm.py tarry    builds a wheel of Tarry for that Python, in build/arm/wheel, and installs it

`QEMU_CPU` chooses the processor that build/arm/venv/bin/python runs on.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from installed_torch import DEFAULT as TORCH

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "arm"
SYSTEM, VENV = WORK / "system", WORK / "venv"
PYTHON = VENV / "bin" / "python"
TOOLS = {
    "aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu",
    "qemu-aarch64": "qemu-user",
    "llvm-mca-19": "llvm-19",
}
# The newest processor, less what Tarry does not use and QEMU is slow at.
DEFAULT_CPU = "max,sve=off,pauth=off"
# A Neoverse N1, as Linux would describe it.
MIDR = "0x00000000414fd0c1"
CPUINFO = """processor\t: {}
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0c
CPU revision\t: 1

"""


def run(*command: object, **environment: str) -> None:
    subprocess.run(list(map(str, command)), env={**os.environ, **environment}, check=True)


def write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def install_tools() -> None:
    if missing := [package for program, package in TOOLS.items() if not shutil.which(program)]:
        if not shutil.which("apt-get"):
            sys.exit(f"Testing for Arm needs these on the path: {', '.join(TOOLS)}")
        apt = [*["sudo"] * (os.geteuid() != 0), "apt-get", "-qq"]
        run(*apt, "update")
        run(*apt, "install", "-y", "--no-install-recommends", *missing)


def unpack_system() -> None:
    """The distribution's arm64 packages go into a folder, and are not installed."""
    state = WORK / "apt"
    write(state / "status", "")
    for folder in "lists", "archives":
        (state / folder / "partial").mkdir(parents=True, exist_ok=True)
    settings = ["APT::Architecture=arm64", "APT::Architectures=arm64", f"Dir::Cache={state}"]
    settings += [f"Dir::State={state}", f"Dir::State::status={state / 'status'}"]
    apt = ["apt-get", "-qq", *(f"--option={each}" for each in settings)]
    run(*apt, "update")
    packages = "python3", "libpython3-dev", "libstdc++6"
    run(*apt, "install", "-y", "--download-only", "--no-install-recommends", *packages)
    for package in state.glob("archives/*.deb"):
        run("dpkg-deb", "--extract", package, SYSTEM)
    shutil.rmtree(state)
    # QEMU looks here first for any file. PyTorch crashes if it finds an x86's versions of these.
    write(SYSTEM / "proc/cpuinfo", "".join(map(CPUINFO.format, range(os.cpu_count() or 1))))
    write(SYSTEM / "sys/devices/system/cpu/cpu0/regs/identification/midr_el1", MIDR + "\n")


def install(*arguments: object) -> None:
    """With this machine's pip, which is much quicker than an emulated one."""
    (site,) = VENV.glob("lib/python*/site-packages")
    platforms = ["linux", "manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 37))]
    run(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", "--upgrade"),
        "--no-warn-conflicts",
        *("--target", site, "--python-version", site.parent.name.removeprefix("python")),
        *(f"--platform={each}_aarch64" for each in platforms),
        *arguments,
    )


def make_python() -> None:
    for folder in SYSTEM, VENV:
        shutil.rmtree(folder, ignore_errors=True)
    unpack_system()
    real = (SYSTEM / "usr/bin/python3").resolve()
    write(VENV / "pyvenv.cfg", f"home = {real.parent}\n")
    (VENV / "lib" / real.name / "site-packages").mkdir(parents=True)
    # Python takes this script for its own program, so its child processes are emulated too.
    system, program = shlex.quote(str(SYSTEM)), shlex.quote(str(real))
    emulator = f'qemu-aarch64 -cpu "${{QEMU_CPU:-{DEFAULT_CPU}}}" -L {system} -0 "$0"'
    write(PYTHON, f'#!/bin/sh\nexec {emulator} {program} "$@"\n')
    PYTHON.chmod(0o755)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    install(
        *(f"torch=={TORCH}", "llvmlite>=0.50,<0.51", "numpy"),
        "pip",
        *(each for each in extras["dev"] if each.startswith(("expecttest", "peft", "pytest"))),
        *project["build-system"]["requires"],
        *extras["examples"],
    )


def build_tarry() -> Path:
    """Only pip is emulated. CMake and the compiler are this machine's."""
    shutil.rmtree(folder := WORK / "wheel", ignore_errors=True)
    run(
        *(PYTHON, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"),
        *("--config-settings", f"build-dir={WORK / 'extension'}", "--wheel-dir", folder, ROOT),
        CMAKE_TOOLCHAIN_FILE=str(ROOT / "cmake/aarch64-linux-gnu.cmake"),
        CXXFLAGS=f"-idirafter {shlex.quote(str(SYSTEM / 'usr/include'))}",
        TARRY_PIN_TORCH="1",
    )
    (wheel,) = folder.iterdir()
    return wheel


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["tools"]:
            install_tools()
        case ["python"]:
            make_python()
        case ["tarry"]:
            install("--no-deps", build_tarry())
        case _:
            sys.exit(__doc__)
