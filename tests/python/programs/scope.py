"""Runs a program's lines on one device, and collects what they read."""

import threading
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import tarry
from programs.doors import Doors
from programs.workers import Workers


class Read(NamedTuple):
    tensor: torch.Tensor
    # How far it may be from eager's, in roundings of its largest element.
    roundings: int


def integers(count, dtype, low, high, seed):
    drawn = np.random.default_rng(seed).integers(low, high, count, dtype=np.int32)
    return torch.from_numpy(drawn).to(dtype, copy=True)


def gradients(result, inputs, order=None):
    """`order` is that of the incoming gradient's dimensions in memory, from the outermost."""
    seed = torch.empty_permuted(result.shape, order or [*range(result.dim())], dtype=result.dtype)
    seed.copy_(integers(result.numel(), result.dtype, -1, 2, 0).view(result.shape))
    return torch.autograd.grad(result, inputs, seed.to(result.device), materialize_grads=True)


def gradient(function, x):
    x = x.detach().requires_grad_()
    return gradients(function(x), [x])[0]


def attempt(action):
    """Whether it works. Eager refuses some overlaps and indices, and the device must too."""
    try:
        action()
    except (RuntimeError, IndexError):
        return torch.tensor(False)
    return torch.tensor(True)


class Scope:
    """`compiler` is what captures functions: "tarry", "pytorch", or None for plain calls."""

    def __init__(self, device="cpu", compiler=None):
        self._device, self._team = device, torch.get_num_threads()
        self._reads_by_line, self._current = [], threading.local()
        self._workers = Workers()
        self.names = {
            "torch": torch,
            "F": F,
            "data": self._data,
            "read": self._read,
            "integers": integers,
            "upload": self._upload,
            "shard": self._shard,
            "gradient": gradient,
            "gradients": gradients,
            "attempt": attempt,
            "sync": tarry.sync if device == "xla" else lambda: None,
            "on": self._on,
            "retire": self._workers.retire,
        }
        self._doors = Doors(self.names, compiler)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self._workers.finish()
        finally:
            self._doors.close()
            # The names are in a cycle with this object, and would outlive the program.
            for name in [name for name, value in self.names.items() if torch.is_tensor(value)]:
                del self.names[name]
            if torch.get_num_threads() != self._team:
                torch.set_num_threads(self._team)

    def execute(self, line):
        self._prepare(line)()

    def reads(self):
        """In the order of their lines, whichever threads ran them."""
        return [read for reads in self._reads_by_line for read in reads]

    def _prepare(self, line):
        self._reads_by_line.append(reads := [])

        def run():
            self._current.reads = reads
            exec(line, self.names)

        return run

    def _on(self, thread, line, uses, changes):
        self._workers.submit(thread, self._prepare(line), uses.split(), changes.split())

    def _data(self, shape, dtype, low, high, seed, strides, offset, zeros=True, on_host=False):
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        flat = integers(offset + span, dtype, low, high if zeros else high - 1, seed)
        if not zeros:
            flat += flat >= 0
        return flat.to("cpu" if on_host else self._device).as_strided(shape, strides, offset)

    def _upload(self, values, dtype):
        return torch.as_tensor(values, dtype=dtype).to(self._device)

    def _shard(self, tensor, axes, devices, spec):
        if self._device == "xla":
            tarry.shard(tensor, tarry.Mesh(axes, devices), spec)

    def _read(self, *tensors, roundings=0):
        for tensor in tensors:
            self._current.reads.append(Read(tensor.detach().to("cpu", copy=True), roundings))
