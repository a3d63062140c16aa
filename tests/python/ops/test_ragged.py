"""Ops whose work depends on values: grouped matmuls, and attention to a partly filled cache."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from language_models import on_both, prompt
from support import ON_XLA, assert_same, check, clear_metrics, count, kernels_of, unlowered

import tarry

pytestmark = pytest.mark.every_backend
NEAR = {torch.float32: {"rtol": 1e-4, "atol": 1e-4}, torch.bfloat16: {"rtol": 3e-2, "atol": 3e-2}}
ENDS = [[0, 1, 1, 8], [40, 41, 41, 104], [104, 104, 104, 104], [3, 10, 203, 304]]


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def small_integers(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("ends", ENDS)
def test_groups_of_rows_in_both_passes(dtype, ends):
    x, weights = small_integers(ends[-1], 24, dtype=dtype), small_integers(4, 40, 24, dtype=dtype)
    check(
        lambda x, w, ends: torch._grouped_mm(x, w.transpose(1, 2), ends),
        x,
        weights,
        int32(ends),
        rtol=1e-2,
        atol=0,
    )


@pytest.mark.parametrize(
    "shapes", [((16, 104), (104, 8)), ((4, 16, 8), (8, 104)), ((4, 16, 8), (4, 8, 12))]
)
def test_the_other_ways_to_group(shapes):
    ends = [int32(ENDS[1])] * (sum(map(len, shapes)) < 6)
    check(
        torch._grouped_mm, *(torch.randn(shape) for shape in shapes), *ends, **NEAR[torch.float32]
    )


@pytest.mark.parametrize("ends", [[5, 2, 8], [2, 5, 20], [-1, 5, 8]])
def test_ends_that_are_out_of_order_act_as_in_eager(ends):
    check(torch._grouped_mm, torch.randn(8, 4), torch.randn(3, 4, 4), int32(ends), grad=False)


def test_rows_of_no_group_do_not_harm_the_others():
    x = torch.randn(9, 4)
    x[7:] = math.nan
    check(
        lambda *given: torch._grouped_mm(*given)[:7],
        x,
        torch.randn(2, 4, 4),
        int32([3, 7]),
        grad=False,
    )


@pytest.mark.parametrize(
    "x,weights,ends",
    [((8, 3), (2, 3, 4), [3, 8]), ((8, 4), (2, 8, 4), [3, 8]), ((8, 4), (2, 4, 4), [8])],
)
def test_a_bad_call_raises_eagers_error(x, weights, ends):
    for device in ("cpu", "xla"):
        with pytest.raises(RuntimeError, match=r"16 bytes|must match|have to match"):
            torch._grouped_mm(
                *(each.to(device) for each in (torch.ones(x), torch.ones(weights), int32(ends)))
            )


@pytest.mark.parametrize("form", ["bfloat16", "int8", "int4", "int4 with 8-bit rows"])
def test_packed_experts_under_new_routings(form):
    limit, group = (8, 32) if "int4" in form else (128, 64)
    integers = torch.randint(-limit, limit, (6, 96, 64 // group, group), dtype=torch.int8)
    scales, zeros = (
        torch.rand(6, 96, 64 // group, 1) / limit,
        torch.randint_like(integers[..., :1], -3, 3),
    )
    stored = (
        [(integers * scales).flatten(2).bfloat16()]
        if form == "bfloat16"
        else [integers, scales, zeros]
    )
    ours = [each.to("xla") for each in stored]

    def multiply(x, ends, weights, scales=None, zeros=None):
        if scales is not None:
            weights = ((weights.float() - zeros.float()) * scales).flatten(2)
        if x.dtype == torch.int8:
            x = (x.float() - 3) * x[:, :1].float().abs().add(1).reciprocal()
        return torch._grouped_mm(x, weights.transpose(1, 2), ends)

    for rows in (4, 70):
        for turn in range(8):
            x = (
                (torch.randn(rows, 64) * 30).to(torch.int8)
                if "rows" in form
                else torch.randn(rows, 64)
            )
            x = x.bfloat16() if form == "bfloat16" else x
            ends = int32([*sorted(random.choices(range(rows + 1), k=5)), rows])
            given, got = (x.to("xla"), ends.to("xla"), *ours), []
            clear_metrics()
            steps = kernels_of(lambda given=given, got=got: got.append(multiply(*given)))
            assert_same(got[0], multiply(x, ends, *stored), **NEAR[got[0].dtype])
            assert turn == 0 or count("UncachedCompile") == 0
        assert ON_XLA or ("grouped_matmul" if form == "bfloat16" else "quantized_matmul") in steps
    assert_same(ours, stored, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_histogram_with_a_range(dtype):
    x = torch.cat(
        [torch.randn(3000) * 3, torch.arange(-20, 20) / 10, torch.tensor([math.nan, math.inf])]
    ).to(dtype)
    for bins, low, high in ((7, -1.3, 2), (33, -1.3, 2), (4, 0, 3), (5, 2, 2)):
        given = x if low < high else x[:-2]
        check(lambda x, r=(bins, low, high): torch.histc(x, *r), given, grad=False, rtol=0, atol=0)


def test_a_mixture_of_experts_trains_as_one_program():
    gradients = []
    for model in on_both("granitemoe"):
        for seed in range(3):
            torch.manual_seed(seed)
            ids = prompt(model, length=12)["input_ids"].to(model.device)
            model.zero_grad()
            clear_metrics()
            model(ids, labels=ids).loss.backward()
            tarry.sync()
        gradients.append([each.grad for each in model.parameters()])
    assert count("UncachedCompile") == 0 and not unlowered()
    assert_same(gradients[1], gradients[0], rtol=1e-3, atol=1e-4)


def test_torchaos_experts():
    from torchao import quantization as q

    model, ours = on_both("granitemoe")
    names = [name for name, each in model.named_parameters() if each.dim() == 3]
    q.quantize_(ours, q.FqnToConfig(dict.fromkeys(names, q.Int8WeightOnlyConfig())), filter_fn=None)
    ids, got = prompt(model)["input_ids"], []
    with torch.no_grad():
        for name in names:
            model.get_parameter(name).copy_(ours.get_parameter(name).dequantize())
        steps = kernels_of(lambda: got.append(ours(ids.to("xla")).logits))
        assert_same(got[0], model(ids).logits, rtol=1e-3, atol=1e-3)
    assert ON_XLA or steps.count("quantized_matmul") == len(names)


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, scale=0.2, enable_gqa=True).transpose(1, 2)


@pytest.mark.parametrize("dtype", NEAR)
@pytest.mark.parametrize("queries,group", [(1, 1), (1, 3), (1, 7), (2, 2), (30, 2)])
def test_attention_with_lengths(dtype, queries, group, jit):
    lengths, q = [1100, 1, 37, 0], torch.randn(4, group, queries, 20, dtype=dtype)
    k, v = torch.randn(2, 4, 1, 1200, 20, dtype=dtype)
    mask = torch.randn(4, 1, queries, 1200, dtype=dtype)
    mask[0, ..., :600] = -math.inf
    want = torch.zeros(4, queries, group, 20, dtype=dtype)
    for i, n in enumerate(lengths):
        k[i, :, n:] = v[i, :, n:] = math.nan
        if n > 0:
            want[i] = attend(
                q[i, None], k[i, None, :, :n], v[i, None, :, :n], mask[i, None, ..., :n]
            )[0]
    given = (each.to("xla") for each in (q, k, v, int32(lengths), mask))
    assert_same(torch.ops.tarry.cached_attention(*given, 0.2), want, **NEAR[dtype])


@pytest.mark.parametrize("dtype", NEAR)
@pytest.mark.parametrize("window", [0, 5, 300])
@pytest.mark.parametrize(
    "sequences", [[(1, 700)], [(1, 9), (0, 0), (70, 70), (2, 33), (120, 500), (1, 1)]]
)
def test_attention_with_a_block_table(dtype, window, sequences, jit):
    page, width = 16, 44
    table = torch.randperm(len(sequences) * width).view(-1, width)
    pools = torch.full((2, table.numel(), 2, page, 24), math.nan, dtype=dtype)
    q = torch.randn(1, 6, sum(n for n, _ in sequences) + 3, 24, dtype=dtype)
    want, ends = torch.zeros_like(q).transpose(1, 2), [0]
    for pages, (queries, keys) in zip(table, sequences, strict=True):
        ends.append(ends[-1] + queries)
        own, positions = torch.randn(2, 1, 2, keys, 24, dtype=dtype), torch.arange(keys)
        pools[:, pages[positions // page], :, positions % page] = own[:, 0].permute(2, 0, 1, 3)
        age = positions[keys - queries :, None] - positions
        rows = slice(*ends[-2:])
        want[:, rows] = attend(q[:, :, rows], *own, (age >= 0) & (age < (window or keys)))
    integers = int32([keys for _, keys in sequences]), int32(ends[1:]), table.int()
    given = (each.to("xla") for each in (q, *pools, *integers))
    assert_same(torch.ops.tarry.paged_attention(*given, 0.2, window), want, **NEAR[dtype])


@pytest.mark.skipif(ON_XLA, reason="XLA's gathers are its own to keep in bounds")
def test_wild_lengths_and_pages_are_clamped():
    for _ in range(20):
        integers = (torch.randint(-9, 40, shape, dtype=torch.int32) for shape in ([3], [3], [3, 2]))
        floats = torch.randn(1, 2, 30, 8), *torch.randn(2, 5, 1, 4, 8)
        check(
            lambda *given: torch.ops.tarry.paged_attention(*given, 0.3, 3),
            *floats,
            *integers,
            grad=False,
            **NEAR[torch.float32],
        )
