"""What runs, when, and what is compiled for it."""

import pytest
import torch
from support import assert_same, count, executions, unlowered

import tarry
from _tarry.native import C

pytestmark = pytest.mark.usefixtures("empty_caches")


def data(*shape):
    return torch.randn(*shape).to("xla")


def compiles():
    return count("UncachedCompile"), count("KernelCompile")


def test_ops_wait_for_a_sync_and_then_form_one_program(jit):
    x = data(4, 4)
    results = [(x @ x).relu(), x.cumprod(0) + 1]
    assert executions() == 0
    tarry.sync()
    assert executions() == 1
    assert all(result.cpu().shape == (4, 4) for result in results)
    assert executions() == 1
    assert unlowered() == {"aten::cumprod"}


def test_an_update_of_a_slice_is_one_op(jit):
    x = torch.zeros(6, 2).to("xla")
    x[1:4] += 1
    assert count("xla::copy_") == 0
    x[2:5] = x[2:5].add_(2).clone()
    x[0] = x[1].mul_(3)
    x[5] = x[5]
    assert count("xla::copy_") >= 3
    assert x[:, 0].tolist() == [3, 3, 3, 3, 2, 0]


def test_nothing_pending_runs_nothing(jit):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).to("xla")
    views = [model[0].weight.t(), torch.empty(3, device="xla"), torch.ones(2).to("xla", torch.half)]
    tarry.sync()
    tarry.sync(wait=True)
    views[0].cpu()
    assert (executions(), count("UncachedCompile")) == (0, 0)


def test_dropped_work_is_not_run(jit):
    x = data(8, 8)
    (x @ x).cumprod(0)
    tarry.sync()
    assert executions() == 0

    # This would take minutes and 16 TB.
    x.sum().expand(2**21, 2**21).exp()
    assert_same(x + 1, x.cpu() + 1)


def test_a_read_leaves_nothing_to_compute_again(jit):
    hidden = data(8).exp()
    results = hidden.sum(), hidden * 2
    results[0].item()
    tarry.sync()
    results[1].cpu()
    assert executions() == 1


def test_reading_data_does_not_flush(jit):
    x = data(3)
    pending = x + 1
    x.cpu()
    assert executions() == 0
    assert_same(pending, x.cpu() + 1)


def test_a_chain_is_one_kernel():
    x = data(64, 100)
    (torch.nn.functional.layer_norm(x * 2 + x.t().t().tanh(), (100,)).softmax(1) + 1).cpu()
    assert count("KernelCompile") == 1


@pytest.mark.parametrize(
    "step",
    [
        lambda x, i: x * [0, 1, 2.5, -1][i],
        lambda x, i: torch.add(x, x, alpha=i),
        lambda x, i: x.clamp(max=i).masked_fill(x > i, i),
        lambda x, i: x[i : i + 2] * 2,
        lambda x, i: x.clone().select(1, i).fill_(i),
        lambda x, i: torch.full((3,), float(i), device=x.device),
        lambda x, i: x.abs().add(2).logit(0.1 * (i + 1)),
    ],
)
def test_numbers_and_offsets_compile_nothing(step):
    x = data(6, 5)
    for i in range(4):
        assert_same(step(x, i), step(x.cpu(), i))
    assert (count("UncachedCompile"), count("CachedCompile")) == (1, 3)


def test_a_slice_offset_compiles_nothing_in_backward():
    x = data(8, 3).requires_grad_()
    for i in range(4):
        (grad,) = torch.autograd.grad(x[i : i + 2].sum() + x[i].sum(), x)
        assert grad.cpu().sum(1).tolist() == [0] * i + [6, 3] + [0] * (6 - i)
    assert count("UncachedCompile") == 1


def test_a_new_seed_compiles_nothing():
    x = data(100)
    draws = set()
    for seed in range(4):
        torch.manual_seed(seed)
        draws.add((torch.dropout(x, 0.5, True) + torch.randn_like(x)).sum().item())
    assert len(draws) == 4
    assert count("UncachedCompile") == 1


def test_a_new_shape_needs_a_plan_but_no_kernel():
    def step(x):
        return (x.softmax(1) @ x.t()).mean(1)

    step(data(40, 50)).cpu()
    kernels = count("KernelCompile")
    for rows in range(41, 46):
        x = data(rows, rows + 10)
        assert_same(step(x), step(x.cpu()))
    assert compiles() == (6, kernels)


def test_aliasing_is_part_of_the_key():
    x, y = data(4), data(4)
    for a, b in ((x, y), (x, x), (y, x)):
        assert_same(a - b * 2, a.cpu() - b.cpu() * 2)
    assert count("UncachedCompile") == 2


def test_a_variant_that_covers_the_request_is_reused():
    x = data(4)
    for keep in (True, False, True):
        kept = [x.exp()]
        result = kept[0] + 1
        if not keep:
            kept.clear()
        assert_same(result, x.cpu().exp() + 1)
    assert count("UncachedCompile") == 1


def test_auto_compiles_only_what_repeats():
    C.set_jit_mode(C.JitMode.auto)
    x = data(4)
    (x + 1).cpu()
    assert compiles() == (1, 0)
    (x + 1).cpu()
    (x + 1).cpu()
    assert (*compiles(), count("CachedCompile")) == (1, 1, 2)


def test_never_compiles_no_kernel():
    C.set_jit_mode(C.JitMode.never)
    for _ in range(3):
        (data(4) + 1).cpu()
    assert (executions(), count("KernelCompile")) == (3, 0)


def test_the_program_cache_is_bounded():
    C.set_jit_mode(C.JitMode.never)
    for size in range(1, 2200):
        torch.ones(size, device="xla").cpu()
    assert C.cached_graphs() == 256


def test_a_long_tape_flushes_itself():
    C.set_jit_mode(C.JitMode.never)
    x = torch.zeros(1).to("xla")
    for _ in range(70_000):
        x += 1
    assert executions() == 2
    assert x.item() == 70_000


def test_uploads_that_only_the_tape_holds_flush_it():
    total, batch = torch.zeros(()).to("xla"), torch.ones(2**24)
    for _ in range(12):
        total += batch.to("xla")[0]
    assert executions() == 1
    assert total.item() == 12


def test_an_update_leaves_a_clone_of_the_same_buffer_alone(jit):
    x = data(100)
    before = x.cpu()
    for _ in range(3):
        old = x.clone()
        tarry.sync()
        x.mul_(2)
        assert_same((x, old), (before * 2, before))
        before *= 2


def test_updates_happen_in_place():
    x = torch.zeros(40_000_000).to("xla")
    C.trim_memory()
    reserved = C.reserved_bytes()
    for i in range(3):
        x.add_(1)
        x[i] = x[i + 5] * 2
        tarry.sync()
    assert C.reserved_bytes() == reserved
    assert x[:4].tolist() == [4, 5, 6, 3]
