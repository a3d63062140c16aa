"""The C++ tests, which run each micro-kernel that the emulated processor has."""

import re

import pytest
from emulator import emulate

BASELINE = {"fma_f64", "fma_f32", "fma_bf16", "fma_f16", "fmla_int8", "fmla_int4"}
BASELINE |= {"smlal_int8", "smlal_int4"}
DOTS = BASELINE | {"sdot_int8", "sdot_int4"}


@pytest.mark.parametrize(
    "processor,kernels",
    [
        pytest.param("cortex-a72", BASELINE, marks=pytest.mark.sweep),
        pytest.param("neoverse-n1", DOTS, marks=pytest.mark.sweep),
        ("max", DOTS | {"bfdot", "bfmmla", "smmla_int8", "smmla_int4"}),
    ],
)
def test_the_cpp_tests_pass(processor, kernels):
    output = emulate(processor, "tests/cpp/tarry_tests")
    assert set(re.findall(r" OK \] Table/MicroKernel\.\w+/(\w+)", output)) == kernels
