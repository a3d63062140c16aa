"""Exporting and saving models whose state has tensor subclasses, as torchao's quantised ones do."""

import copy
import io
import json

import custom_ops
import pytest
import torch
import transformers
from custom_ops import calls_of
from engine.test_quantization import CONFIGS, assert_close, assert_integer_kernels, quantized
from support import assert_same, run_python
from torch import nn
from torch.export import Dim
from torch.testing._internal.two_tensor import TwoTensor
from torchao import quantization as q

import tarry

RECIPES = {**CONFIGS, "float8 weights": q.Float8WeightOnlyConfig()}
pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")


def reloaded(program, folder):
    tarry.export(program).save(folder)
    nodes = json.dumps(json.loads((folder / "tarry.json").read_text())["program"]["graph"])
    assert "torchao::" not in nodes and "export::" not in nodes
    return tarry.load(folder)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_is_saved_quantized(name, dtype, tmp_path):
    model, x = quantized(RECIPES[name], dtype), torch.randn(3, 7, 96).to(dtype)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}])
    loaded = reloaded(program, tmp_path)
    assert (tmp_path / "data/0.weight.qdata").stat().st_size < 96 * 160 + 256
    assert "custom_call" not in loaded.stablehlo() or name == "float8 weights"
    for given in (x, x[:1, :1], x.repeat(2, 2, 1)):
        assert_close(tarry.export(program).module()(given), model(given))
        assert_close(loaded.module()(given), model(given))
    moved = x.to("xla")
    assert_close(loaded.module()(moved), model(x))
    if name in CONFIGS:
        assert_integer_kernels(lambda: loaded.module()(moved).cpu(), 2)


def through_pytorchs_file(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


ROUTES = {
    "strict": lambda model, x: torch.export.export(model, (x,), strict=True),
    "functionalized": lambda model, x: torch.export.export(model, (x,)).run_decompositions({}),
    "decomposed": lambda model, x: torch.export.export(model, (x,)).run_decompositions(),
    "from a file": lambda model, x: through_pytorchs_file(torch.export.export(model, (x,))),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["int8", "int4"])
def test_each_route_from_pytorch(name, route, tmp_path):
    model, x = quantized(RECIPES[name]), torch.randn(3, 96)
    assert_close(reloaded(ROUTES[route](model, x), tmp_path).module()(x), model(x))


def test_a_language_model_with_tied_embeddings_loads_without_torchao(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, use_cache=False, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.arange(9)[None]
    q.quantize_(model, RECIPES["int4"])
    q.quantize_(model, RECIPES["int4 weights"], lambda each, _: isinstance(each, nn.Embedding))
    model.lm_head.weight = model.model.embed_tokens.weight
    module = reloaded(torch.export.export(model, (tokens,)), tmp_path / "bundle").module()
    assert module.lm_head.weight.qdata is module.model.embed_tokens.weight.qdata
    (tmp_path / "torchao.py").write_text("raise ImportError")
    (tmp_path / "run.py").write_text(
        "import sys, torch, tarry\n"
        "print(tarry.load(sys.argv[1]).module()(torch.arange(9)[None]).logits.tolist())"
    )
    result = run_python(tmp_path / "run.py", tmp_path / "bundle")
    assert result.returncode == 0, result.stderr
    assert_close(torch.tensor(json.loads(result.stdout)), model(tokens).logits)


class Around(nn.Module):
    def __init__(self, body, inner):
        super().__init__()
        self.body, self.inner = body, inner
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.body(self.inner, x) + self.calls


BODIES = {
    "no_grad": torch.no_grad()(lambda inner, x: inner(x)),
    "autocast": torch.autocast("cpu")(lambda inner, x: inner(x)),
    "before cond": lambda inner, x: torch.cond(
        x.sum() > 0, lambda y: y + 1, lambda y: -y, (inner(x),)
    ),
    "dequantized": lambda inner, x: x @ inner[0].weight.dequantize().t(),
    "an effect": lambda inner, x: (custom_ops.note(x, "in"), inner(x))[1],
}


@pytest.mark.filterwarnings("ignore:This program is not one StableHLO")
@pytest.mark.parametrize("body", BODIES)
def test_quantized_layers_within_other_constructs(body, tmp_path):
    model, x = Around(BODIES[body], quantized(RECIPES["int4"])), torch.randn(3, 96)
    module = reloaded(torch.export.export(copy.deepcopy(model), (x,)), tmp_path).module()
    for given in (x, -x):
        (got, got_calls), (want, calls) = calls_of(module, given), calls_of(model, given)
        assert_close(got, want)
        assert got_calls == calls


class Pairs(nn.Module):
    """`TwoTensor` acts in `__torch_dispatch__`, so the exported ops take it whole."""

    def __init__(self, result):
        super().__init__()
        self.result = result
        self.weight = nn.Parameter(TwoTensor(torch.eye(4), torch.ones(4, 4)), requires_grad=False)
        self.register_buffer("total", TwoTensor(torch.zeros(4), torch.ones(4)))

    def forward(self, x):
        self.total.add_(x.sum(0))
        return self.result(x @ self.weight.t().chunk(2, 1)[1] + self.total[:2])


def test_a_subclass_that_ops_take_whole(tmp_path):
    model, reference, x = Pairs(lambda y: y.a * y.b), Pairs(lambda y: y.a * y.b), torch.randn(3, 4)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: Dim.AUTO}])
    before = model.total.clone()
    modules = tarry.export(program).module(), reloaded(program, tmp_path).module()
    for given in (x, x.repeat(2, 1)):
        want = reference(given)
        assert_same([module(given) for module in modules], [want, want])
    assert_same(model.total.b, before.b)


def test_a_subclass_that_is_returned_is_refused_by_name(tmp_path):
    exported = tarry.export(torch.export.export(Pairs(lambda y: y), (torch.ones(3, 4),)))
    with pytest.raises(NotImplementedError, match=r"cannot be saved: weight is a .*TwoTensor"):
        exported.save(tmp_path / "new/bundle")
    assert not any(tmp_path.iterdir())


UNSAVED = {
    "sparse_coo": lambda: torch.eye(2).to_sparse(),
    "meta": lambda: torch.empty(2, device="meta"),
    "uint4": lambda: torch.zeros(2, dtype=torch.uint8).view(torch.uint4),
}


@pytest.mark.parametrize("kind", UNSAVED)
def test_other_state_that_no_file_can_hold_is_refused_by_name(kind, tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("odd", torch.zeros(2))
    exported = tarry.export(torch.export.export(model, (torch.ones(2),)))
    exported.module().odd = UNSAVED[kind]()
    with pytest.raises(NotImplementedError, match=f"cannot be saved: odd .*{kind}"):
        exported.save(tmp_path / "bundle")
    assert not any(tmp_path.iterdir())
