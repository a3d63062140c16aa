"""The least time that this machine could take over a workload's products and convolutions."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from _tarry.jit import Compiler

CHAINS, STEPS = 12, 2_000_000


def _best_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_flops() -> float:
    """Of independent multiply-adds in registers, on every thread."""
    compiler = Compiler()
    lanes = compiler.vector_bytes // 4
    v, chains = f"<{lanes} x float>", range(CHAINS)
    fma = f"{v} @llvm.fmuladd.v{lanes}f32"
    lines = [f"declare {fma}({v}, {v}, {v})", "define void @spin(ptr %p) {", "start:"]
    lines += [f"%x{i} = load volatile {v}, ptr %p, align 4" for i in range(CHAINS + 1)]
    lines += ["br label %loop", "loop:", "%n = phi i64 [0, %start], [%m, %loop]"]
    lines += [f"%a{i} = phi {v} [%x{i}, %start], [%b{i}, %loop]" for i in chains]
    lines += [f"%b{i} = call {fma}({v} %x{CHAINS}, {v} %x{CHAINS}, {v} %a{i})" for i in chains]
    lines += ["%m = add i64 %n, 1", f"%more = icmp ne i64 %m, {STEPS}"]
    lines += ["br i1 %more, label %loop, label %end", "end:"]
    lines += [f"store volatile {v} %b{i}, ptr %p, align 4" for i in chains] + ["ret void", "}"]
    library = compiler.load([compiler.compile("\n".join(lines))], ["spin"])
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["spin"])
    zeros = torch.zeros(torch.get_num_threads(), 64)
    addresses = [row.data_ptr() for row in zeros]
    with ThreadPoolExecutor(len(zeros)) as pool:
        seconds = _best_seconds(lambda: list(pool.map(spin, addresses)), 200)
    return 2 * lanes * CHAINS * STEPS * len(zeros) / seconds


def peak_bandwidth() -> float:
    """In bytes a second, reading an array that no cache holds, in whichever way is quicker."""
    x = torch.ones(1 << 14, 1 << 13)
    matrix, vector = x.to("xla"), torch.ones(1 << 13).to("xla")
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
