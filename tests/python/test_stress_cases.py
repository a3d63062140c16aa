import inspect

import pytest
import stress_cases
from support import assert_same

CASES = [
    function
    for name, function in inspect.getmembers(stress_cases, inspect.isfunction)
    if function.__module__ == stress_cases.__name__ and not name.startswith("_")
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_first_compiled_and_cached_runs_match_eager(case, jit):
    want = case("cpu")
    for _ in range(3):
        assert_same(case("xla"), want)
