"""Options that every folder of tests shares."""

import zlib

import pytest


def pytest_addoption(parser):
    parser.addoption("--sweep", action="store_true", help="run the long forms of the tests")
    parser.addoption("--tenth", type=int, choices=range(10), help="run only this tenth of them")


def pytest_ignore_collect(collection_path, config):
    """Importing a module can take seconds, which one that lacks the chosen marker is not worth."""
    marker = config.getoption("markexpr")
    if marker.isidentifier() and collection_path.match("test_*.py"):
        return f"mark.{marker}" not in collection_path.read_text() or None
    return None


def pytest_collection_modifyitems(config, items):
    if (tenth := config.getoption("--tenth")) is not None:
        items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % 10 == tenth]
    if not config.getoption("--sweep"):
        for item in items:
            if item.get_closest_marker("sweep"):
                item.add_marker(pytest.mark.skip(reason="part of `make sweep`"))


def pytest_sessionfinish(session, exitstatus):
    """A tenth of a few tests may have none."""
    is_a_tenth = session.config.getoption("--tenth") is not None
    if is_a_tenth and exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
        session.exitstatus = pytest.ExitCode.OK
