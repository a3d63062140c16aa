"""Both printers, read by jaxlib: it parses each, and runs each against eager."""

import math
import re

import numpy as np
import pytest
import torch
from ops.test_ops import CASES, SPECIAL
from support import assert_same
from torch.utils._pytree import tree_leaves

import tarry

jax = pytest.importorskip("jax")
jax.config.update("jax_enable_x64", True)
import run_with_jax as run_with_jax_example  # noqa: E402
from jax.extend.backend import get_backend  # noqa: E402
from jaxlib import _hlo, _jax  # noqa: E402


def from_hlo(text):
    return _jax.mlir.hlo_to_stablehlo(
        _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    )


def run_with_jax(module, arrays):
    """With XLA's default options, as anybody who is given the text would."""
    backend = get_backend("cpu")
    program = backend.compile_and_load(module, backend.devices()[:1], _jax.CompileOptions())
    results = program.execute([jax.device_put(array, backend.devices()[0]) for array in arrays])
    return [torch.from_numpy(np.array(result)) for result in results]


def through_text(function, tensors, format, differentiate=True):
    """All arguments are cut from one float64 tensor, which is then the only parameter."""
    packed = torch.cat([t.double().flatten() for t in tensors] + [torch.zeros(1)])

    def call(source):
        pieces = source[:-1].split([t.numel() for t in tensors])
        arguments = [
            torch.empty_like(t, device=source.device).copy_(piece.view(t.shape))
            for t, piece in zip(tensors, pieces, strict=True)
        ]
        for argument in arguments:
            argument.requires_grad_(argument.is_floating_point())
        results = tree_leaves(function(*arguments))
        smooth = [r for r in results if r.requires_grad]

        if smooth and differentiate:
            wanted = [a for a in arguments if a.requires_grad]
            results += torch.autograd.grad(
                smooth, wanted, [r.detach().sin() for r in smooth], materialize_grads=True
            )
        return [r.detach().float() if r.dtype == torch.bfloat16 else r.detach() for r in results]

    text = tarry.dump(call(packed.to("xla")), format)
    assert "custom_call" not in text and "custom-call" not in text
    module = from_hlo(text) if format == "hlo" else text
    arrays = [packed.numpy()] * ("%arg0" in text or "parameter(0)" in text.split("ENTRY")[-1])
    return run_with_jax(module, arrays), call(packed)


@pytest.mark.parametrize("name", CASES)
def test_every_lowering_and_its_gradient(name):
    function, *arguments = CASES[name]
    format = "hlo" if list(CASES).index(name) % 2 or "conv" in name else "stablehlo"
    # The gradient of a product reads a value, which would split the graph.
    differentiate = not name.startswith(("prod", "whole_reductions"))
    assert_same(*through_text(function, arguments, format, differentiate), rtol=2e-4, atol=2e-4)


NORMAL = SPECIAL[(SPECIAL == 0) | ~(SPECIAL.abs() < 1e-38)]
EXACT = {
    "plus zero": lambda x: x + 0,
    "times zero": lambda x: x * 0,
    "minus itself": lambda x: x - x,
    "by a constant": lambda x: x / 3,
    "by a row": lambda x: x[:, None] / x[None, 20:30],
    "twice divided": lambda x: x / 1.7 / 7.3,
    "two constants": lambda x: (x + 1e8) - 1e8,
    "bfloat16": lambda x: x.bfloat16().float(),
    "float16": lambda x: x.half().float(),
    "float32": lambda x: (x.double() / 3).float().double(),
    "halves": lambda x: ((x.bfloat16() + 1) * 3 - 0.1).float(),
    "maximum": lambda x: torch.maximum(x, x.flip(0)) + x.amax(),
    "root of a square": lambda x: (x * x).sqrt().isinf().float(),
    "log of exp": lambda x: x.exp().log().isinf().float(),
    "whole logarithms": lambda x: (2 ** x[20:].round()).log2(),
}


@pytest.mark.parametrize("format", ["stablehlo", "hlo"])
@pytest.mark.parametrize("name", EXACT)
def test_xla_keeps_eagers_arithmetic(name, format):
    x = torch.cat([NORMAL, torch.randn(500) * 8])
    (got,), (want,) = through_text(lambda x: EXACT[name](x.detach()), [x], format)
    assert_same(got, want, rtol=0, atol=0)
    assert torch.equal(got[want == 0].signbit(), want[want == 0].signbit())


