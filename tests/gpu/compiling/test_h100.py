"""What XLA makes of our programs for an H100. Those marked `sweep` are the sample that it runs."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
import train_sharded
import transformers
import workloads
from ops.test_ops import CASES
from support import run
from torch import nn
from torch.utils.checkpoint import checkpoint

import tarry

HALVES = {torch.bfloat16: "bf16", torch.float16: "f16"}
sample = pytest.mark.sweep


def assert_on_tensor_cores(program, element="bf16"):
    products = program.products()
    assert products
    assert {types for _, *both in products for types in both} == {element}
    assert {route for route, *_ in products} <= {"cublas", "cudnn", "triton"}


def on_device(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype).to("xla").requires_grad_()


def with_gradients(function, *arguments):
    result = function(*arguments)
    return result, torch.autograd.grad(result, arguments, torch.randn(result.shape).to(result))


@pytest.mark.parametrize("name", CASES)
def test_each_op_compiles(name, compiled):
    function, *arguments = CASES[name]
    programs = compiled(run, function, arguments, "xla", True)
    assert programs and all("ENTRY" in program.hlo for program in programs)


@sample
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "function,shapes",
    [
        (F.linear, [(4, 64, 256), (128, 256), (128,)]),
        (F.conv2d, [(4, 32, 28, 28), (64, 32, 3, 3), (64,)]),
        (F.scaled_dot_product_attention, [(2, 4, 128, 64)] * 3),
    ],
    ids=["linear", "convolution", "attention"],
)
def test_halves_take_the_tensor_cores(function, shapes, dtype, compiled):
    (program,) = compiled(with_gradients, function, *(on_device(*s, dtype=dtype) for s in shapes))
    assert_on_tensor_cores(program, HALVES[dtype])


@sample
def test_division_is_rounded_as_eagers_is(compiled):
    x, y = (torch.rand(999).to("xla") for _ in range(2))
    (program,) = compiled(lambda: x / y)
    assert "div.rn.f32" in program.ptx and "div.full" not in program.ptx


@sample
def test_long_attention_never_holds_all_its_scores(compiled):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    (program,) = compiled(with_gradients, attend, *(on_device(1, 2, 4096, 32) for _ in range(3)))
    assert_on_tensor_cores(program)
    assert program.temporary_bytes < 2 * 4096 * 4096


@sample
def test_checkpoints_save_memory(compiled):
    def block():
        return nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64))

    blocks, x = nn.ModuleList(block() for _ in range(8)).to("xla"), torch.randn(4096, 64).to("xla")

    def step(call):
        y = x
        for each in blocks:
            y = y + call(each, y)
        return torch.autograd.grad(y.square().mean(), list(blocks.parameters()))

    (plain,) = compiled(step, lambda each, y: each(y))
    (saving,) = compiled(step, lambda each, y: checkpoint(each, y, use_reentrant=False))
    assert saving.temporary_bytes < 0.5 * plain.temporary_bytes


def largest(programs):
    return max(programs, key=lambda program: len(program.hlo))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[sample] * (name == "mlp_train")) for name in workloads.WORKLOADS],
)
def test_benchmark_steps(name, compiled):
    step = workloads.WORKLOADS[name]("xla", torch.autocast("xla", torch.bfloat16))
    step(0)
    if name == "gpt2_decode":
        # Each token has sizes of its own, and the prompt is like them.
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
        step = torch.no_grad()(lambda _: model(torch.ones(1, 16).long().to("xla")).logits)
        model.to("xla", torch.bfloat16).eval()
    program = largest(compiled(step, 1))
    assert "f64[" not in program.hlo
    if name not in ("nbody", "stencil"):
        assert ("loop", "bf16", "bf16") not in program.products()
        assert sum(types == ["bf16"] * 2 for _, *types in program.products()) > 0.8 * len(
            program.products()
        )
    if isinstance(step, workloads.Training):
        assert "input_output_alias" in program.hlo
        assert program.donated_bytes >= 3 * sum(weight.nbytes for weight in step.weights)


@pytest.mark.parametrize(
    "parallel",
    [
        pytest.param(each, marks=[sample] * (each == "fsdp+tensor"))
        for each in train_sharded.PARALLEL
    ],
)
def test_sharded_steps_on_eight_cards(parallel, compiled):
    mesh, model = tarry.Mesh({"data": 4, "model": 2}), train_sharded.small_llama().to("xla")
    train_sharded.shard_model(model, mesh, parallel)
    # No activation of such a batch has as many elements as a part of a weight.
    tokens = torch.randint(64, (8 * 5, 7)).to("xla")
    tarry.shard(tokens, mesh, (train_sharded.batch_axes(parallel), None))
    (program,) = compiled(train_sharded.train, model, [tokens])
    assert "num_partitions=8" in program.hlo and program.collectives
    exchanged = [
        math.prod(map(int, re.findall(r"\d+", shape.partition("[")[2])))
        for kind, shape, *_ in program.collectives
        if kind == "all-to-all"
    ]
    assert all(count % (5 * 7) == 0 for count in exchanged), program.collectives
    assert program.donated_bytes > 0


@sample
@pytest.mark.parametrize("allows_tf32", [True, False])
def test_convolutions_follow_cudnns_setting(allows_tf32, compiled, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allows_tf32)
    x, weight = (
        on_device(*shape, dtype=torch.float32) for shape in [(4, 32, 9, 9), (32, 32, 3, 3)]
    )
    (program,) = compiled(F.conv2d, x, weight)
    assert ("highest" in program.text.lower()) != allows_tf32


@sample
def test_a_product_of_bytes_takes_the_tensor_cores(compiled):
    a, b = (torch.ones(256, 256, dtype=torch.int8).to("xla") for _ in range(2))
    (program,) = compiled(torch._int_mm, a, b)
    assert_on_tensor_cores(program, "s8")


@sample
def test_merged_products_of_halves_write_halves(compiled):
    x, *weights = (on_device(256, 256) for _ in range(4))
    (program,) = compiled(lambda: [F.linear(x, weight) for weight in weights])
    assert "f32[" not in program.hlo.partition("ENTRY")[2]


@sample
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_deterministic_algorithms_have_no_atomic_sums(is_deterministic, compiled):
    table, rows = torch.zeros(7, 64).to("xla"), torch.ones(999, 64).to("xla")
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        (program,) = compiled(table.index_add, 0, torch.randint(7, (999,)).to("xla"), rows)
    finally:
        torch.use_deterministic_algorithms(False)
    assert bool(re.search(r"(atom|red)\.\S*add", program.ptx)) != is_deterministic
