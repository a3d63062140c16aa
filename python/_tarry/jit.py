"""Turns LLVM IR into loaded machine code. The IR comes vectorised, so little optimising is left."""

import contextlib
import ctypes
import itertools
import platform
import re
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch

from _tarry.torch_internals.frames import hidden_from_dynamo

# For testing narrower vectors than the host's.
_X86_LEVELS = {"x86-64-v2": 16, "x86-64-v3": 32, "x86-64-v4": 64}
_SLEEF = re.compile(rb"Sleef_\w+_u10")


def _host_vector_bytes(features: dict[str, bool]) -> int:
    if all(features.get(f"avx512{part}") for part in ("f", "bw", "dq", "vl")):
        return 64
    return 32 if features.get("avx2") else 16


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C back, since it would be lost if it came in one of llvmlite's many finalizers."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


class Compiler:
    def __init__(self, level: str | None = None) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features()
        self.vector_bytes = _host_vector_bytes(features)
        cpu, flags = llvm.get_host_cpu_name(), features.flatten()
        if level:
            if platform.machine() != "x86_64" or _X86_LEVELS.get(level, 128) > self.vector_bytes:
                raise ValueError(f"This processor cannot run code for {level!r}")
            cpu, flags, self.vector_bytes = level, "", _X86_LEVELS[level]
        self.multiplies_bfloat16 = "+avx512bf16" in flags or "+bf16" in flags
        few_registers = platform.machine() == "x86_64" and self.vector_bytes < 64
        self.vector_registers = 16 if few_registers else 32
        if self.vector_bytes == 16:
            # Without instructions for float16, LLVM calls the compiler's run-time library.
            ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL)

        target = llvm.Target.from_triple(llvm.get_process_triple())
        self._machine = target.create_target_machine(
            cpu, flags, opt=2, reloc="pic", codemodel="small"
        )
        self.identity = f"LLVM {llvm.llvm_version_info} {target.triple} {cpu} {flags}"
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        self._names = (f"tarry{n}" for n in itertools.count())
        # PyTorch carries SLEEF, which eager's own kernels use.
        self._torch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        self.has_sleef = hasattr(self._torch, f"Sleef_expd{self.vector_bytes // 8}_u10")

    def optimise(self, text: str) -> Any:
        module = llvm.parse_assembly(text)
        module.triple = self._machine.triple
        module.data_layout = str(self._machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(
            module, llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options())
        )
        return module

    @hidden_from_dynamo
    def compile(self, text: str) -> bytes:
        """Return an object file."""
        with _interrupts_deferred():
            image: bytes = self._machine.emit_object(self.optimise(text))
        return image

    @hidden_from_dynamo
    def load(self, images: list[bytes], names: list[str]) -> Any:
        """Return a mapping from `names` to addresses, which keeps the code loaded."""
        library = llvm.JITLibraryBuilder().add_current_process()
        for image in images:
            library.add_object_img(image)
        for symbol in {name.decode() for image in images for name in _SLEEF.findall(image)}:
            library.import_symbol(symbol, ctypes.cast(self._torch[symbol], ctypes.c_void_p).value)
        for name in names:
            library.export_symbol(name)
        with _interrupts_deferred():
            return library.link(self._jit, next(self._names))
