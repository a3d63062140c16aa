"""Turns LLVM IR into loaded machine code. The IR comes vectorised, so little optimising is left.

The extension calls this module one call at a time, on a thread where no signal handler runs.
"""

import ctypes
import itertools
import platform
import re
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch

# For testing narrower vectors than the host's.
_X86_LEVELS = {"x86-64-v2": 16, "x86-64-v3": 32, "x86-64-v4": 64}
_SLEEF = re.compile(rb"Sleef_\w+_u10")
# A linker keeps 9 KB of each library that it has unloaded, until it goes itself with the last of
# them. A new one takes 120 KB and a millisecond, so each serves a batch.
_LIBRARIES_PER_LINKER = 64


def _host_vector_bytes(features: dict[str, bool]) -> int:
    if all(features.get(f"avx512{part}") for part in ("f", "bw", "dq", "vl")):
        return 64
    return 32 if features.get("avx2") else 16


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
        # llvmlite never frees a pass manager, so there is only one.
        self._passes = llvm.create_new_module_pass_manager()
        self._passes.add_sroa_pass()
        self._passes.add_instruction_combine_pass()
        self._passes.add_simplify_cfg_pass()
        self._linker: Any = None
        self._library_numbers = itertools.count()
        # PyTorch carries SLEEF, which eager's own kernels use.
        self._torch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        self.has_sleef = hasattr(self._torch, f"Sleef_expd{self.vector_bytes // 8}_u10")

    def optimise(self, text: str) -> Any:
        # A context keeps every type and constant that it has seen.
        module = llvm.parse_assembly(text, llvm.create_context())
        module.triple = self._machine.triple
        module.data_layout = str(self._machine.target_data)
        module.verify()
        # A run leaves dangling callbacks in its builder, which therefore cannot be reused.
        builder = llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options())
        self._passes.run(module, builder)
        return module

    def compile(self, text: str) -> bytes:
        """Return an object file."""
        image: bytes = self._machine.emit_object(self.optimise(text))
        return image

    def load(self, images: list[bytes], names: list[str]) -> Any:
        """Return a mapping from `names` to addresses, which keeps the code loaded."""
        library = llvm.JITLibraryBuilder().add_current_process()
        for image in images:
            library.add_object_img(image)
        for symbol in {name.decode() for image in images for name in _SLEEF.findall(image)}:
            library.import_symbol(symbol, ctypes.cast(self._torch[symbol], ctypes.c_void_p).value)
        for name in names:
            library.export_symbol(name)
        number = next(self._library_numbers)
        if number % _LIBRARIES_PER_LINKER == 0:
            self._linker = llvm.create_lljit_compiler(use_jit_link=True)
        return library.link(self._linker, f"tarry{number}")
