"""Puts torch_xla on the path of these tests and their children, and of no others."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

_ROOT = Path(__file__).resolve().parents[2]
_FOLDERS = [str(_ROOT / "compat"), str(_ROOT / "tests" / "python")]
_CACHE = tempfile.TemporaryDirectory(prefix="tarry-tests-")
sys.path += _FOLDERS
os.environ.update(
    PYTHONPATH=os.pathsep.join(_FOLDERS), TARRY_CACHE_DIR=_CACHE.name, PJRT_DEVICE="CPU"
)

import torch  # noqa: E402

import torch_xla  # noqa: E402


@pytest.fixture(autouse=True)
def clean_device():
    torch.manual_seed(0)
    torch_xla.debug.metrics.clear_all()
    yield
    torch_xla.sync(wait=True)
