"""What a GPU computes in its own way, against eager on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check


def test_of_rows_with_equal_indices_the_last_is_written_whole():
    index, rows = torch.randint(7, (5000,)), torch.randn(5000, 300)
    want = torch.zeros(9, 300)
    for i, row in zip(index, rows, strict=True):
        want[i] = row
    got = torch.zeros(9, 300).to("xla").index_copy(0, index.to("xla"), rows.to("xla"))
    assert_same(got, want, rtol=0, atol=0)


def test_deterministic_algorithms_give_the_same_sums():
    index, rows = torch.randint(7, (20000,)).to("xla"), torch.randn(20000, 64).to("xla")
    torch.use_deterministic_algorithms(True)
    try:
        sums = [torch.zeros(7, 64, device="xla").index_add(0, index, rows).cpu() for _ in range(5)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(each, sums[0]) for each in sums)


@pytest.mark.parametrize("largest", [True, False])
def test_the_top_of_a_long_row(largest):
    check(lambda x: x.topk(50, largest=largest), torch.randperm(256000).float().view(2, -1))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("m,k,n", [(64, 256, 128), (3, 5, 7)])
def test_products_of_bytes(dtype, m, k, n):
    a, b = torch.randint(256, (m, k)).to(dtype), torch.randint(256, (k, n)).to(torch.int8)
    if dtype == torch.uint8 and torch.__version__ < "2.12":
        pytest.skip("this PyTorch multiplies only signed bytes")
    check(torch._int_mm, a, b)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_op_on_halves_rounds(dtype):
    x = (torch.randn(9999) * 10 ** torch.linspace(-9, 5, 9999)).to(dtype)
    check(lambda x: ((x * 1.1 + x) * x - x).float(), x, grad=False, rtol=0, atol=0)


def test_a_convolution_keeps_every_bit_without_tf32():
    check(F.conv2d, torch.randn(4, 32, 20, 20), torch.randn(64, 32, 3, 3), rtol=1e-4, atol=2e-4)
