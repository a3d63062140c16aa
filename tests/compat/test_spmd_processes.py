"""SPMD across two processes, with the values of jaxlib's CPU client."""

import os

import pytest
import spmd_cases
from pjrt import jaxlib_plugin
from ranks import assert_passed, outcomes_of

pytest.importorskip("jaxlib")


def test_on_two_processes(tmp_path):
    plugin = jaxlib_plugin.environment(tmp_path)
    plugin["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
    outcomes = outcomes_of(spmd_cases.__file__, tmp_path, **plugin)
    for name in spmd_cases.CASES:
        assert_passed(name, *outcomes)
