"""What this machine can do at most: each instruction that products use, and reading memory."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import tarry
from _tarry import engine

TARGET = engine.target()
IS_ARM = TARGET.triple.startswith("aarch64")
CHAINS, STEPS = 24 if IS_ARM else 12, 2_000_000


def _best_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


class Instruction(NamedTuple):
    name: str
    assembly: str  # adds products of $2 with itself to $0, and may overwrite $1
    products: int  # in each 32-bit lane
    feature: str | None = None


VNNI = "avx512vnni" if TARGET.vector_bytes == 64 else "avxvnni"
X86 = [
    Instruction("float32, vfmadd", "vfmadd231ps $2, $2, $0", 1),
    Instruction("bfloat16, vdpbf16ps", "vdpbf16ps $2, $2, $0", 2, "avx512bf16"),
    Instruction("int8, vpdpbusd", "VEX vpdpbusd $2, $2, $0", 4, VNNI),
    Instruction("int8, vpmaddwd", "vpmaddwd $2, $2, $1; vpaddd $1, $0, $0", 2),
    Instruction(
        "int4, vpmaddubsw", "vpmaddubsw $2, $2, $1; vpmaddwd $2, $1, $1; vpaddd $1, $0, $0", 4
    ),
]
ARM = [
    Instruction("float32, fmla", "fmla $0.4s, $2.4s, $2.4s", 1),
    Instruction("bfloat16, bfmmla", "bfmmla $0.4s, $2.8h, $2.8h", 4, "bf16"),
    Instruction("bfloat16, bfdot", "bfdot $0.4s, $2.8h, $2.8h", 2, "bf16"),
    Instruction("int8, smmla", "smmla $0.4s, $2.16b, $2.16b", 8, "i8mm"),
    Instruction("int8, sdot", "sdot $0.4s, $2.16b, $2.16b", 4, "dotprod"),
    Instruction("int8, smlal", "smlal $0.4s, $2.4h, $2.4h", 1),
]
INSTRUCTIONS = ARM if IS_ARM else X86


def peak_flops(instruction: Instruction = INSTRUCTIONS[0]) -> float:
    """Of independent sums in registers, on every thread. On x86 it needs AVX2."""
    compiler = engine.load_compiler()
    lanes = TARGET.vector_bytes // 4
    v, chains = f"<{lanes} x float>", range(CHAINS)
    text = instruction.assembly.replace("VEX", "" if lanes == 16 else "$(vex$)")
    registers = "=w,=&w,w,0" if IS_ARM else "=v,=&v,v,0"
    add = f'call {{{v}, {v}}} asm sideeffect "{text}", "{registers}"'
    lines = ["define void @spin(ptr %p) {", "start:"]
    lines += [f"%x{i} = load volatile {v}, ptr %p, align 4" for i in range(CHAINS + 1)]
    lines += ["br label %loop", "loop:", "%n = phi i64 [0, %start], [%m, %loop]"]
    lines += [f"%a{i} = phi {v} [%x{i}, %start], [%b{i}, %loop]" for i in chains]
    lines += [f"%r{i} = {add}({v} %x{CHAINS}, {v} %a{i})" for i in chains]
    lines += [f"%b{i} = extractvalue {{{v}, {v}}} %r{i}, 0" for i in chains]
    lines += ["%m = add i64 %n, 1", f"%more = icmp ne i64 %m, {STEPS}"]
    lines += ["br i1 %more, label %loop, label %end", "end:", "ret void", "}"]
    llvm.initialize_native_asmparser()
    library = compiler.load([compiler.compile("\n".join(lines))], ["spin"])
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["spin"])
    zeros = torch.zeros(torch.get_num_threads(), 64)
    addresses = [row.data_ptr() for row in zeros]
    with ThreadPoolExecutor(len(zeros)) as pool:
        seconds = _best_seconds(lambda: list(pool.map(spin, addresses)), 100)
    return 2 * instruction.products * lanes * CHAINS * STEPS * len(zeros) / seconds


def peak_bandwidth() -> float:
    """In bytes a second, reading an array that no cache holds, in whichever way is quicker."""
    x = torch.ones(1 << 14, 1 << 13)
    matrix, vector = x.to(tarry.device()), torch.ones(1 << 13).to(tarry.device())
    ways = x.sum, lambda: (matrix @ vector).cpu()
    return x.nbytes / min(_best_seconds(way, 20) for way in ways)


class Work(TorchDispatchMode):
    """Collects each product's arithmetic, done directly, and its largest operand's size."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.products: list[tuple[int, int]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if count := flop_registry.get(op.overloadpacket):
            size = max(x.untyped_storage().nbytes() for x in args if isinstance(x, torch.Tensor))
            self.products.append((count(*args, **kwargs or {}, out_val=result), size))
        return result

    def seconds(self, flops: float, bandwidth: float) -> float:
        return sum(max(count / flops, size / bandwidth) for count, size in self.products)


if __name__ == "__main__":
    for each in INSTRUCTIONS:
        if each.feature in (None, *TARGET.features):
            print(f"{each.name}: {peak_flops(each) / 1e9:.0f} G operations a second")
    print(f"reading memory: {peak_bandwidth() / 1e9:.0f} GB a second")
