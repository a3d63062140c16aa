"""Tests for a real GPU, which `tools/gpu_check.sh check` runs."""

import os

import pytest
import torch

os.environ.setdefault("PJRT_DEVICE", "CUDA")
os.environ["TARRY_BACKEND"] = "pjrt"

import tarry

# The oracle is the CPU, which has no TF32.
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def clean_device():
    torch.manual_seed(0)
    tarry.metrics.clear()
    yield
    tarry.sync(wait=True)
