"""XLA's CUDA plugin over the stand-in driver. Those not marked `sweep` are the quick sample."""

import os
import re
import subprocess
import sys

import pytest
import stand_in
import torch

COUNTED, PROGRAMS = stand_in.HERE / "counted.py", stand_in.HERE.parent / "programs.py"


@pytest.fixture
def passes(tmp_path):
    def run(*arguments, **environment):
        cache = {"TARRY_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": "1"}
        environment = os.environ | stand_in.environment() | cache | environment
        options = {"capture_output": True, "text": True, "timeout": 600}
        ended = subprocess.run([sys.executable, *arguments], env=environment, **options)
        assert ended.returncode == 0, ended.stderr
        return ended

    return run


def test_few_launches_and_fused_attention(passes):
    passes(COUNTED, "kernels")


def test_a_batch_that_does_not_fit_loses_nothing(passes):
    passes(PROGRAMS, "too_large_a_batch", "none", STAND_IN_MB="2000")


@pytest.mark.patches("ddp_agrees_on_the_host")
@pytest.mark.parametrize(
    "parallel", ["ddp", *(pytest.param(each, marks=pytest.mark.sweep) for each in ("fsdp", "mesh"))]
)
def test_a_step_of_two_ranks_is_one_program_that_stays_on_the_cards(parallel, passes, tmp_path):
    dump = f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text"
    flags = f"{stand_in.environment()['XLA_FLAGS']} {dump}"
    ended = passes(COUNTED, "train", parallel, STAND_IN_CARDS="2", XLA_FLAGS=flags)
    assert "stale model export" not in ended.stderr
    step = max((each.read_text() for each in tmp_path.glob("*after_optimizations.txt")), key=len)
    during_collectives = re.findall(r"-start\(.*?-done\(", step.partition("ENTRY")[2], re.DOTALL)
    assert any(" fusion(" in each or " custom-call(" in each for each in during_collectives)


@pytest.mark.sweep
def test_another_cudnn_misses_the_cache(passes):
    compiles = [
        passes(COUNTED, "compiles", STAND_IN_CUDNN=version).stdout.split()[0]
        for version in ("91900", "91900", "92000")
    ]
    assert compiles == ["1", "0", "1"]


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of PyTorch")
def test_a_cuda_program_works_until_it_asks_for_the_device(passes):
    passes(PROGRAMS, "beside_cuda", "none", PJRT_DEVICE="")
