"""Builds a manylinux wheel for this Python and its PyTorch, and tries it out.

    wheels.py           for glibc 2.28. It needs micromamba, for conda-forge's compiler and sysroot.
    wheels.py aarch64   for Arm on an x86 machine, with the compiler and the Python of arm.py

The wheel goes to dist/torch-RELEASE.
"""

import os
import platform
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import arm
from arm import run

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "wheels"
# These come with PyTorch, whose own OpenMP threads the engine must share.
PYTORCHS = ("libc10.so", "libtorch*.so", "libgomp*")
COMPILE_AND_RUN = """
import sys, tarry, tarry_runtime, torch
layer, x = torch.nn.Linear(512, 512), torch.randn(64, 512)
tarry.export(torch.export.export(layer, (x,))).compile(sys.argv[1])
(y,) = tarry_runtime.Model(sys.argv[1])(x.numpy())
torch.testing.assert_close(torch.from_numpy(y), layer(x))
"""


def conda(name: str, *packages: str) -> Path:
    if not (folder := WORK / name).is_dir():
        run("micromamba", "create", "-q", "-y", "-p", folder, "-c", "conda-forge", *packages)
    return folder


def build() -> Path:
    subdir = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[platform.machine()]
    tools = conda("compiler", f"gxx_{subdir}=12", f"sysroot_{subdir}=2.28")
    (compiler,) = tools.glob("bin/*-conda-linux-gnu-g++")
    # What the platform's libraries lack, of C++20 and of float16, is linked in from the compiler's.
    oldest = conda("runtime", "libstdcxx-ng=8.5.0") / "lib" / "libstdc++.so.6"
    newest = subprocess.check_output([compiler, "-print-file-name=libstdc++.a"], text=True).strip()
    libraries = f"{oldest} {newest} -lgcc -Wl,--exclude-libs,libstdc++.a"
    shutil.rmtree(raw := WORK / "raw", ignore_errors=True)
    run(
        *(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"),
        *("--config-settings", f"build-dir={WORK / 'extension'}", "--wheel-dir", raw),
        *("--config-settings", f"cmake.define.CMAKE_CXX_STANDARD_LIBRARIES={libraries}", ROOT),
        CXX=str(compiler),
        TARRY_PIN_TORCH="1",
    )
    (wheel,) = raw.iterdir()
    return wheel


def without_rpaths(wheel: Path) -> Path:
    """conda's compiler names its own folder in each binary, and a user's loader would search it."""
    shutil.rmtree(unpacked := WORK / "unpacked", ignore_errors=True)
    run(sys.executable, "-m", "wheel", "unpack", wheel, "--dest", unpacked)
    (folder,) = unpacked.iterdir()
    run("patchelf", "--remove-rpath", *folder.rglob("*.so"), *folder.glob("*.data/scripts/*"))
    run(sys.executable, "-m", "wheel", "pack", folder, "--dest-dir", wheel.parent)
    return wheel


def audited(wheel: Path, tag: str, **environment: str) -> Path:
    folder = ROOT / "dist" / f"torch-{metadata.version('torch').partition('+')[0]}"
    excluded = [word for library in PYTORCHS for word in ("--exclude", library)]
    repair = [sys.executable, "-m", "auditwheel", "repair", "--plat", tag, "--only-plat", "--strip"]
    run(*repair, *excluded, "--wheel-dir", folder, wheel, **environment)
    return max(folder.glob("*.whl"), key=os.path.getmtime)


def try_out(wheel: Path) -> None:
    run(sys.executable, "-m", "venv", "--clear", folder := WORK / "user")
    python = folder / "bin" / "python"
    run(python, "-m", "pip", "install", "--quiet", "--only-binary=:all:", f"{wheel}[examples]")
    runtimes = "{line.split()[-1] for line in open('/proc/self/maps') if 'libgomp' in line}"
    run(python, "-c", f"import tarry; assert len({runtimes}) == 1, {runtimes}")
    # With no compiler on the path, and nothing compiled before.
    run(python, ROOT / "examples" / "train_bert.py", PATH="", TARRY_CACHE_DIR=os.devnull)
    run(python, "-c", COMPILE_AND_RUN, model := folder / "model.tarry", PATH="")
    run(folder / "bin" / "tarry-run", model, "--describe")
    shutil.rmtree(folder)


def for_this_machine() -> Path:
    wheel = audited(without_rpaths(build()), f"manylinux_2_28_{platform.machine()}")
    try_out(wheel)
    return wheel


def for_arm() -> Path:
    """auditwheel finds the tag that the cross compiler's libraries allow, and needs its `strip`."""
    path = f"/usr/aarch64-linux-gnu/bin:{os.environ['PATH']}"
    wheel = audited(arm.build_tarry(), "auto", PATH=path)
    arm.install("--no-deps", wheel)
    run(arm.PYTHON, "-c", COMPILE_AND_RUN, arm.WORK / "model.tarry")
    return wheel


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["aarch64"]):
        sys.exit(__doc__)
    print((for_arm() if sys.argv[1:] else for_this_machine()).relative_to(ROOT))
