"""Storages, transfers, generators, and the ways that ops reach the device."""

import io
import re
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_same,
    bytes_in_use,
    check,
    check_accuracy,
    executions,
    run_python,
    unlowered,
)

import tarry
from _tarry.native import C

DRAWS = {
    "rand": lambda: torch.rand(50, 2000, device="xla"),
    "rand_double": lambda: torch.rand(100_000, device="xla", dtype=torch.float64),
    "randn": lambda: torch.randn(100_000, device="xla"),
    "uniform": lambda: torch.empty(100_000, device="xla").uniform_(-3, 5),
    "randint": lambda: torch.randint(-2, 5, (100_000,), device="xla"),
    "bernoulli": lambda: torch.empty(100_000, device="xla").bernoulli_(0.2),
    "dropout": lambda: torch.dropout(torch.ones(100_000, device="xla"), 0.25, True),
    "exponential": lambda: torch.empty(100_000, device="xla").exponential_(),
}
MOMENTS = {
    "rand": (0.5, 1 / 12),
    "rand_double": (0.5, 1 / 12),
    "randn": (0, 1),
    "uniform": (1, 64 / 12),
    "randint": (1, 4),
    "bernoulli": (0.2, 0.16),
    "dropout": (1, 1 / 3),
    "exponential": (1, 1),
}


def test_the_device_is_an_accelerator_called_xla():
    x = torch.ones(2, device=tarry.device())
    assert x.device == tarry.device() == torch.device("xla:0")
    assert torch.accelerator.current_accelerator().type == "xla"
    torch.accelerator.synchronize()
    assert executions() == 1
    assert repr(x) == "tensor([1., 1.], device='xla:0')"


@pytest.mark.parametrize("name", DRAWS)
def test_every_tier_draws_the_same_values_with_the_right_moments(name):
    draws = []
    for mode in (C.JitMode.always, C.JitMode.never):
        C.set_jit_mode(mode)
        torch.manual_seed(5)
        draws.append(DRAWS[name]().cpu())
    assert torch.equal(*draws)
    values = draws[0].double().flatten()
    mean, variance = MOMENTS[name]
    assert abs(values.mean() - mean) < 0.02 * variance**0.5
    assert abs(values.var() / variance - 1) < 0.05
    assert abs(torch.corrcoef(torch.stack([values[1:], values[:-1]]))[0, 1]) < 0.02
    assert name == "exponential" or not unlowered()


def test_generators_keep_their_own_state():
    generator = torch.Generator("xla").manual_seed(3)
    state = generator.get_state()
    first = torch.rand(9, device="xla", generator=generator)
    torch.rand(9, device="xla")
    second = torch.rand(9, device="xla", generator=generator)
    generator.set_state(state)
    assert torch.equal(torch.rand(9, device="xla", generator=generator), first)
    assert not torch.equal(first, second)
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(9, device="xla", generator=torch.Generator())


def test_transfers_convert_and_respect_views(jit):
    def move(x):
        x.t()[1].copy_(torch.arange(4))
        host = torch.zeros(3, 4, dtype=torch.float64)
        host[1:].copy_(x.t()[:2])
        return x, host, x.t().to("cpu", torch.int32)

    check(move, torch.randn(4, 3), grad=False)


def test_an_upload_does_not_change_what_was_recorded_before_it(jit):
    x = torch.ones(3).to("xla")
    x.mul_(2)
    earlier = x + 1
    x.copy_(torch.zeros(3))
    assert (earlier.tolist(), x.tolist()) == ([3, 3, 3], [0, 0, 0])


def test_views_can_change_the_dtype(jit):
    def reinterpret(x):
        y = x * 2
        y.view(torch.int32)[1:].bitwise_xor_(-(2**31))
        odd = y.view(torch.uint8)[:11].clone()
        odd[:8].view(torch.float32).add_(1)
        return y, odd, torch.view_as_real(torch.view_as_complex(y.view(2, 2)).conj() * 2j)

    check(reinterpret, torch.randn(4), grad=False, lowered=False)


def test_out_arguments_are_resized(jit):
    def into(x):
        outs = [x.new_empty(0), x.new_empty(0), x.new_empty(0).long(), x.new_empty(0).long()]
        torch.add(x.t(), 1, out=outs[0])
        torch.sort(x, out=(outs[1], outs[2]))
        torch.nonzero(x > 0, out=outs[3])
        return outs

    check(into, torch.randn(3, 4), grad=False, lowered=False)


def test_interleaved_views_of_one_storage_stay_lazy():
    x = torch.arange(12.0).view(4, 3).to("xla")
    x[:, 0] = x[:, 2]
    x[::2] += x[1::2]
    assert executions() == 0
    assert x[0].tolist() == [7, 5, 7]


def test_data_pointers_tell_storages_apart():
    x, y = torch.ones(4, device="xla"), torch.ones(4, device="xla")
    assert x.data_ptr() != y.data_ptr()
    assert x[1:].data_ptr() == x.data_ptr() + 4


