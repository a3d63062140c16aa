import pytest
import torch

import tarry
from tarry._native import C


def pytest_addoption(parser):
    parser.addoption("--sweep", action="store_true", help="run the long forms of the tests")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--sweep"):
        for item in items:
            if item.get_closest_marker("sweep"):
                item.add_marker(pytest.mark.skip(reason="part of `make sweep`"))


@pytest.fixture(autouse=True)
def clean_device():
    """Each test compiles everything, from a fixed seed, with empty metrics."""
    torch.manual_seed(0)
    C.set_jit_mode(C.JitMode.always)
    tarry.metrics.clear()
    yield
    tarry.sync()


@pytest.fixture(params=["always", "auto", "never"])
def jit(request):
    C.set_jit_mode(C.JitMode.__members__[request.param])
    return request.param


@pytest.fixture
def empty_caches():
    C.clear_caches()
