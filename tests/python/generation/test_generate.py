"""Transformers' `generate` replays its steps, with nothing but the import, as it runs in eager."""

import copy
import functools
import gc
import threading
import weakref

import peft
import pytest
import torch
import transformers as hf
from language_models import (
    assert_generates_as_eager,
    contents,
    generate,
    on_both,
    prompt,
    small_model,
)
from support import ON_XLA, clear_metrics, count, kernels_of, replays
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.auto import modeling_auto

import tarry
from _tarry.native import C
from tarry._device.observers import Observer, everyone

pytestmark = pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")


@pytest.fixture(autouse=True)
def as_installed(clean_device):
    C.set_jit_mode(C.JitMode.auto)


@pytest.fixture
def python_runs():
    """Why each step of a model ran its Python, or a whole call took the ordinary path."""
    reasons = []

    class Watcher(Observer):
        def ran_python(self, function, reason):
            reasons.extend([reason] * (function == "decode"))

        def generated_without_replays(self, function, reason, can_be_helped):
            reasons.append(reason)

    everyone.add(watcher := Watcher())
    yield reasons
    everyone.remove(watcher)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("llama", marks=pytest.mark.every_backend),
        *("gpt2", "mistral", "gemma3_text", "granitemoe", "bloom", "t5", "bart", "whisper"),
    ],
)
def test_each_step_replays_whatever_the_prompt(kind, python_runs):
    models = on_both(kind)
    assert_generates_as_eager(models, prompt(models[0], length=11))
    for length, padding in ((11, 3), (4, 0), (30, 9)):
        python_runs.clear()
        assert_generates_as_eager(models, prompt(models[0], length=length, padding=padding))
        # An encoder's length is a shape of the step.
        assert len(python_runs) <= (2 if kind in ("t5", "bart") else 0), python_runs


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "t5"])
def test_beams(kind, python_runs):
    models = on_both(kind)
    options = {"num_beams": 3, "num_return_sequences": 2, "output_scores": True}
    assert_generates_as_eager(models, prompt(models[0], padding=2), **options)
    assert len(python_runs) == 2, python_runs


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma3_text"])
@pytest.mark.parametrize("options", [{}, {"output_hidden_states": True}])
def test_a_text_that_outgrows_its_buffers(kind, options, python_runs):
    models = on_both(kind)
    inputs = prompt(models[0], length=185, padding=5)
    assert_generates_as_eager(
        models, inputs, max_new_tokens=280 if kind == "mistral" else 80, **options
    )
    assert len(python_runs) <= 6


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_cache_serves_several_turns(kind, python_runs):
    models = on_both(kind)
    caches = [hf.DynamicCache(config=model.config) for model in models]
    layers, ids = list(caches[1].layers), torch.zeros(1, 0, dtype=torch.long)
    for turn in range(3):
        ids = torch.cat([ids, torch.randint(2, 96, (1, 3 + turn))], 1)
        want, got = (
            generate(m, {"input_ids": ids}, cache=c) for m, c in zip(models, caches, strict=True)
        )
        assert got.cache is caches[1] and got.cache.layers == layers
        assert got.sequences.tolist() == want.sequences.tolist()
        torch.testing.assert_close(contents(got.cache), contents(want.cache), rtol=1e-3, atol=1e-3)
        ids = want.sequences
    assert len(python_runs) == 2, python_runs
    assert all(layer.keys.untyped_storage().nbytes() == layer.keys.nbytes for layer in layers)


@pytest.mark.parametrize("kind", ["llama", "whisper"])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_static_cache(kind, beams, python_runs):
    models = on_both(kind)
    inputs = prompt(models[0], padding=2)
    assert_generates_as_eager(models, inputs, cache_implementation="static", num_beams=beams)
    assert len(python_runs) <= 3, python_runs


@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": list(range(40, 70))},
        {"eos_token_id": list(range(10, 90)), "min_new_tokens": 6, "output_scores": True},
        {"eos_token_id": list(range(10, 90)), "min_length": 12},
        {"repetition_penalty": 1.7, "output_scores": True},
        {"no_repeat_ngram_size": 1, "output_scores": True},
        {
            "forced_eos_token_id": 55,
            "suppress_tokens": list(range(48)),
            "begin_suppress_tokens": [50],
        },
        {"prefix_allowed_tokens_fn": lambda row, ids: [len(ids) + row, 60]},
        {"prefill_chunk_size": 3},
        {"do_sample": True, "top_p": 1e-6, "temperature": 0.7, "output_scores": True},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(options, python_runs):
    models = on_both("llama")
    assert_generates_as_eager(models, prompt(models[0], padding=2), **options)
    assert len(python_runs) <= 2


