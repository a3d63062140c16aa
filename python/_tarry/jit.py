"""Turns LLVM IR into loaded machine code. The IR comes vectorised, so little optimising is left.

The extension calls this module one call at a time, on a thread where no signal handler runs.
"""

import ctypes
import functools
import itertools
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import llvmlite.binding as llvm

if TYPE_CHECKING:
    from _tarry.native import C

_SLEEF = re.compile(rb"Sleef_\w+_u10")
# A linker keeps 9 KB of each library that it has unloaded, until it goes itself with the last of
# them. A new one takes 120 KB and a millisecond, so each serves a batch.
_LIBRARIES_PER_LINKER = 64


class Compiler:
    """It compiles for any target, and can load the code if that target runs here."""

    def __init__(self, target: "C.Target", tunes_for_host: bool = False) -> None:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        self.target = target
        tuning = target.tuning or (tunes_for_host and llvm.get_host_cpu_name())
        self._tuning = f' "tune-cpu"="{tuning}"' if tuning else ""
        features = list(target.features)
        if target.triple.startswith("aarch64"):
            # To hide latencies that the processor hides anyway, LLVM would spill registers.
            features.append("disable-latency-sched-heuristic")
        flags = ",".join(f"+{each}" for each in features)
        self.machine = llvm.Target.from_triple(target.triple).create_target_machine(
            target.cpu, flags, opt=2, reloc="pic", codemodel="small"
        )
        self.identity = (
            f"LLVM {llvm.llvm_version_info} {target.triple} {target.cpu} {flags}{self._tuning}"
        )
        # Without instructions for float16, LLVM calls the compiler's run-time library.
        ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL)
        # llvmlite never frees a pass manager, so there is only one.
        self._passes = llvm.create_new_module_pass_manager()
        self._passes.add_sroa_pass()
        self._passes.add_instruction_combine_pass()
        self._passes.add_simplify_cfg_pass()
        self._linker: Any = None
        self._library_numbers = itertools.count()

    @functools.cached_property
    def _sleef(self) -> ctypes.CDLL:
        """PyTorch carries SLEEF, which eager's own kernels use."""
        import torch

        return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))

    def has_sleef(self, vector_bytes: int) -> bool:
        return hasattr(self._sleef, f"Sleef_expd{vector_bytes // 8}_u10")

    def optimise(self, text: str) -> Any:
        text = text.replace(") nounwind {\n", f") nounwind{self._tuning} {{\n")
        # A context keeps every type and constant that it has seen.
        module = llvm.parse_assembly(text, llvm.create_context())
        module.triple = self.machine.triple
        module.data_layout = str(self.machine.target_data)
        module.verify()
        # A run leaves dangling callbacks in its builder, which therefore cannot be reused.
        builder = llvm.create_pass_builder(self.machine, llvm.create_pipeline_tuning_options())
        self._passes.run(module, builder)
        return module

    def compile(self, text: str) -> bytes:
        """Return an object file."""
        image: bytes = self.machine.emit_object(self.optimise(text))
        return image

    def load(self, images: list[bytes], names: list[str]) -> Any:
        """Return a mapping from `names` to addresses, which keeps the code loaded."""
        library = llvm.JITLibraryBuilder().add_current_process()
        for image in images:
            library.add_object_img(image)
        for symbol in {name.decode() for image in images for name in _SLEEF.findall(image)}:
            library.import_symbol(symbol, ctypes.cast(self._sleef[symbol], ctypes.c_void_p).value)
        for name in names:
            library.export_symbol(name)
        number = next(self._library_numbers)
        if number % _LIBRARIES_PER_LINKER == 0:
            self._linker = llvm.create_lljit_compiler(use_jit_link=True)
        return library.link(self._linker, f"tarry{number}")
