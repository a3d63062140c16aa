"""What the code for Arm is like. These tests read it, and run none."""

import re

import pytest
import torch
import torch.nn.functional as F
from compiled_models import Call, exported
from kernel_code import CORES, TARGETS, functions, use_of_pipes, whole_tiles
from torch import nn

from _tarry import cache
from _tarry.jit import Compiler

# Their pipes also have to decode B.
DECODING = re.compile(r"fma_b?f16|fmla_int[48]|(sdot|smmla)_int4")


@pytest.mark.parametrize("target", TARGETS)
def test_no_micro_kernel_spills_a_register(target):
    """The stack is only for saving the caller's registers: d8 to d15, and x19 to x30."""
    saves = re.compile(r"(st|ld)[pr]\t((d([89]|1[0-5])|x(19|2\d|30)), )+\[sp")
    assert functions(target)
    for function in functions(target):
        on_stack = [line for line in function.lines if re.search(r"\[(sp|x29, #-)", line)]
        assert all(map(saves.match, on_stack)), function
        assert not set(on_stack) & set(function.inner_loop()), function


@pytest.mark.parametrize("core", CORES)
def test_inner_loops_keep_the_multiplying_pipes_busy(core):
    assert whole_tiles(core)
    for function in whole_tiles(core):
        use = use_of_pipes(function, core)
        share = use.busy if DECODING.fullmatch(function.kernel) else use.multiplying
        assert share >= 0.9, function


@pytest.mark.parametrize(
    "module,names",
    [
        (Call(lambda _, x: x.exp().log().tanh().erf() * 3), ["kernel"]),
        (Call(lambda _, x: F.layer_norm(x.softmax(-1), [32])), ["kernel"]),
        (Call(lambda _, x: F.scaled_dot_product_attention(x, x, x)), ["softmax_f32", "fma_f32"]),
        (nn.Conv2d(32, 32, 3), ["winograd", "fma_f32"]),
        (nn.Conv2d(32, 32, 3, groups=32), ["depthwise"]),
    ],
)
def test_loops_and_routines_are_vectorised(module, names, tmp_path, monkeypatch):
    listings, optimise = [], Compiler.optimise

    def listing(self, text):
        if self.target.name == "aarch64":
            listings.append(self.machine.emit_assembly(optimise(self, text)))
        return optimise(self, text)

    monkeypatch.setattr(Compiler, "optimise", listing)
    cache.use(tmp_path)
    exported(module, torch.ones(2, 32, 32, 32)).compile(tmp_path / "model", "aarch64")
    bodies = re.findall(r"(?ms)^(\w+):$(.*?)^\.Lfunc_end", "".join(listings))
    for wanted in names:
        code = "".join(body for name, body in bodies if name.startswith(wanted))
        assert re.search(r"\tfmla\tv\d+\.4s", code) and "\tbl\t" not in code, wanted
