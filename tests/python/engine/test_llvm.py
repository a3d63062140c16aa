"""The shim around llvmlite: what may not run in the middle of it, and what it may not keep."""

import ctypes
import gc
import signal
import threading

import pytest
import torch
from support import ON_XLA

from _tarry import engine
from _tarry.jit import Compiler
from _tarry.native import C

pytestmark = pytest.mark.skipif(ON_XLA, reason="a plugin has its own compiler")


def during_each_compile(monkeypatch, action):
    optimise = Compiler.optimise
    monkeypatch.setattr(Compiler, "optimise", lambda *call: action() or optimise(*call))


def test_a_handlers_exception_is_raised_after_llvmlite_has_returned(monkeypatch, empty_caches):
    events, caller = [], threading.get_ident()

    def handler(*_):
        events.append("handled")
        raise TimeoutError

    def interrupt():
        if not events:
            signal.pthread_kill(caller, signal.SIGUSR1)
            sum(n for n in range(10_000))
            events.append("went on")

    during_each_compile(monkeypatch, interrupt)
    before = signal.signal(signal.SIGUSR1, handler)
    y = torch.arange(3.0).to("xla") * 2
    try:
        with pytest.raises(TimeoutError):
            y.cpu().sum().item()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (events, y.tolist()) == (["went on", "handled"], [0, 2, 4])


def test_no_finalizer_runs_inside_llvmlite(monkeypatch, empty_caches):
    collecting = []
    during_each_compile(monkeypatch, lambda: collecting.append(gc.isenabled()))
    (torch.ones(3).to("xla") * 2).cpu()
    assert collecting == [False] and gc.isenabled()


def test_kernels_are_released_on_any_thread_and_unloaded(monkeypatch, empty_caches):
    libraries, load = [], Compiler.load

    class Watched(dict):
        def __del__(self):
            libraries.append("unloaded")

    def watched_load(compiler, images, names):
        library = load(compiler, images, names)
        return Watched({name: library[name] for name in names}, owner=library)

    monkeypatch.setattr(Compiler, "load", watched_load)
    x = torch.ones(3).to("xla")
    (x * 2).cpu()
    (other := threading.Thread(target=C.clear_caches)).start(), other.join()
    assert ((x + 2).tolist(), libraries) == ([3, 3, 3], ["unloaded"])


def heap_bytes():
    class Usage(ctypes.Structure):
        _fields_ = (("unread", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t * 3))

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Usage
    return mallinfo().in_use[0]


def test_compiling_and_unloading_keep_little():
    """Each compile leaves 1.5 KB in llvmlite's pass builder, which cannot be reached."""
    compiler, count = engine.load_compiler(), 64

    def heap_after_kernels(first):
        for n in range(first, first + count):
            text = f"define float @f{n}() {{ ret float {n}.0 }}"
            library = compiler.load([compiler.compile(text)], [f"f{n}"])
            assert ctypes.CFUNCTYPE(ctypes.c_float)(library[f"f{n}"])() == n
        del library
        gc.collect()
        return heap_bytes()

    before = heap_after_kernels(0)
    assert (heap_after_kernels(count) - before) / count < 2500
