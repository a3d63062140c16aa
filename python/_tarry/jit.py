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

_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl")
_DOTS = ("avx2", *_AVX512, "avx512vnni", "avx512bf16")
# What each target of src/compiled/targets.cpp asks of a processor. Tests also use them, for the
# code of processors that have less than the host.
_X86_LEVELS = {
    "x86-64-v2": (),
    "x86-64-v3": ("avx2",),
    "x86-64-v3+vnni": ("avx2", "avxvnni"),
    "x86-64-v4": ("avx2", *_AVX512),
    "x86-64-v4+vnni": ("avx2", *_AVX512, "avx512vnni"),
    "x86-64-v4+dots": _DOTS,
    "x86-64-v4+amx": (*_DOTS, "amx-tile", "amx-bf16", "amx-int8"),
}
# Linux's number for `arch_prctl`, and its arguments that ask for the use of AMX's registers.
_REQUEST_AMX = (158, 0x1023, 18)
_SLEEF = re.compile(rb"Sleef_\w+_u10")
# A linker keeps 9 KB of each library that it has unloaded, until it goes itself with the last of
# them. A new one takes 120 KB and a millisecond, so each serves a batch.
_LIBRARIES_PER_LINKER = 64


def host_features() -> set[str]:
    return {name for name, is_there in llvm.get_host_cpu_features().items() if is_there}


def _may_use_amx() -> bool:
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_AMX)) == 0)


def can_run(level: str) -> bool:
    is_known = platform.machine() == "x86_64" and level in _X86_LEVELS
    return is_known and host_features().issuperset(_X86_LEVELS[level])


class Compiler:
    """Code that `is_for_a_file` is never loaded here, so it may be for any processor."""

    def __init__(
        self, level: str | None = None, is_for_a_file: bool = False, tunes_for_host: bool = False
    ) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = host_features()
        cpu, flags = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        self._tuning = f' "tune-cpu"="{cpu}"' if tunes_for_host else ""
        if level:
            if not is_for_a_file and not can_run(level):
                raise ValueError(f"This processor cannot run code for {level!r}")
            features = set(_X86_LEVELS[level])
            cpu, flags = level.partition("+")[0], ",".join(f"+{each}" for each in sorted(features))
        is_wide = features.issuperset(_AVX512)
        self.is_x86 = platform.machine() == "x86_64"
        self.vector_bytes = 64 if is_wide else 32 if "avx2" in features else 16
        self.vector_registers = 16 if self.is_x86 and not is_wide else 32
        self.has_byte_dots = ("avx512vnni" if is_wide else "avxvnni") in features
        self.has_bfloat16_dots = is_wide and "avx512bf16" in features
        self.has_amx = (
            self.has_bfloat16_dots
            and features >= {"amx-bf16", "amx-int8"}
            and (is_for_a_file or _may_use_amx())
        )
        self.library_has_bfloat16 = "bf16" in features
        if self.vector_bytes == 16:
            # Without instructions for float16, LLVM calls the compiler's run-time library.
            ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL)

        target = llvm.Target.from_triple(llvm.get_process_triple())
        self._machine = target.create_target_machine(
            cpu, flags, opt=2, reloc="pic", codemodel="small"
        )
        self.identity = f"LLVM {llvm.llvm_version_info} {target.triple} {cpu} {flags}{self._tuning}"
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
        text = text.replace(") nounwind {\n", f") nounwind{self._tuning} {{\n")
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
