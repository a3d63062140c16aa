import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

# Neither this process nor its children may find, or leave, code in the user's cache.
_CACHE = tempfile.TemporaryDirectory(prefix="tarry-tests-")
os.environ["TARRY_CACHE_DIR"] = _CACHE.name

import tarry  # noqa: E402
from _tarry import cache  # noqa: E402
from _tarry.native import C  # noqa: E402

C.set_verifying(True)


@pytest.fixture(autouse=True)
def clean_device():
    """Each test compiles everything, from a fixed seed, with empty metrics."""
    torch.manual_seed(0)
    C.set_jit_mode(C.JitMode.always)
    tarry.metrics.clear()
    yield
    tarry.sync(wait=True)


@pytest.fixture(params=["always", "auto", "never"])
def jit(request):
    C.set_jit_mode(C.JitMode.__members__[request.param])
    return request.param


@pytest.fixture
def empty_caches(tmp_path_factory):
    C.clear_caches()
    cache.use(tmp_path_factory.mktemp("cache"))
    yield
    cache.use(_CACHE.name)


@pytest.fixture(scope="session")
def stack_class(tmp_path_factory):
    library, root = tmp_path_factory.mktemp("class") / "stack.so", Path(torch.__path__[0])
    source = Path(__file__).with_name("stack_class.cpp")
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root / 'include'}", f"-L{root / 'lib'}"]
    subprocess.run(["g++", *flags, source, "-lc10", "-ltorch_cpu", "-o", library], check=True)
    torch.classes.load_library(str(library))

    @torch._library.register_fake_class("tests::Stack")
    class FakeStack:
        def __init__(self, items):
            self.items = list(items)

        @classmethod
        def __obj_unflatten__(cls, fields):
            return cls(**dict(fields))

        def push(self, x):
            self.items.append(x)

        def pop(self):
            return self.items.pop()

        def size(self):
            return len(self.items)

    return torch.classes.tests.Stack


@pytest.fixture
def stack(stack_class):
    return stack_class()


@pytest.fixture
def interruptible():
    """A shell starts background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