def test_a_users_op_runs_when_it_is_called(jit):
    calls = []

    @torch.library.custom_op(f"test::double_{jit}", mutates_args=["x"], device_types="cpu")
    def double(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.tolist())
        return x.mul_(2) + 1

    x = torch.ones(2, device="xla")
    earlier = x.clone()
    y = double(x)
    assert calls == [[1, 1]]
    assert (earlier.tolist(), x.tolist(), y.tolist(), y.device.type) == (
        [1, 1],
        [2, 2],
        [3, 3],
        "xla",
    )


def test_a_flush_ignores_the_modes_of_whoever_forces_it(jit):
    x = torch.randn(4, 4)
    y = x.to("xla").sort().values @ x.to("xla")
    with torch.autocast("cpu"), torch.inference_mode():
        tarry.sync()
    assert_same(y, x.sort().values @ x)


def test_tensors_can_be_saved_and_loaded():
    file = io.BytesIO()
    torch.save({"x": torch.arange(4, device="xla") * 2}, file)
    file.seek(0)
    loaded = torch.load(file)["x"]
    assert (loaded.device.type, loaded.tolist()) == ("xla", [0, 2, 4, 6])


MASKS = {
    "columns": lambda m: m[0, 0].t(),
    "stepped": lambda m: m[0].repeat(1, 1, 2)[None, :, :, ::2],
    "repeated_along_keys": lambda m: m[:, :, :, :1].expand(-1, -1, -1, 5),
    "one_key": lambda m: m[0, 0, :1].t(),
    "heads_last": lambda m: m.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    "boolean": lambda m: ((m > 0) | torch.eye(5, dtype=torch.bool, device=m.device)).mT,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", MASKS)
def test_attention_takes_the_cpus_kernel_for_a_mask_in_any_layout(layout, dtype):
    def attend(q, k, v, mask):
        mask = MASKS[layout](mask.detach())
        # Later releases refuse a mask together with causality.
        kinds = (False, True) if torch.__version__ < "2.14" else (False,)
        return [F.scaled_dot_product_attention(q, k, v, mask, is_causal=c) for c in kinds]

    operands = [*torch.randn(3, 2, 3, 5, 8).to(dtype), torch.randn(2, 3, 5, 5).to(dtype)]
    # The weights of halves are rounded in other places than in eager.
    (check if dtype == torch.float32 else check_accuracy)(attend, *operands)


def test_threads_draw_different_numbers_and_keep_the_statistics_exact():
    barrier, drawn = threading.Barrier(4), []

    def draw():
        barrier.wait()
        drawn.extend([torch.rand(16, device="xla", dtype=torch.float64) for _ in range(50)])

    before = bytes_in_use()
    torch.accelerator.reset_peak_memory_stats()
    C.set_jit_mode(C.JitMode.never)
    threads = [threading.Thread(target=draw) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert torch.accelerator.memory_allocated() - before == 200 * 128
    assert torch.accelerator.max_memory_allocated() - before >= 200 * 128
    assert torch.cat([x.cpu() for x in drawn]).unique().numel() == 200 * 16


def test_backward_with_multithreading_enabled_runs_from_a_new_thread():
    x, gradient = torch.ones(3, device="xla", requires_grad=True), torch.full((3,), 2.0)
    y = (x * 3).cpu() * 5
    (other := threading.Thread(target=y.backward, args=(gradient,))).start(), other.join()
    assert x.grad.tolist() == [30, 30, 30]


def test_forked_children_run_backward_after_their_parent_has():
    script = """
import multiprocessing, torch, tarry

def slope(x, device="cpu"):
    w = torch.tensor(float(x), device=device, requires_grad=True)
    (w * w).backward()
    return w.grad.item()

def in_children():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pooled = pool.map(slope, [1, 2])
    loader = torch.utils.data.DataLoader([3], None, num_workers=1, collate_fn=slope)
    return pooled + list(loader)

print(slope(1), in_children(), slope(2, "xla"), in_children())
x = torch.ones(1, device="xla", requires_grad=True)
y, gradient = x * 2, torch.ones(1).to("xla")
with torch.autograd.set_multithreading_enabled(True):
    y.backward(gradient)
print(x.grad.item(), in_children())
"""
    run = run_python("-c", script, TARRY_JIT="never")
    slopes = [2.0, 4.0, 6.0]
    assert run.stdout == f"2.0 {slopes} 4.0 {slopes}\n2.0 {slopes}\n", run.stderr


def test_a_mapped_file_is_not_held_beside_its_copy(tmp_path):
    def resident_file_bytes():
        return int(re.search(r"RssFile:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    want = torch.arange(2**24, dtype=torch.int32)
    want.numpy().tofile(tmp_path / "weights")
    mapped = torch.from_file(str(tmp_path / "weights"), size=len(want), dtype=torch.int32)
    mapped[5000:9000] = want[5000:9000] = -1
    before, ours = resident_file_bytes(), mapped.to("xla")
    assert resident_file_bytes() - before < want.nbytes / 4
    assert torch.equal(mapped, want) and torch.equal(ours.cpu(), want)