def test_prompts_on_the_cpu_or_as_embeddings():
    model, ours = on_both("llama")
    ids, options = torch.randint(2, 96, (2, 5)), {"max_new_tokens": 9, "do_sample": False}
    assert torch.equal(ours.generate(ids, **options), model.generate(ids, **options))
    assert_generates_as_eager((model, ours), {"inputs_embeds": torch.randn(2, 5, 64)})


def test_the_users_callbacks_see_what_they_would_have():
    def seen_by_callbacks(model):
        seen, cache = [], hf.DynamicCache()

        class Streamer:
            def put(self, tokens):
                seen.append(tokens.tolist())

            def end(self):
                seen.append("end")

        def process(ids, scores):
            seen.append((ids.tolist(), cache.get_seq_length(), cache.layers[0].keys.shape))
            return scores

        def stop(ids, scores):
            seen.append((ids.tolist(), len(scores)))
            return torch.tensor([ids.shape[1] > 9, ids.shape[1] > 12], device=ids.device)

        callbacks = {
            "logits_processor": [process],
            "stopping_criteria": [stop],
            "streamer": Streamer(),
        }
        generate(model, inputs, cache=cache, output_scores=True, eos_token_id=95, **callbacks)
        return seen

    model, ours = on_both("llama")
    inputs = prompt(model)
    assert seen_by_callbacks(ours) == seen_by_callbacks(model) and replays() > 0


def test_an_interruption_leaves_the_users_cache_whole():
    def stop(ids, scores):
        if ids.shape[1] == 13:
            raise KeyboardInterrupt
        return False

    models, caches = on_both("llama"), [hf.DynamicCache(), hf.DynamicCache()]
    inputs = prompt(models[0])
    for model, cache in zip(models, caches, strict=True):
        with pytest.raises(KeyboardInterrupt):
            generate(model, inputs, cache=cache, stopping_criteria=[stop])
    torch.testing.assert_close(*map(contents, caches), rtol=1e-3, atol=1e-3)


def test_running_out_of_positions_raises_eagers_error():
    for model in on_both("gpt2", n_positions=16):
        with pytest.raises(IndexError):
            generate(model, prompt(model))
        assert generate(model, prompt(model), max_new_tokens=6).sequences.shape == (2, 13)


@pytest.mark.parametrize(
    "kind,options,reason",
    [
        ("llama", {"max_new_tokens": 3}, "fewer than 5 tokens"),
        ("llama", {"disable_compile": True}, "`disable_compile` is set"),
        ("llama", {"use_cache": False}, "`use_cache` is off"),
        ("mistral", {"cache_implementation": "static"}, "has a StaticSlidingWindowLayer"),
        ("mpt", {"use_cache": True}, "does not take a static cache"),
    ],
)
def test_what_does_not_fit_takes_the_ordinary_path(kind, options, reason):
    models = on_both(kind)
    with tarry.explain() as report:
        assert_generates_as_eager(models, prompt(models[0]), **options)
    assert reason in str(report) and replays() == 0


def test_hooks_see_the_shapes_that_they_would_have():
    def shapes(model):
        seen, attention = [], model.model.layers[0].self_attn
        attention.register_forward_hook(lambda _, __, outputs: seen.append(outputs[1].shape))
        model.set_attn_implementation("eager")
        generate(model, prompt(model))
        return seen

    model, ours = on_both("llama")
    assert shapes(ours) == shapes(model)


def attention_without_a_mask(module, q, k, v, mask, **options):
    return sdpa_attention_forward(module, q, k, v, None, **options)


def with_own_attention(model):
    hf.AttentionInterface.register("unmasked", attention_without_a_mask)
    model.set_attn_implementation("unmasked")


def with_patched_layer(model):
    layer = model.model.layers[0].self_attn
    stock = layer.forward

    @functools.wraps(stock)
    def forward(**arguments):
        return stock(**arguments | dict(attention_mask=None))

    layer.forward = forward


def with_wrapped_layer(model):
    class Wrapper(torch.nn.Sequential):
        def forward(self, **arguments):
            return self[0](**arguments | dict(attention_mask=None))

    model.model.layers[0].self_attn = Wrapper(model.model.layers[0].self_attn)


