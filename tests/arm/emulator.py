"""Runs the programs that `make test-arm` has built for aarch64, under QEMU."""

import subprocess
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build" / "arm" / "core"
# QEMU's processors, with the best target of each. The N1 has pages of 64 KiB, as some systems do.
PROCESSORS = {"cortex-a72": "aarch64", "neoverse-n1": "aarch64+dotprod", "max": "aarch64+i8mm"}


def emulate(processor, program, *arguments, status=0):
    """Return what it prints, on both streams."""
    pages = ["-p", "65536"] * (processor == "neoverse-n1")
    qemu = ["qemu-aarch64", "-cpu", processor, *pages, "-L", "/usr/aarch64-linux-gnu"]
    command = [*qemu, BUILD / program, *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    run = subprocess.run(command, timeout=900, **streams)
    assert run.returncode == status, run.stdout
    return run.stdout
