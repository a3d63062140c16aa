"""Continuous batching replays a few programs, and answers as eager does."""

import random
import resource

import pytest
import torch
import transformers as hf
from language_models import answers, on_both, small_model
from support import ON_XLA, replays

import tarry
from _tarry.native import C

pytestmark = pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")


@pytest.fixture(autouse=True)
def as_installed(clean_device):
    C.set_jit_mode(C.JitMode.auto)


def prompts(seed, most=8):
    draw = random.Random(seed)
    return [draw.choices(range(2, 96), k=draw.randint(1, 45)) for _ in range(draw.randint(2, most))]


@pytest.mark.parametrize(
    "kind",
    [pytest.param("llama", marks=pytest.mark.every_backend), "gpt2", "gemma3_text", "granitemoe"],
)
def test_the_answers_are_eagers(kind):
    model, ours = on_both(kind)
    given = prompts(0, 3 if ON_XLA else 8)
    assert answers(ours, given) == answers(model, given)
    assert replays() > 0


def test_any_mix_of_requests_replays_the_same_programs():
    model, ours = on_both("llama")
    with tarry.explain() as report:
        for seed in range(16):
            assert answers(ours, prompts(seed)) == answers(model, prompts(seed))
    steps = [graph for graph in report._graphs if graph.name == "batch_step"]
    # Up to 32 tokens are padded to one of eight sizes. A replay's graph is not its first call's.
    assert sum(graph.sizes for graph in steps) <= 16 and sum(graph.runs for graph in steps) > 150
    assert replays() > 250 and "Pad the inputs" not in str(report)


def test_a_small_cache_that_requests_share_and_wait_for():
    model, ours = on_both("llama")
    given = [prompts(1)[0][:1] * 20 + each for each in prompts(2)]
    assert answers(ours, given, tokens=20, num_blocks=14) == answers(model, given, tokens=20)


def test_several_samples_with_their_logprobs():
    model, ours = on_both("llama")
    config = hf.GenerationConfig(
        max_new_tokens=6,
        eos_token_id=-1,
        do_sample=True,
        top_k=5,
        top_p=0.95,
        num_return_sequences=3,
    )
    batching = hf.ContinuousBatchingConfig(
        page_size=8, return_logprobs=True, per_request_processors=True
    )
    outputs = ours.generate_batch(prompts(3, 2), config, batching).values()
    assert len({tuple(each.generated_tokens) for each in outputs}) > 2
    for each in outputs:
        logits = model(torch.tensor([each.prompt_ids + each.generated_tokens])).logits[0, -7:-1]
        scores = hf.TopPLogitsWarper(0.95)(None, hf.TopKLogitsWarper(5)(None, logits))
        want = scores.log_softmax(1)[range(6), each.generated_tokens]
        torch.testing.assert_close(torch.tensor(each.logprobs), want, rtol=1e-3, atol=1e-3)


def test_a_request_that_is_too_long_harms_no_other():
    model, ours = on_both("llama")
    given = prompts(4)
    got = answers(ours, [*given[:1], [5] * 600, *given[1:]])
    assert got.pop(1) == [] and got == answers(model, given)


@pytest.mark.parametrize("kind", ["diffllama", "gemma2"])
def test_other_kinds_of_attention_take_the_ordinary_path(kind):
    model, ours = on_both(kind)
    with tarry.explain() as report:
        assert answers(ours, prompts(5, 3)) == answers(model, prompts(5, 3))
    assert "generate_batch" in str(report) and "Pad the inputs" not in str(report)


def test_the_cache_takes_memory_only_as_it_is_used():
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize()

    model = small_model("llama", max_position_embeddings=2**17).to("xla")
    config, before = hf.GenerationConfig(max_new_tokens=6, eos_token_id=-1), resident()
    with model.continuous_batching_context_manager(config) as manager:
        request = manager.add_request([3, 4, 5])
        assert len(manager.get_result(request, timeout=120).generated_tokens) == 6
        size = manager.batch_processor.cache.cache_tensor.nbytes
        assert 2**29 < size < torch.accelerator.get_memory_info()[1] / 3
        assert resident() - before < 2**28


def test_a_step_copies_no_cache():
    model = small_model("llama").to("xla")
    answers(model, prompts(0))
    with tarry.explain() as report:
        answers(model, prompts(0), num_blocks=4096)
    steps = [graph for graph in report._graphs if graph.name == "batch_step" and graph.compiled]
    cache_bytes = 4096 * 8 * 2 * 2 * 2 * 16 * 4
    assert steps and all(graph.peak_bytes < 1.2 * cache_bytes for graph in steps)