def test_erf_of_doubles():
    x = torch.cat(
        [torch.linspace(-7, 7, 3001, dtype=torch.float64), torch.tensor([math.inf, 1e-30])]
    )
    assert_same(*through_text(lambda x: x.detach().erf(), [x], "stablehlo"), rtol=1e-14, atol=0)


@pytest.mark.parametrize("format", ["stablehlo", "hlo"])
def test_random_numbers_are_the_devices_own(format):
    drawn = [
        f(50, dtype=t, device="xla")
        for f in (torch.rand, torch.randn)
        for t in (torch.float32, torch.float64)
    ]
    text = tarry.dump(drawn, format)
    assert_same(
        run_with_jax(from_hlo(text) if format == "hlo" else text, []), [t.cpu() for t in drawn]
    )


@pytest.mark.parametrize("format", ["stablehlo", "hlo"])
def test_a_file_name_stays_text(format):
    scope = {"x": torch.ones(2, 3).to("xla")}
    exec(compile("\ny = x.cumprod(1) * x", 'a"}) \\\né.py', "exec"), scope)
    text = tarry.dump(scope["y"], format)
    assert "aten::cumprod" in text and ("source_line=2" in text or '.py":2:0' in text)
    if format == "hlo":
        assert "custom-call" in _hlo.hlo_module_from_text(text).to_string()
    else:
        assert _jax.mlir.serialize_portable_artifact(text, "1.0.0")


def test_parameters_and_results_have_the_tensors_shapes():
    x, w = torch.randn(4, 3), torch.randn(3, 5)
    here = x.to("xla")
    text = tarry.dump([(here @ w.to("xla")).t(), here], "stablehlo")
    assert_same(run_with_jax(text, [x.numpy(), w.numpy()]), [(x @ w).t(), x])


@pytest.mark.parametrize("format", ["stablehlo", "hlo"])
def test_random_numbers_and_long_attention_as_text(format):
    """The text draws with 32-bit products, and attends in a loop."""
    q = torch.randn(1, 1, 1100, 4, device="xla")
    results = [
        torch.rand(5, 7, device="xla"),
        torch.nn.functional.scaled_dot_product_attention(q, q, q),
    ]
    text = tarry.dump(results, format)
    assert "while" in text and not re.search("ui?64", text)
    got = run_with_jax(from_hlo(text) if format == "hlo" else text, [])
    assert_same(results, got, rtol=1e-4, atol=1e-4)


class Applies(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def exported(function, *arguments):
    return tarry.export(torch.export.export(Applies(function), arguments))


def test_an_export_takes_its_seed_as_a_last_parameter(tmp_path):
    x = torch.zeros(2000)
    program = exported(lambda x: (torch.rand_like(x) + x, torch.rand_like(x)), x)
    first, again, other, high = (
        torch.stack(run_with_jax(program.stablehlo(), [x.numpy(), np.int64(seed)]))
        for seed in (1, 1, 2, 1 + 2**40)
    )
    assert torch.equal(first, again)
    draws = torch.cat([first, other, high])
    assert (draws.corrcoef() - torch.eye(6)).abs().max() < 0.1
    assert (draws.mean(1) - 0.5).abs().max() < 0.05

    program.save(tmp_path)
    first_run, second_run = (run_with_jax_example.run(tmp_path, [x.numpy()]) for _ in range(2))
    assert not np.array_equal(first_run, second_run)
    assert np.array_equal(run_with_jax_example.run(tmp_path, [x.numpy(), np.int64(1)]), first)


def test_an_exports_bad_index_shows_in_every_result():
    x, index = torch.arange(3.0), torch.tensor([2])
    text = exported(lambda x, i: (x[i], x.argmax()), x, index).stablehlo()
    assert run_with_jax(text, [x.numpy(), index.numpy()]) == [2, 2]
    picked, place = run_with_jax(text, [x.numpy(), np.array([3])])
    assert picked.isnan() and place == torch.iinfo(torch.int64).min
