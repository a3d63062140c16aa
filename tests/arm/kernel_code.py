"""The micro-kernels' code for Arm, and what llvm-mca's models of three cores make of it.

As a script, it prints the table of docs/arm.md.
"""

import functools
import json
import re
import subprocess
from collections import Counter, defaultdict
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from _tarry.jit import Compiler
from _tarry.native import C

BUILD = Path(__file__).resolve().parents[2] / "build" / "extension"
TARGETS = {each.name: each for each in reversed(C.targets()) if each.name.startswith("aarch64")}
# Each core, with the targets that it runs.
CORES = {
    "neoverse-n1": ["aarch64", "aarch64+dotprod"],
    "neoverse-v1": [*TARGETS],
    "neoverse-v2": [*TARGETS],
}
MULTIPLY = re.compile(r"(fmla|bfdot|bfmmla|sdot|smmla|smlal2?)\t")
ITERATIONS = 100


class Function(NamedTuple):
    kernel: str
    scales_groups: bool
    addressing: str
    rows: int
    vectors: int
    is_whole_tile: bool
    lines: tuple[str, ...]

    def __repr__(self):
        groups = ", groups" * self.scales_groups
        return f"{self.kernel} {self.rows}x{self.vectors} ({self.addressing}{groups})"

    def inner_loop(self):
        """The shortest loop with the most multiplications. It includes one turn of any loop within
        it, which is how often the loop that prefetches usually runs."""
        starts, loops = {}, []
        for i, line in enumerate(self.lines):
            if line.endswith(":"):
                starts[line[:-1]] = i
            elif (label := line.split()[-1]) in starts:
                loops.append(self.lines[starts[label] : i + 1])
        multiplying = [loop for loop in loops if multiplies(loop)]
        innermost = [
            loop
            for loop in multiplying
            if not any(other[0] in loop[1:] and len(other) < len(loop) for other in multiplying)
        ]
        return max(innermost, key=lambda loop: (len(multiplies(loop)), -len(loop)))


def multiplies(lines):
    return [line for line in lines if MULTIPLY.match(line)]


@functools.cache
def functions(target):
    """Those of the rows that the target has and the one before it lacks."""
    earlier = [*TARGETS][: [*TARGETS].index(target)]
    known = {function.kernel for each in earlier for function in functions(each)}
    text = subprocess.check_output([BUILD / "tests/arm/print_kernels", target], text=True)
    compiler, found = Compiler(TARGETS[target]), []
    for module in text.split(";; ")[1:]:
        title, _, code = module.partition("\n")
        kernel, mr, nr_vectors, scales_groups = title.split()
        if kernel in known:
            continue
        assembly = compiler.machine.emit_assembly(compiler.optimise(code))
        shapes = re.findall(r"(?ms)^\w+_(\d+)x(\d+)_(\d)_\w+:$(.*?)^\.Lfunc_end", assembly)
        for rows, vectors, addressing, body in shapes:
            lines = [line.strip() for line in body.splitlines()]
            found.append(
                Function(
                    kernel,
                    scales_groups == "1",
                    ("contiguous", "strided", "indexed")[int(addressing)],
                    int(rows),
                    int(vectors),
                    (rows, vectors) == (mr, nr_vectors),
                    tuple(line for line in lines if re.match(r"[a-z]|\.LBB", line)),
                )
            )
    return found


def simulate(lines, core):
    """The cycles of one iteration, and for how many of those each of the core's pipes is busy."""
    command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
    output = subprocess.check_output([*command, "-json"], input="\n".join(lines), text=True)
    (report,) = json.loads(output)["CodeRegions"]
    totals = len(report["Instructions"])
    busy = Counter(
        {
            entry["ResourceIndex"]: entry["ResourceUsage"]
            for entry in report["ResourcePressureView"]["ResourcePressureInfo"]
            if entry["InstructionIndex"] == totals
        }
    )
    return report["SummaryView"]["TotalCycles"] / ITERATIONS, busy


class Use(NamedTuple):
    """Shares of the time of the pipes that can do a kernel's multiplications."""

    busy: float
    multiplying: float


def use_of_pipes(function, core):
    loop = function.inner_loop()
    cycles, busy = simulate(loop, core)
    _, multiplying = simulate(multiplies(loop), core)
    slots = cycles * len(multiplying)
    return Use(sum(busy[pipe] for pipe in multiplying) / slots, multiplying.total() / slots)


def whole_tiles(core):
    return [each for target in CORES[core] for each in functions(target) if each.is_whole_tile]


def table():
    """A cell has the least figures of the kernel's forms."""
    cells = defaultdict(dict)
    for core in CORES:
        for kernel, forms in groupby(whole_tiles(core), lambda each: each.kernel):
            forms = list(forms)
            busy, multiplying = map(min, zip(*(use_of_pipes(x, core) for x in forms), strict=True))
            cells[kernel, forms[0].rows][core] = f"{100 * busy:.1f} ({100 * multiplying:.1f})"
    lines = ["| Kernel | Rows | N1 | V1 | V2 |", "|---|---|---|---|---|"]
    for (kernel, height), row in cells.items():
        lines.append(f"| `{kernel}` | {height} | {' | '.join(row.get(x, '') for x in CORES)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
