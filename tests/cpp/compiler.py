"""Compiles LLVM IR for the C++ tests, which link no LLVM. It talks to jit.cpp, a line at a time.

    compiler.py LINKER

Each request names a file of IR and describes a target, and gets a shared library beside that file.
Under an emulator, the tests are for another architecture than this program is.
"""

import functools
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

jit = runpy.run_path(str(Path(__file__).parents[2] / "python/_tarry/jit.py"))


@functools.cache
def compiler_for(triple, cpu, tuning, features):
    target = SimpleNamespace(triple=triple, cpu=cpu, tuning=tuning, features=features.split())
    return jit["Compiler"](target, tunes_for_host=True)


for request in sys.stdin:
    path, *target = request.rstrip("\n").split("\t")
    Path(f"{path}.o").write_bytes(compiler_for(*target).compile(Path(path).read_text()))
    subprocess.run([sys.argv[1], "-shared", "-o", f"{path}.so", f"{path}.o"], check=True)
    print("done", flush=True)
