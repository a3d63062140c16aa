"""Models are compiled here for Arm, run under QEMU, and compared with this machine's results."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from architectures import RECIPES, at_precision, bert, llama, resnet
from compiled_models import Call, exported, from_numpy, outputs_of, to_numpy
from emulator import PROCESSORS, emulate
from support import run_python
from torch import nn

import tarry_runtime

PRECISIONS = ["float32", "bfloat16", "float16", *RECIPES, "bfloat16, int4 weights"]
# No processor of QEMU's has bfloat16 without the matrix instructions.
TARGETS = {target: name for name, target in PROCESSORS.items()} | {"aarch64+bf16": "max"}


def outputs_on(processor, file, *inputs):
    paths = [file.with_name(f"input{i}.npy") for i in range(len(inputs))]
    for path, x in zip(paths, inputs, strict=True):
        np.save(path, to_numpy(x))
    emulate(processor, "tarry-run", file, *paths, "--seed", 1, "-o", folder := file.parent / "out")
    count = len([*folder.iterdir()])
    return [from_numpy(np.load(folder / f"{i}.npy")) for i in range(count)]


@torch.no_grad()
def check(folder, architecture, precision, targets, sizes):
    """Arm's results may differ from this machine's by about as much as those do from float32's."""
    torch.manual_seed(0)
    original, inputs, dynamic = architecture()
    module = at_precision(original.eval(), precision)
    examples = inputs(*sizes[0])
    program = exported(module, *examples, dynamic=dynamic if len(sizes) > 1 else None)
    for target in "native", *targets:
        program.compile(folder / target, target)
    here = tarry_runtime.Model(folder / "native")
    for size in sizes:
        given = inputs(*size)
        (want,), exact = outputs_of(here, *given), original(*given)
        for target in targets:
            (got,) = outputs_on(TARGETS[target], folder / target, *given)
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            allowed = 2 * (want - exact).norm() + 1e-5 * exact.norm()
            assert (got.float() - want).norm() <= allowed, (target, size)


@pytest.mark.parametrize(
    "architecture,precision,target",
    [
        (resnet, "float32", "aarch64"),
        (bert, "int8", "aarch64+dotprod"),
        (llama, "bfloat16, int4", "aarch64+i8mm"),
    ],
)
def test_a_model_on_each_processor(tmp_path, architecture, precision, target):
    check(tmp_path, architecture, precision, [target], [(2, 7)])


@pytest.mark.sweep
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("architecture", [bert, resnet, llama])
def test_each_model_at_each_precision(tmp_path, architecture, precision):
    check(tmp_path, architecture, precision, TARGETS, [(2, 7), (1, 1), (3, 1), (4, 35)])


def test_each_processor_picks_its_target(tmp_path):
    exported(nn.ReLU(), torch.ones(3)).save(tmp_path / "bundle")
    command = ["-m", "tarry", "compile", tmp_path / "bundle", "-o", file := tmp_path / "model"]
    run = run_python(*command, "--target", "x86-64-v3", " ARM64", "aarch64 + dotprod,aarch64+I8MM")
    assert run.returncode == 0, run.stderr
    for processor, target in PROCESSORS.items():
        assert f"target: {target}\n" in emulate(processor, "tarry-run", file, "--describe")
    exported(nn.ReLU(), torch.ones(3)).compile(file, "x86-64-v3, aarch64+i8mm")
    refusal = emulate("neoverse-n1", "tarry-run", file, "--describe", status=1)
    assert "cannot run. Compile it with --target aarch64+dotprod" in refusal


def test_loops_give_the_same_bits_and_can_call_the_c_library(tmp_path):
    def forward(_, x, y):
        exact = (
            x.exp(),
            x.log(),
            x.tanh(),
            x.erf(),
            x.sin(),
            x % y,
            x.half(),
            x.bfloat16(),
            x * y + x,
        )
        others = (
            x.sort(-1).values,
            x.cumsum(-1),
            torch.rand_like(x),
            torch.randn_like(x),
            x.argmax(0),
        )
        return *exact, *others, x.atan2(y), x.double().exp(), F.softplus(x), x.sum(-1)

    x, y = torch.randn(2, 9, 37) * 10
    x[0, :4] = torch.tensor([torch.nan, -torch.inf, 1e-42, 1e20])
    program = exported(Call(forward), x, y)
    program.compile(file := tmp_path / "model", "native, aarch64")
    want = outputs_of(tarry_runtime.Model(file).instance(seed=1), x, y)
    got = outputs_on("cortex-a72", file, x, y)
    torch.testing.assert_close(got[:-4], want[:-4], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(got[-4:], want[-4:], rtol=1e-5, atol=1e-5, equal_nan=True)
