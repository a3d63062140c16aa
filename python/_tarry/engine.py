"""Starts what compiling needs. Nothing here changes how PyTorch treats any other tensor."""

import threading
from typing import TYPE_CHECKING

from _tarry import cache, environment
from _tarry.folders import library_folders, package_folders
from _tarry.native import C
from _tarry.torch_internals import accelerator
from _tarry.torch_internals.frames import hidden_from_dynamo

if TYPE_CHECKING:
    from _tarry.jit import Compiler

_starting = threading.Lock()
_has_started = False


def target() -> C.Target:
    """Tests generate the code of processors that have less than this one."""
    if not (name := environment.text("_TARRY_CPU")):
        return C.host_target()
    for each in C.targets():
        if each.name == name.lower() and each.runs_here:
            return each
    raise ValueError(f"This processor cannot run code for {name!r}")


@hidden_from_dynamo
def load_compiler() -> "Compiler":
    # Programs that never compile do not pay for loading LLVM.
    from _tarry.jit import Compiler

    return Compiler(target(), tunes_for_host=True)


def jit_mode() -> C.JitMode:
    if (is_on := environment.switch(environment.text("TARRY_JIT"))) is not None:
        return C.JitMode.auto if is_on else C.JitMode.never
    name = environment.choice("TARRY_JIT", ("always", "auto", "never"), "auto")
    return C.JitMode.__members__[name]


@hidden_from_dynamo
def start() -> None:
    """Any thread may call this, any number of times."""
    global _has_started
    with _starting:
        if _has_started:
            return
        # Graphs are recorded on stand-ins that have the outside device's dispatch key.
        accelerator.check_that_the_slot_is_free()
        mode = jit_mode()
        cache.use_the_environments()
        C.start_engine(library_folders(), package_folders(), load_compiler)
        C.set_jit_mode(mode)
        _has_started = True
