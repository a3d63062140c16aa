"""Compiles LLVM IR for the C++ tests, which link no LLVM. It talks to jit.cpp, a line at a time.

It first lists each level of instructions that this processor runs, with its target. Each request
then names a level and a file of IR, and gets a shared library beside that file.
"""

import operator
import runpy
import subprocess
import sys
from pathlib import Path

jit = runpy.run_path(str(Path(__file__).parents[2] / "python/_tarry/jit.py"))
target_of = operator.attrgetter(
    "vector_bytes", "vector_registers", "is_x86", "has_byte_dots", "has_bfloat16_dots", "has_amx"
)

levels = filter(jit["can_run"], jit["_X86_LEVELS"])
compilers = {level: jit["Compiler"](level) for level in levels} | {"host": jit["Compiler"]()}
targets = {tuple(map(int, target_of(each))): name for name, each in compilers.items()}
print(len(targets), *(word for target, name in targets.items() for word in (name, *target)))
sys.stdout.flush()

for request in sys.stdin:
    level, path = request.rstrip("\n").split(" ", 1)
    Path(f"{path}.o").write_bytes(compilers[level].compile(Path(path).read_text()))
    subprocess.run(["cc", "-shared", "-o", f"{path}.so", f"{path}.o"], check=True)
    print("done", flush=True)
