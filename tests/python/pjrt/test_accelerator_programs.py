"""What makes a program suit an accelerator, as far as XLA's CPU plugin can show it."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
from support import ON_XLA, assert_same, check, clear_metrics, count
from torch import nn

import tarry
from tarry._device import observers

pytestmark = [
    pytest.mark.four_devices,
    pytest.mark.skipif(not ON_XLA, reason="of the PJRT backend"),
]


class Texts(observers.Observer, list):
    def ran(self, run):
        self.append(run.dump("stablehlo"))


@pytest.fixture
def texts():
    observers.everyone.add(found := Texts())
    yield found
    observers.everyone.remove(found)


@pytest.mark.parametrize("fused", [None, True])
def test_a_float32_step_has_no_doubles_and_no_wide_products(texts, fused):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).to("xla")
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    model(torch.arange(8.0, device="xla").view(2, 4)).std().backward()
    optimizer.step()
    assert F.pad(torch.arange(2, device="xla"), (0, 1), value=-100.0).tolist() == [0, 1, -100]
    assert texts and not re.search("f64|ui64", "".join(texts))


def test_adamw_matches_eager_without_doubles():
    weights = [torch.ones(5, device=device, requires_grad=True) for device in ("xla", "cpu")]
    for weight in weights:
        optimizer = torch.optim.AdamW([weight], lr=0.1)
        for _ in range(20):
            weight.grad = weight.detach().sin()
            optimizer.step()
    assert_same(*weights)


@pytest.mark.patches("precision_waits")
def test_the_precision_is_the_one_that_was_set_when_a_product_was_called(texts):
    x, kept = torch.ones(2, 2).to("xla"), []
    for precision in ("medium", "high", "highest"):
        torch.set_float32_matmul_precision(precision)
        kept.append(x @ x)
    tarry.sync(wait=True)
    assert re.findall(r"precision = \[(\w+)", "".join(texts)) == ["DEFAULT", "HIGH", "HIGHEST"]
    assert count("UncachedCompile") == 3


@pytest.mark.patches("determinism_waits")
def test_ops_that_were_called_under_deterministic_algorithms_are_compiled_so(empty_caches):
    x, kept = torch.ones(2).to("xla"), []
    for is_deterministic in (True, True, False):
        torch.use_deterministic_algorithms(is_deterministic)
        kept.append(x + x)
    tarry.sync(wait=True)
    assert count("UncachedCompile") == count("PjrtExecute") == 2


def test_halves_reach_products_as_halves():
    x = torch.ones(2, 2, 8, 8).bfloat16().to("xla")
    text = tarry.dump([x @ x, F.conv2d(x, x), F.scaled_dot_product_attention(x, x, x)], "stablehlo")
    products = re.findall(r"(?:dot_general|convolution).* : \((.*)\) ->", text)
    assert len(products) == 4 and not any("f32" in operands for operands in products)
    assert "HIGHEST" not in text


@pytest.mark.parametrize("queries,keys,masked", [(1024, 1024, False), (601, 900, True)])
def test_long_attention_goes_by_blocks(texts, queries, keys, masked):
    def attend(q, k, v, mask):
        options = {"attn_mask": mask} if masked else {"is_causal": True}
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)

    q, k, v = torch.randn(1, 4, queries, 8), torch.randn(1, 2, keys, 8), torch.randn(1, 2, keys, 8)
    check(attend, q, k, v, torch.rand(queries, keys) > 0.3, rtol=1e-4, atol=1e-4)
    assert "".join(texts).count("stablehlo.while") == 2
    assert f"x{queries}x{keys}xf32" not in "".join(texts).replace(f"1x1x{queries}", "")


def test_offsets_are_compiled_in_until_they_change(empty_caches):
    host = torch.randn(4, 9)
    x = host.to("xla")
    for start in range(6):
        assert_same(x[:, start : start + 3] * 2, host[:, start : start + 3] * 2)
    assert count("UncachedCompile") == 2


def test_a_buffer_of_another_shape_stays_on_the_device():
    x = torch.arange(24.0, device="xla").view(2, 3, 4) + 1
    tarry.sync(wait=True)
    clear_metrics()
    assert x.view(6, 4).sum(0).tolist() == [66, 72, 78, 84]
    assert count("PjrtUpload") == 0


@pytest.mark.parametrize(
    "part", [lambda x: x[7, 9], lambda x: x[3], lambda x: x[:, 5], lambda x: x[2:4, ::3].t()]
)
def test_a_read_moves_little_more_than_it_asks_for(part):
    host = torch.randn(500, 300)
    x = host.to("xla") + 1
    tarry.sync(wait=True)
    clear_metrics()
    assert_same(part(x), part(host + 1))
    assert 0 < count("PjrtDownloadBytes") <= 3 * part(host).nbytes


@pytest.mark.parametrize("bad", [0, 2, 4])
def test_steps_that_were_launched_behind_a_failure_stand(bad):
    """The product keeps the device busy, so that the later steps are launched before it fails."""
    slow, total, rows = (
        torch.randn(700, 700).to("xla"),
        torch.zeros(3).to("xla"),
        torch.eye(3).to("xla"),
    )

    errors = 0
    for i in range(10):
        try:
            index = torch.tensor([7 * (i == bad)]).to("xla") + (slow @ slow @ slow).isnan().any()
            total.add_(rows[index][0])
            rows.mul_(2)
            tarry.sync()
        except IndexError:
            errors += 1
    assert_same((errors, total[0].item(), rows), (1, 2.0**9 - 1, torch.eye(3) * 2**9))


@pytest.mark.patches("momentum_starts_at_zero")
@pytest.mark.parametrize(
    "kind,settings,syncs",
    [
        ("AdamW", {}, False),
        ("AdamW", {}, True),
        ("RMSprop", {"momentum": 0.5}, False),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, False),
    ],
)
def test_the_first_step_is_the_same_program_as_the_later_ones(kind, settings, syncs, empty_caches):
    """The weight's state is large enough for the device to make its zeros."""
    host, results = nn.Linear(200, 100), []
    for model in (copy.deepcopy(host).to("xla"), host):
        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=1e-3, **settings)
        tarry.sync()
        for _ in range(3):
            model(torch.ones(2, 200).to(model.bias.device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if syncs:
                tarry.sync()
        results.append([model.state_dict(), optimizer.state_dict()["state"]])
    assert_same(*results, rtol=1e-4, atol=1e-4)
    assert count("UncachedCompile") == 1


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("shape,dim,k", [((2, 40000), 1, 50), ((2049, 3), 0, 256), ((1025,), 0, 1)])
def test_the_top_of_a_long_row_is_found_by_chunks(texts, shape, dim, k, largest):
    x = torch.randperm(math.prod(shape)).float().view(shape)
    x.view(-1)[7] = math.nan
    check(lambda x: x.topk(k, dim, largest), x)
    assert "".join(texts).count("stablehlo.sort") > 1


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_bytes_reach_a_product_as_bytes(texts, dtype):
    a, b = torch.randint(256, (24, 32)).to(dtype), torch.randint(256, (32, 16)).to(torch.int8)
    check(torch._int_mm, a, b)
    assert "(tensor<24x32xi8>, tensor<32x16xi8>) -> tensor<24x16xi32>" in "".join(texts)
