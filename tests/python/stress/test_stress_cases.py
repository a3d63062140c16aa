import inspect

import capture_cases
import pytest
import stress_cases
import torch
import wider_cases
from support import assert_same

pytestmark = pytest.mark.every_backend


def cases_in(module):
    return [
        function
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and not name.startswith("_")
    ]


@pytest.mark.parametrize("case", cases_in(stress_cases), ids=lambda case: case.__name__)
def test_first_compiled_and_cached_runs_match_eager(case, jit):
    want = case("cpu")
    for _ in range(3):
        assert_same(case("xla"), want)


@pytest.mark.parametrize(
    "jit", ["auto", pytest.param("always", marks=pytest.mark.sweep)], indirect=True
)
@pytest.mark.parametrize("case", cases_in(wider_cases), ids=lambda case: case.__name__)
def test_wider_cases_match_eager(case, jit):
    torch.compiler.reset()
    test_first_compiled_and_cached_runs_match_eager(case, jit)


@pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")
@pytest.mark.parametrize(
    "jit", ["auto", pytest.param("always", marks=pytest.mark.sweep)], indirect=True
)
@pytest.mark.parametrize("case", cases_in(capture_cases), ids=lambda case: case.__name__)
def test_captured_cases_match_eager(case, jit):
    test_first_compiled_and_cached_runs_match_eager(case, jit)
