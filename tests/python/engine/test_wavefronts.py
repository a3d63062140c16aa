"""Chains of loops over arrays that outgrow the caches, which the engine runs band by band."""

import random

import pytest
import torch
from support import check, count

import tarry

pytestmark = pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")


def diffuse(u):
    for _ in range(3):
        u[1:-1, 1:-1] += 0.1 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u.sum(0)


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("threads,width", [(1, 1031), (2, 1040), (3, 1031)], indirect=["threads"])
@pytest.mark.parametrize("height,others", [(1901, 2), (2101, 3)])  # a taller grid's sum joins in
def test_updates_of_a_grid_are_one_wavefront(threads, width, height, others):
    with torch.profiler.profile() as profile:
        check(diffuse, torch.rand(height, width), grad=False)
    assert any(event.name.endswith(f"and {others} more") for event in profile.events())


@pytest.mark.parametrize("shape", [(1024, 2048), (2111, 1009), (1500, 3, 500), (70001, 31)])
def test_reductions_down_a_tall_array(shape):
    def program(x):
        y = x * x
        return y.sum(0), y.amax(0), (x > 0).sum(0), x.softmax(0), x.var(0), x.argmax(0)

    check(program, torch.rand(shape) - 0.5, grad=False, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("reduces", [False, True])
def test_offsets_and_factors_may_change_after_compiling(reduces):
    def program(u, starts, alpha):
        a, b, c = (u[start : start + 1500] for start in starts)
        y = (a * b - c).add(a.abs(), alpha=alpha) + b
        return y - (y * c).amax(1, keepdim=True) * b if reduces else y

    u = torch.rand(1503, 1100)
    check(lambda u: program(u, (1, 1, 1), 1), u, grad=False, rtol=0, atol=0)
    before = count("UncachedCompile")
    for rest in ((1, 1, 3), 1), ((0, 2, 2), 1), ((1, 1, 1), 2), ((3, 3, 3), 1):
        check(lambda u, rest=rest: program(u, *rest), u, grad=False, rtol=0, atol=0)
    assert count("UncachedCompile") == before


@pytest.mark.parametrize("threads", [2], indirect=True)
@pytest.mark.parametrize("seed", range(12))
def test_random_updates_of_slices(seed, threads):
    shape = random.Random(seed).choice([(1_500_007,), (1201, 1103), (301, 67, 71)])

    def program(*grids):
        r = random.Random(seed)
        for _ in range(6):
            margins = [r.choice([0, 1, 2, 5, size // 5]) for size in shape]

            def window(grid, margins=margins):
                starts = [r.randint(0, margin) for margin in margins]
                edges = zip(starts, shape, margins, strict=True)
                return grid[tuple(slice(at, at + size - margin) for at, size, margin in edges)]

            source, target = grids[0], grids[r.random() < 0.3]
            update = window(source) * 0.5 - window(source) + window(r.choice(grids))
            if r.random() < 0.2:
                update = update - update.amax(-1, keepdim=True)
            window(target).copy_(update)
            grids = grids if target is source else grids[::-1]
        tarry.sync()
        return grids

    check(program, torch.rand(shape), torch.rand(shape), grad=False, rtol=0, atol=0)
