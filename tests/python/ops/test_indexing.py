"""Indexed reads and writes go through any view, in place, and a failure undoes them."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import ON_XLA, assert_same, check, kernels_of, unlowered

import tarry

pytestmark = pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")
engine_only = pytest.mark.skipif(ON_XLA, reason="this is the CPU engine's")


def random_view(pick):
    """A function from a 4-dimensional array to a permuted, sliced and stepped view of it."""
    order = pick.sample(range(4), 4) if pick.random() < 0.6 else range(4)
    slices = [slice(None), slice(None), slice(1, None), slice(None, None, 2), slice(None, 3)]
    where = tuple(pick.choice(slices) for _ in range(4))
    return lambda x: x.permute(*order)[where]


def random_indices(pick, shape, is_unique):
    chosen = pick.sample(range(4), pick.randint(1, 4))
    shapes = [(2,)] if is_unique else [(3,), (2, 3), (2, 1), (1,)]

    def index(size):
        if is_unique:
            return torch.randperm(size)[:2] - size * pick.randint(0, 1)
        each = torch.randint(-size, size, pick.choice(shapes))
        return each.t().contiguous().t() if pick.random() < 0.3 else each

    return [index(size) if d in chosen else None for d, size in enumerate(shape)]


@pytest.mark.parametrize("seed", range(12 if ON_XLA else 60))
def test_random_indices_through_random_views(seed):
    pick = random.Random(seed)
    dtype = pick.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.int64])
    base, view, adds = (torch.randn(4, 6, 5, 8) * 9).to(dtype), random_view(pick), seed % 2 == 0
    indices = random_indices(pick, view(base).shape, is_unique=not adds)
    new = (torch.randn(torch.ops.aten.index(view(base), indices).shape) * 9).to(dtype)

    def program(base, indices, new):
        old = torch.ops.aten.index(view(base), indices)
        torch.ops.aten.index_put_(view(base), indices, new, adds)
        return old, torch.ops.aten.index(view(base), indices)

    check(program, base, indices, new, grad=False)


UPDATES = {
    "index_add": lambda x, i, y: x.index_add_(0, i, y, alpha=2),
    "index_copy": lambda x, i, y: x.index_copy_(0, i, y),
    "index_fill": lambda x, i, y: x.index_fill_(0, i, 3),
    "scatter": lambda x, i, y: x.scatter_(0, i[:, None].expand_as(y), y),
    "amax": lambda x, i, y: x.index_reduce_(0, i, y, "amax", include_self=False),
    "setitem": lambda x, i, y: x.__setitem__(i, y),
    "iadd": lambda x, i, y: x.__setitem__(i, x[i] + y),
    "put": lambda x, i, y: x.put_(i * 16 + 3, y[:, 0] + x.take(i), True),
    "corner": lambda x, i, y: x.scatter_add_(0, i[:, None], y),
    "host call": lambda x, i, y: x[5].lgamma_(),
    "row": lambda x, i, y: x[7].copy_(y[0]),
}
VIEWS = {
    "whole": lambda x: x.view(-1, 16),
    "transposed": lambda x: x.view(16, -1).t(),
    "half": lambda x: x.view(2, -1, 16)[1],
    "columns": lambda x: x.view(-1, 32)[:, 3:19],
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_an_update_is_made_in_place_and_undone_by_a_failure(update, view):
    def program(base, rows, new, limit):
        old, row = view(base)[rows], view(base)[7].clone()
        update(view(base), rows, new)
        # This index depends on the update, and can fail.
        chosen = view(base)[rows].isfinite().sum() * 0 + limit
        return old * new[chosen[None]] + row[1:2]

    arguments = torch.randn(1 << 20), torch.tensor([5, 700, 2]), torch.randn(3, 16)
    ours = [each.to("xla") for each in arguments]
    assert_same(program(*ours, 1), program(*arguments, 1))
    if not ON_XLA:
        torch.xla.empty_cache()
        before = torch.accelerator.memory_reserved()
        program(*ours, 1).cpu(), program(*arguments, 1)
        assert torch.accelerator.memory_reserved() - before < arguments[0].nbytes
    for each in (ours, arguments):
        with pytest.raises(IndexError):
            program(*each, 3).cpu()
    assert_same(ours, arguments)


MASKED = {
    "rows": lambda x, m, y: x.index_put_((m[:, 0, 0],), y[0]),
    "each row its own": lambda x, m, y: x.index_put_((m[:, 0, 0],), y[:2]),
    "two dimensions": lambda x, m, y: x.index_put_((m[..., 0],), y.flatten(0, 1)[:8], True),
    "middle": lambda x, m, y: x.__setitem__((slice(None), m[0, :, 0]), y[:, :1]),
    "last": lambda x, m, y: x.__setitem__((..., m[0, 0]), y[0, 0, 0]),
    "transposed": lambda x, m, y: x.permute(2, 1, 0).__setitem__(
        m.permute(2, 1, 0)[:, :, 0], y[:, 0, 0]
    ),
    "no index": lambda x, m, y: x.__setitem__(m.new_zeros(0, dtype=torch.long), y[:0]),
}


@pytest.mark.parametrize("put", MASKED.values(), ids=MASKED)
def test_writing_by_a_mask(put):
    mask = (torch.arange(3 * 5 * 7) % 2 == 0).view(3, 5, 7)
    check(
        lambda *given: [put(*given), given[0]][1],
        torch.randn(3, 5, 7),
        mask,
        torch.randn(3, 5, 7),
        grad=False,
    )


def test_a_mask_that_does_not_fit_its_values_is_refused():
    x, mask = torch.zeros(4, device="xla"), torch.tensor([True, False, True, True]).to("xla")
    with pytest.raises(RuntimeError, match="shape mismatch"):
        x[mask] = torch.ones(2, device="xla")
        tarry.sync(wait=True)
    assert x.tolist() == [0] * 4


def test_reading_by_a_mask_only_counts_on_the_host():
    x = torch.randn(5, 6, 7)
    for index in [x[..., 0] > 0, (slice(None), x[0] > 0), (x[:, 0, 0] > -9, slice(None), 2)]:
        check(lambda x, index: x[index], x, index, lowered=False, grad=False)
    assert unlowered() == {"aten::nonzero"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_of_slices_share_one_buffer(dtype):
    def total(x, rows):
        parts = [x[t] for t in range(0, 30, 2)] + [x[3:5, 1], x[:, 2], x[4], x[rows]]
        return sum((each * (k + 1)).sum() for k, each in enumerate(parts))

    check(
        total,
        torch.randint(-1, 2, (30, 8, 2)).to(dtype),
        torch.tensor([4, 9, 4]),
        rtol=0.02,
        atol=0.02,
    )


@engine_only
def test_no_step_of_such_a_gradient_but_one_is_large():
    x = torch.ones(64, 1 << 14, device="xla", requires_grad=True)
    tarry.sync()
    torch.xla.empty_cache()
    before = torch.accelerator.memory_reserved()
    sum(x[t].sin().sum() for t in range(64)).backward()
    steps = kernels_of(lambda: None)
    assert torch.accelerator.memory_reserved() - before <= 4 * x.nbytes
    assert len(steps) < 3 * 64


MESSAGES = {
    "plain": lambda x, w, s, t: torch.zeros_like(x).index_add_(0, t, x[s]),
    "scaled": lambda x, w, s, t: x.sin().index_add(0, t, w[:, :1, None] * x[s]),
    "by head": lambda x, w, s, t: torch.zeros_like(x).scatter_add_(
        0, t[:, None, None].expand(-1, *x.shape[1:]), x.index_select(0, s) * w[..., None]
    ),
}


@pytest.mark.parametrize("nodes,width", [(7, 5), (900, 37)])
@pytest.mark.parametrize("passing", MESSAGES.values(), ids=MESSAGES)
def test_messages_are_never_stored(passing, nodes, width):
    arguments = (
        torch.randn(nodes, 3, width),
        torch.randn(5 * nodes, 3),
        *torch.randint(nodes, (2, 5 * nodes)),
    )
    check(passing, *arguments, rtol=1e-4, atol=1e-4)
    if not ON_XLA:
        ours = [each.to("xla") for each in arguments]
        steps = kernels_of(lambda: passing(*ours).cpu())
        assert "scatter_into" in steps and not any("gather" in name for name in steps)


def test_messages_whose_operands_change_before_they_are_added():
    def passing(x, weights, edges):
        messages = x[edges[0, :9].clone()] * weights[:9].clone()
        edges[1:, 0] += 1
        weights[3] = 7
        x[2] = 0
        return torch.zeros_like(x).index_add_(0, edges[1, :9], messages)

    check(passing, torch.randn(6, 8), torch.randn(9000, 1), torch.randint(5, (2, 9000)), grad=False)


@pytest.mark.parametrize("count", [3, 500])
@pytest.mark.parametrize("invert", [False, True])
def test_isin(count, invert):
    x, tests = torch.randint(900, (40, 9)).float(), torch.randint(900, (count,)).float()
    x[0, :3] = torch.tensor([torch.nan, torch.inf, -0.0])
    tests[: count // 3], tests[-2:] = torch.nan, torch.tensor([torch.inf, 0])
    check(lambda x, tests: torch.isin(x, tests, invert=invert), x, tests, grad=False)


def test_bags_of_ever_new_sizes(jit):
    table, offsets = torch.randn(1 << 16, 8), torch.arange(0, 50, 10)
    ours = table.to("xla")
    for count in [*range(50, 56), 55, 55]:
        indices = torch.randint(len(table), (count,))
        got = F.embedding_bag(indices.to("xla"), ours, offsets.to("xla"))
        assert_same(got, F.embedding_bag(indices, table, offsets))
    with pytest.raises((IndexError, RuntimeError), match=r"(?i)index"):
        F.embedding_bag((indices.to("xla") + len(table))[:51], ours, offsets.to("xla")).cpu()
