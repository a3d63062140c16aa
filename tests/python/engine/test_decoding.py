"""What makes a language model's tokens quick changes none of its results."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import ON_XLA, assert_same, count, kernels_of
from torch import nn

import tarry
from _tarry.native import C

pytestmark = [
    pytest.mark.skipif(ON_XLA, reason="these are the CPU engine's"),
    pytest.mark.filterwarnings("ignore:Tarry keeps recompiling"),
]
NEAR = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("rows", [1, 2, 5, 16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_of_one_input_run_as_one_step(rows, dtype):
    weights = [torch.randint(-3, 4, (n, 200)).to(dtype) for n in (300, 97, 130)]
    ours = [each.to("xla") for each in weights]

    def project(x, weights):
        return [F.linear(x, each) for each in weights]

    for _ in range(5):
        x, got = torch.randint(-1, 2, (rows, 200)).to(dtype), []
        steps = kernels_of(lambda x=x, got=got: got.extend(project(x.to("xla"), ours)))
        assert_same(got, project(x, weights), rtol=0, atol=0)
    assert len(steps) == 1 and "2 more of the same input" in steps[0]


def attend(query, key, value, caches, position):
    for cache, new in zip(caches, (key, value), strict=True):
        cache.index_copy_(2, position, new)
    is_filled = torch.arange(caches[0].shape[2], device=query.device) <= position
    keys, values = (each[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for each in caches)
    return F.scaled_dot_product_attention(query, keys, values, is_filled[None])


def decode(device, batch, dtype, spoil=lambda step, caches, new: None):
    noise = torch.Generator().manual_seed(0)
    caches = [torch.zeros(batch, 2, 300, 32, dtype=dtype, device=device) for _ in range(2)]
    for step in range(8):
        query, *new = (torch.randn(batch, h, 1, 32, generator=noise).to(dtype) for h in (6, 2, 2))
        spoil(step, caches, new)
        tarry.sync()
        position = torch.tensor([5 * step], device=device)
        yield attend(*(each.to(device) for each in (query, *new)), caches, position).cpu()


@pytest.mark.parametrize("batch", [1, 3, 16])
@pytest.mark.parametrize("dtype,tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_a_static_cache_with_shared_heads(batch, dtype, tolerance):
    got, want = (list(decode(device, batch, dtype)) for device in ("xla", "cpu"))
    assert_same(got, want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("first_step", [0, 5])
def test_a_hidden_nan_in_a_static_cache_shows_as_in_eager(which, first_step):
    def spoil(step, caches, _):
        if step in (first_step, first_step + 2):
            caches[which][0, 1, 290, 7] = torch.nan if step == first_step else 0

    got, want = (list(decode(device, 2, torch.float32, spoil)) for device in ("xla", "cpu"))
    assert want[first_step].isnan().any() and not want[-1].isnan().any()
    assert_same(got, want)


def test_a_nan_that_a_cache_was_given_still_shows_once_it_is_hidden():
    def run(device):
        caches = [torch.zeros(1, 2, 300, 32, device=device) for _ in range(2)]
        query, new = torch.ones(1, 6, 1, 32, device=device), torch.ones(1, 2, 1, 32, device=device)
        for position, factor in [(0, 1), (1, 1), (280, torch.nan), (2, 1), (280, 1), (3, 1)]:
            value, position = new * factor, torch.tensor([position], device=device)
            tarry.sync()
            yield attend(query, new, value, caches, position).cpu()

    assert_same(list(run("xla")), list(run("cpu")))


def test_shared_heads_are_not_copied():
    caches = [torch.zeros(1, 2, 4096, 64, device="xla") for _ in range(2)]
    new = [torch.ones(1, heads, 1, 64, device="xla") for heads in (6, 2, 2)]
    position, kept = torch.tensor([3], device="xla"), []
    tarry.sync()
    with tarry.explain() as report:
        kept.append(attend(*new, caches, position))
        tarry.sync()
    (graph,) = report._graphs
    # The peak includes the two caches. A copy of either for each head would be three more.
    assert 2 * caches[0].nbytes < graph.peak_bytes < 3 * caches[0].nbytes


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(24), nn.Linear(24, 64), nn.Linear(64, 24)

    def forward(self, x):
        y = self.norm(x)
        x = x + (y @ y.mT).softmax(-1) @ y
        return x + self.down(F.silu(self.up(x)) * 0.5).tanh()


class Layers(nn.Module):
    """Its first and last weights are tied, and it counts its calls in place."""

    def __init__(self, depth=8):
        super().__init__()
        self.table = nn.Embedding(50, 24)
        self.layers = nn.ModuleList(Layer() for _ in range(depth))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens, last=None):
        self.calls += 1
        states = [self.table(tokens)]
        for layer in self.layers:
            states.append(layer(states[-1]))
        logits = F.linear(states[-1], self.table.weight) + self.calls
        return states[3], logits if last is None else logits.index_select(0, last + 0)


@pytest.fixture
def models(empty_caches):
    C.set_jit_mode(C.JitMode.auto)
    model = Layers()
    return copy.deepcopy(model).to("xla"), model


def test_new_sizes_plan_one_layer_for_all(models):
    ours, model = models
    for length in range(5, 14):
        tokens, before = torch.randint(50, (length,)), count("SegmentCompile")
        assert_same(ours(tokens.to("xla")), model(tokens), **NEAR)
    assert 0 < count("SegmentCompile") - before < len(model.layers)
    assert ours.calls.item() == 9


def test_much_work_in_layers_is_compiled_at_first_sight():
    C.set_jit_mode(C.JitMode.auto)
    C.clear_caches()
    weights = [torch.full((8,), 0.5).to("xla") for _ in range(8)]
    for rows, is_compiled in ((10, False), (100_000, True)):
        x = torch.ones(rows, 8).to("xla")

        def layers(x=x):
            for weight in weights:
                for _ in range(4):
                    x = (x * weight).sin() + 1
            return x.cpu()

        assert any("fused" in name for name in kernels_of(layers)) == is_compiled
        C.clear_caches()


def test_sizes_that_stay_get_a_whole_plan(models):
    ours, model = models
    inputs = [torch.randint(50, (length,)) for length in [5, 6, *[7] * 40]]
    for tokens in inputs:
        assert_same(ours(tokens.to("xla")), model(tokens), **NEAR)
    assert count("SegmentCompile") > 0 and count("UncachedCompile") == 3


def test_a_failure_in_the_last_segment_loses_nothing(models):
    ours, model = models
    for length, last in [(5, 0), (6, 1), (7, 2), (8, 8), (9, 3)]:
        arguments = torch.randint(50, (length,)), torch.tensor([last])
        if last < length:
            assert_same(ours(*(each.to("xla") for each in arguments)), model(*arguments), **NEAR)
            continue
        model.calls += 1
        with pytest.raises(IndexError):
            ours(*(each.to("xla") for each in arguments))[1].cpu()
    assert count("SegmentCompile") > 0
    assert_same(ours.state_dict(), model.state_dict())


def test_gradients_at_new_sizes(models):
    for length in range(5, 10):
        tokens, gradients = torch.randint(50, (length,)), []
        for model in models:
            with torch.enable_grad():
                loss = model(tokens.to(model.calls.device))[1].sin().mean()
                tarry.sync()
                gradients.append(torch.autograd.grad(loss, model.parameters()))
            tarry.sync()
        assert_same(*gradients, **NEAR)
