import pytest
from random_programs import check_program


@pytest.mark.parametrize("seed", range(120))
def test_random_program(seed, jit):
    check_program(seed)


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(1000, 4000, 100))
def test_many_random_programs(first):
    for seed in range(first, first + 100):
        check_program(seed)