@pytest.mark.parametrize("change", [with_own_attention, with_patched_layer, with_wrapped_layer])
def test_code_that_ignores_the_mask_sees_no_spare_room(change):
    models = on_both("llama")
    for model in models:
        change(model)
    assert_generates_as_eager(models, prompt(models[0]))
    assert replays() == 0


def test_an_adapter_still_replays(python_runs):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(small_model("llama"), config).eval()
    assert_generates_as_eager((model, copy.deepcopy(model).to("xla")), prompt(model))
    assert len(python_runs) == 2, python_runs


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rotary_frequencies_that_follow_the_length(kind):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 100.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
        rope |= {"original_max_position_embeddings": 12}
    models = on_both("llama", rope_parameters=rope, max_position_embeddings=12)
    for _ in range(2):
        assert_generates_as_eager(models, prompt(models[0]), max_new_tokens=20)


def test_a_model_that_changes_between_calls():
    models = on_both("llama")
    for _ in range(2):
        assert_generates_as_eager(models, prompt(models[0]))
        for model in models:
            model.lm_head.weight.data.neg_()
            model.model.norm.variance_epsilon += 0.5


def test_a_captured_forward_still_replays(python_runs):
    models = on_both("llama")
    models[1].forward = tarry.capture(models[1].forward)
    assert_generates_as_eager(models, prompt(models[0]))
    assert len(python_runs) == 2, python_runs


def test_threads_share_a_model():
    model, ours = on_both("llama")
    prompts, got = [prompt(model, length=5 + i) for i in range(4)], {}

    def work(i):
        got[i] = generate(ours, prompts[i], max_new_tokens=30).sequences.tolist()

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    want = [generate(model, each, max_new_tokens=30).sequences.tolist() for each in prompts]
    assert got == dict(enumerate(want))


def test_generating_leaves_nothing_on_the_model():
    model = small_model("llama").to("xla")
    before = set(vars(model))
    generate(model, prompt(model))
    assert set(vars(model)) == before and copy.deepcopy(model) is not model
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


def test_sampling_is_seeded_and_stays_in_the_program():
    model = small_model("llama").to("xla")
    inputs, texts = prompt(model), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        clear_metrics()
        options = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, "max_new_tokens": 30}
        texts.append(generate(model, inputs, **options).sequences.tolist())
    assert texts[0] == texts[1] != texts[2]
    assert replays() >= 58 and count("UncachedCompile") == 0
    assert not any(
        "aten::" in name for name in kernels_of(lambda: generate(model, inputs, **options))[-100:]
    )


@pytest.mark.skipif(ON_XLA, reason="XLA reads all of a cache")
def test_attention_reads_only_the_filled_part():
    model = small_model("llama").to("xla")
    for options in ({}, {"cache_implementation": "static"}):
        assert "ragged_attention" in kernels_of(
            lambda o=options: generate(model, prompt(model), **o)
        )


@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
def test_half_precision_agrees_with_the_ordinary_path(precision, python_runs):
    model = small_model("llama").to("xla", torch.bfloat16 if precision == "bfloat16" else None)
    inputs, forced = prompt(model), {"prefix_allowed_tokens_fn": lambda _, ids: [len(ids)]}
    with torch.autocast("xla", torch.bfloat16, enabled=precision == "autocast"):
        got = generate(model, inputs, **forced).logits
        assert len(python_runs) == 2, python_runs
        want = generate(model, inputs, **forced, disable_compile=True).logits
    torch.testing.assert_close(got, want, rtol=0.05, atol=0.3)


ARCHITECTURES = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}


@pytest.mark.sweep
@pytest.mark.parametrize("kind", sorted(ARCHITECTURES))
def test_every_architecture(kind):
    try:
        model = small_model(kind)
        generate(model, prompt(model, padding=2))
    except Exception as error:
        pytest.skip(f"no small one runs in eager: {type(error).__name__}")
    models = model, copy.deepcopy(model).to("xla")
    for padding, beams in ((0, 1), (2, 1), (2, 2)):
        inputs = prompt(model, length=11, padding=padding)
        if kind == "rwkv" and beams > 1:
            for each in models:
                with pytest.raises(ValueError, match="cannot use beam search"):
                    generate(each, inputs, num_beams=beams)
        else:
            assert_generates_as_eager(models, inputs, num_beams=beams)
