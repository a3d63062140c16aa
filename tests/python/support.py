"""Helpers for comparing the device with eager PyTorch on the CPU."""

import gc
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import warm_python
from accuracy import assert_as_accurate, widened
from torch.utils._pytree import tree_leaves, tree_map_only

import tarry
from _tarry.native import C
from tarry import metrics

ON_XLA = os.environ.get("TARRY_BACKEND") == "pjrt"
ASYNCHRONOUS = ON_XLA or os.environ.get("TARRY_ASYNC") == "1"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs an x86 processor")
TIMEOUT = 900  # of another process, in seconds


def count(name):
    return metrics.counter_value(name) or 0


def clear_metrics():
    """A program that is still queued would be counted afterwards."""
    C.wait()
    metrics.clear()


def replays():
    return count("CaptureReplay")


def executions():
    C.wait()
    return (metrics.metric_data("ExecuteTime") or (0,))[0]


def bytes_in_use():
    """Earlier tests leave tensors in reference cycles, which Python would free at any moment."""
    gc.collect()
    C.wait()
    return torch.accelerator.memory_allocated()


def kernels_of(function):
    """The names of the steps that a call runs."""
    with torch.profiler.profile() as profile:
        function()
        tarry.sync(wait=True)
    prefix = "tarry::kernel "
    return [each.name.removeprefix(prefix) for each in profile.events() if prefix in each.name]


def line_of(function):
    return function.__code__.co_firstlineno


def unlowered():
    names = {name for name in metrics.counter_names() if name.startswith("aten::")}
    return names - {"aten::_local_scalar_dense"}


def twin(tensor, device):
    """A copy with the same strides and offset, on storage of its own."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    flat = tensor.detach().as_strided((size,), (1,), 0).to(device, copy=True)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def significant_strides(tensor):
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1 and tensor.numel()]


def assert_same(got, want, **tolerances):
    for ours, eagers in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if isinstance(eagers, torch.Tensor):
            ours, eagers = ours.detach().cpu(), eagers.detach()
        torch.testing.assert_close(ours, eagers, equal_nan=True, **tolerances)


def incoming_gradient(result, noise):
    """Odd eighths: none is zero, a half holds them, and their products with integers are exact."""
    quarters = (torch.randn(result.shape, generator=noise) * 4).floor()
    return (quarters / 4 + 1 / 8).to(result.device, result.dtype)


def run(function, arguments, device, grad):
    arguments = tree_map_only(torch.Tensor, lambda t: twin(t, device), arguments)
    inputs = [t for t in tree_leaves(arguments) if isinstance(t, torch.Tensor)]
    leaves = [t.requires_grad_() for t in inputs if grad and t.is_floating_point()]
    outputs = tree_leaves(function(*arguments))
    gradients = []
    if leaves and (smooth := [t for t in outputs if t.requires_grad]):
        noise = torch.Generator().manual_seed(1)
        seeds = [incoming_gradient(t, noise) for t in smooth]
        gradients = torch.autograd.grad(smooth, leaves, seeds, materialize_grads=True)
    return outputs, inputs, gradients


def run_on_both(function, arguments, grad, strides):
    want = run(function, arguments, "cpu", grad)
    got = run(function, arguments, "xla", grad)
    assert not strides or [*map(significant_strides, got[0])] == [
        *map(significant_strides, want[0])
    ]
    return got, want


def check(function, *arguments, grad=True, lowered=True, strides=True, **tolerances):
    """Compare results, their strides, the arguments afterwards, and gradients."""
    assert_same(*run_on_both(function, arguments, grad, strides), **tolerances)
    assert not lowered or not unlowered()


def check_accuracy(function, *arguments, grad=True, lowered=True, strides=True):
    """Like `check`, but each tensor must be about as near to float64's as eager's is."""
    got, want = run_on_both(function, arguments, grad, strides)
    wide = tree_map_only(torch.Tensor, lambda t: t.to(widened(t.dtype)), arguments)
    exact = run(function, wide, "cpu", grad)
    for tensors in zip(*map(tree_leaves, (got, want, exact)), strict=True):
        assert_as_accurate(*tensors)
    assert not lowered or not unlowered()


def run_python(*arguments, cwd=None, given=None, may_fork=True, **environment):
    """Run Python in a process of its own, by default in this folder.

    A fork has the frames of warm_python.py at the bottom of its stack.
    """
    arguments, cwd = [*map(str, arguments)], cwd or Path(__file__).parent
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    if may_fork and warm_python.can_run(arguments, environment):
        return warm_python.run(arguments, cwd, environment, given, TIMEOUT)
    options = {"capture_output": True, "text": True, "timeout": TIMEOUT}
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, input=given, **options
    )
