"""Code for other vector widths than the host's."""

import platform

import llvmlite.binding as llvm
import pytest
import torch
from support import run_python

from _tarry.jit import Compiler, can_run


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the levels are x86's")
@pytest.mark.parametrize("level,width", [("x86-64-v2", 16), ("x86-64-v3", 32)])
def test_narrower_vectors_give_the_same_results(level, width):
    if width >= Compiler().vector_bytes:
        pytest.skip("the other tests run at this width, or the host lacks it")
    tests = "float32 or halves or vector_math or test_matmuls or test_packed_weights or every_tier"
    run = run_python(
        "-m",
        "pytest",
        "-qx",
        "ops/test_ops.py",
        "engine/test_matmuls.py",
        "engine/test_packed_weights.py",
        "device/test_device.py",
        "-k",
        tests,
        _TARRY_CPU=level,
    )
    assert run.returncode == 0, run.stdout


def low_precision_kernels(compiler):
    return (
        compiler.vector_bytes,
        compiler.has_byte_dots,
        compiler.has_bfloat16_dots,
        compiler.has_amx,
    )


@pytest.mark.parametrize("level", ["v2", "v3", "v3+vnni", "v4", "v4+dots"])
def test_low_precision_with_other_instructions(level):
    level = f"x86-64-{level}"
    if not can_run(level) or low_precision_kernels(Compiler(level)) == low_precision_kernels(
        Compiler()
    ):
        pytest.skip("the other tests run with these, or the host lacks them")
    run = run_python("-m", "pytest", "-qx", "engine/test_low_precision.py", _TARRY_CPU=level)
    assert run.returncode == 0, run.stdout


def test_kernels_compile_for_neon(monkeypatch, empty_caches):
    modules, optimise = [], Compiler.optimise
    monkeypatch.setattr(
        Compiler, "optimise", lambda self, text: modules.append(text) or optimise(self, text)
    )
    x = torch.rand(9, 40, device="xla")
    (x.erf().sin().softmax(1).half().float() @ x.t()).argmax(0).cpu()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine(opt=2)
    assembly = "".join(machine.emit_assembly(llvm.parse_assembly(text)) for text in modules)
    assert "fmla\tv" in assembly
