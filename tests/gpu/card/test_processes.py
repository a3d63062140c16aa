"""Memory, NCCL, and CUDA's own tensors, each in a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no card")


def output_of(*arguments, **environment):
    command = [sys.executable, Path(__file__).parents[1] / "programs.py", *arguments]
    options = {"capture_output": True, "text": True, "timeout": 200}
    run = subprocess.run(command, env=os.environ | environment, **options)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_a_batch_that_does_not_fit_loses_nothing():
    output_of("too_large_a_batch", XLA_CLIENT_MEM_FRACTION="0.05")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "mesh"])
def test_two_ranks_over_nccl_have_eagers_losses(parallel):
    pairs = re.findall(
        r"loss (\S+) on 2 ranks, (\S+)", output_of("two_ranks_on_one_card", parallel)
    )
    assert len(pairs) == 4
    assert all(float(ours) == pytest.approx(float(eagers), abs=1e-3) for ours, eagers in pairs)


def test_a_cuda_program_works_until_it_asks_for_the_device():
    output_of("beside_cuda", PJRT_DEVICE="", TARRY_BACKEND="")
