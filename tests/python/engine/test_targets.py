"""Code for processors that have less than the host."""

import pytest
from support import run_python

from _tarry.native import C

HOST = C.host_target()
LESSER = {each.name: each for each in C.targets() if each.runs_here and each.name != HOST.name}


@pytest.mark.parametrize("level", ["x86-64-v2", "x86-64-v3"])
def test_narrower_vectors_give_the_same_results(level):
    if level not in LESSER or LESSER[level].vector_bytes == HOST.vector_bytes:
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


@pytest.mark.parametrize(
    "level",
    [
        pytest.param(name, marks=[pytest.mark.sweep] * (name in ("x86-64", "x86-64-v4+vnni")))
        for name in LESSER
    ],
)
def test_low_precision_with_other_instructions(level):
    run = run_python("-m", "pytest", "-qx", "engine/test_low_precision.py", _TARRY_CPU=level)
    assert run.returncode == 0, run.stdout
