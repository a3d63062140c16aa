"""Compares a program on the device with eager, and shrinks one that differs."""

import contextlib
import re
import time

import torch

import tarry
from _tarry.native import C
from programs.kinds import KINDS, generate
from programs.scope import Scope

C.set_verifying(True)

MAX_SHRINKING_SECONDS = 20


class PyTorchFault(Exception):
    """PyTorch refuses the program or gets it wrong, with no part of Tarry."""


def reads_of(lines, device="cpu", compiler=None):
    with Scope(device, compiler) as scope:
        for line in lines:
            scope.execute(line)
    return scope.reads()


def mismatch(got, want):
    if got.tensor.dtype == want.tensor.dtype and torch.equal(got.tensor, want.tensor):
        return None
    bound = 0
    if want.roundings:
        # The data is of magnitude 1, and so are the terms of a result that cancels.
        scale = max(want.tensor.abs().max().item(), 1)
        bound = want.roundings * torch.finfo(want.tensor.dtype).eps * scale
    try:
        torch.testing.assert_close(got.tensor, want.tensor, rtol=0, atol=bound, equal_nan=True)
    except AssertionError as error:
        return str(error)
    return None


def row_major_reads(lines):
    """Eager's convolutions misread some strides of extents of 1, and are right without them."""
    copied = ".clone(memory_format=torch.contiguous_format)"
    return reads_of([re.sub(r"= data\(.*?\)", rf"\g<0>{copied}", line) for line in lines])


def exact_reads(lines, like):
    """In float64 and row-major, rounded once to the dtypes of `like`."""
    wide = row_major_reads([re.sub(r"torch\.b?float(16|32)", "torch.float64", x) for x in lines])
    pairs = zip(wide, like, strict=True)
    return [read._replace(tensor=exact.tensor.to(read.tensor.dtype)) for exact, read in pairs]


def difference(lines, want, device, compiler):
    try:
        reads = reads_of(lines, device, compiler)
    except Exception as error:
        with contextlib.suppress(Exception):
            tarry.sync(wait=True)
        return f"{type(error).__name__}: {error}"
    convolves = any("F.conv" in line for line in lines)
    if convolves:
        want = row_major_reads(lines)
    wrong = {
        i: why for i, pair in enumerate(zip(reads, want, strict=True)) if (why := mismatch(*pair))
    }
    # The device leaves convolutions of halves to ATen, which gets a few wrong in any layout.
    if wrong and convolves and any(re.search(r"torch\.b?float16", line) for line in lines):
        exact = exact_reads(lines, want)
        wrong = {i: why for i, why in wrong.items() if mismatch(reads[i], exact[i])}
        if wrong and all(mismatch(want[i], exact[i]) for i in wrong):
            raise PyTorchFault("a convolution of halves that is not float64's")
    return next((f"Read {i}: {why}" for i, why in wrong.items()), None)


def fault_in(lines, want):
    """Return how the device differs from the reads in `want`, or None."""
    fault = difference(lines, want, "xla", "tarry")
    is_captured = any(line.startswith(("compile(", "export(")) for line in lines)
    if fault and is_captured and (theirs := difference(lines, want, "cpu", "pytorch")):
        raise PyTorchFault(" ".join(theirs.split()))
    return fault and " ".join(fault.split())[:600]


def fault_in_part(lines):
    """Lines that PyTorch refuses, as when a definition was dropped, have no fault."""
    try:
        return fault_in(lines, reads_of(lines))
    except Exception:
        return None


def shrink(lines, fails):
    """Drop runs of lines, and then single ones, for as long as the rest still fails."""
    size, deadline = max(len(lines) // 2, 1), time.process_time() + MAX_SHRINKING_SECONDS
    while True:
        before = len(lines)
        for start in reversed(range(0, len(lines), size)):
            if time.process_time() > deadline:
                return lines
            if fails(rest := lines[:start] + lines[start + size :]):
                lines = rest
        if size == 1 and len(lines) == before:
            return lines
        size = max(size // 2, 1)


def check_program(kind, seed, modes=None, shrinks=True, after_eager=lambda: None):
    """Raise an AssertionError, with the lines that matter, if the device differs from eager."""
    try:
        lines, want = generate(kind, seed)
    except RuntimeError as error:
        # Eager's own gradient of a convolution trips over some strides of extents of 1.
        if re.search("grad_weight (needs to|must) be contiguous", str(error)):
            raise PyTorchFault(error) from None
        raise
    want = want or reads_of(lines)
    assert want, f"Seed {seed} ({kind}) reads nothing"
    after_eager()
    for mode in modes or KINDS[kind].modes:
        C.set_jit_mode(C.JitMode.__members__[mode])
        if fault := fault_in(lines, want):
            if shrinks:
                lines = shrink(lines, fault_in_part)
                fault = fault_in_part(lines) or fault
            title = f"Seed {seed} ({kind}, TARRY_JIT={mode}): {fault}"
            raise AssertionError("\n    ".join([title, *lines]))
