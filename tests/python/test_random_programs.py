import pytest
import random_programs
import torch
from random_programs import check_program


@pytest.mark.parametrize("seed", range(100))
def test_random_program(seed, jit):
    check_program(seed)


def test_a_failure_is_shrunk(monkeypatch):
    maximum = torch.maximum
    monkeypatch.setattr(
        torch, "maximum", lambda x, y, **out: maximum(x, y, **out) + (x.device.type == "xla")
    )
    with pytest.raises(AssertionError) as failure:
        for seed in range(35, 400, 40):
            check_program(seed)
    lines = [line for line in str(failure.value).splitlines() if line.startswith(("t", "read"))]
    assert len(lines) < 15 and any("maximum" in line for line in lines)
    assert random_programs.fault_in(lines)
