"""Scatters that are large enough for threads to share."""

import pytest
import torch
from support import check


@pytest.mark.parametrize(
    "shape,dim", [((90, 70), 0), ((90, 3), 0), ((4, 90, 20), 1), ((3, 90, 20), 1), ((33, 90), 1)]
)
def test_repeated_indices_keep_their_order(shape, dim):
    index = torch.randint(0, 90, (2000,))
    source = torch.randn(*shape[:dim], 2000, *shape[dim + 1 :])
    spread = torch.randint(0, 90, source.shape)

    def run(x, index, spread, source):
        return x.index_add(dim, index, source), x.scatter(dim, spread, source)

    check(run, torch.randn(shape), index, spread, source, grad=False, rtol=0, atol=0)
