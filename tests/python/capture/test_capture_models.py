"""Transformers' models generate under `tarry.capture`, unmodified, as they do in eager."""

import copy

import pytest
import torch
import transformers as hf
from support import replays

import tarry
from _tarry.native import C

pytestmark = pytest.mark.filterwarnings("ignore:Tarry keeps recompiling")

TOKENS = 14
SPECIAL = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    **SPECIAL,
}
WHISPER = {
    f"{half}_{name}": value
    for half in ("encoder", "decoder")
    for name, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 48}.items()
}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA)),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=32, n_layer=2, n_head=2, initializer_range=0.2, **SPECIAL)
    ),
    "sliding window": lambda: hf.MistralForCausalLM(hf.MistralConfig(sliding_window=9, **LLAMA)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            d_model=32,
            d_kv=8,
            d_ff=48,
            num_layers=2,
            num_heads=4,
            decoder_start_token_id=0,
            **SPECIAL,
        )
    ),
    "whisper": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(
            d_model=32,
            num_mel_bins=8,
            max_source_positions=10,
            decoder_start_token_id=1,
            begin_suppress_tokens=None,
            init_std=0.2,
            **WHISPER,
            **SPECIAL,
        )
    ),
}


def captured(model):
    ours = copy.deepcopy(model).to("xla")
    ours.forward = tarry.capture(ours.forward)
    return ours


def generate(model, x, **options):
    # Otherwise `generate` would replay its own step, in place of the model's capture.
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    result = model.generate(x.to(model.device), max_new_tokens=TOKENS, **options)
    return result.sequences.tolist(), torch.stack(result.logits).cpu()


def compare(ours, model, x, **options):
    got, want = generate(ours, x, **options), generate(model, x, **options)
    assert got[0] == want[0]
    torch.testing.assert_close(got[1], want[1], rtol=1e-3, atol=1e-3)


@pytest.fixture(autouse=True)
def as_installed(clean_device):
    C.set_jit_mode(C.JitMode.auto)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "whisper"])
def test_a_static_cache_replays(name):
    model = MODELS[name]().eval()
    ours = captured(model)
    for _ in range(4):
        x = torch.randn(2, 8, 20) if name == "whisper" else torch.randint(2, 96, (2, 5))
        before = replays()
        compare(ours, model, x, cache_implementation="static")
    # The first call of each makes the cache's tensors.
    assert replays() - before >= TOKENS - 1


# A sliding window counts its tokens in Python, even in a static cache.
@pytest.mark.parametrize(
    "name,cache", [("gpt2", "dynamic"), ("sliding window", "dynamic"), ("sliding window", "static")]
)
def test_a_cache_whose_attributes_change_keeps_running_python(name, cache):
    model = MODELS[name]().eval()
    ours = captured(model)
    for _ in range(3):
        compare(ours, model, torch.randint(2, 96, (1, 5)), cache_implementation=cache)
    assert replays() <= 1


def test_a_padded_batch_with_beams():
    model = MODELS["llama"]().eval()
    ours = captured(model)
    for _ in range(2):
        x = torch.randint(2, 96, (3, 6))
        x[1, :2] = 0
        for beams in (1, 2):
            compare(ours, model, x, cache_implementation="static", num_beams=beams)


def test_sampling_draws_what_an_uncaptured_model_does():
    model = MODELS["llama"]().eval()
    x, texts = torch.randint(2, 96, (2, 5)), []
    for each in (captured(model), model.to("xla")):
        torch.manual_seed(1)
        options = {"do_sample": True, "top_k": 20, "top_p": 0.9, "cache_implementation": "static"}
        texts.append([generate(each, x, **options)[0] for _ in range(2)])
    assert texts[0] == texts[1] and texts[0][0] != texts[0][1]


def test_a_masked_language_models_step_replays_under_a_schedule():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 96}
    config = hf.BertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)

    def train(wrap_step, wrap_model):
        torch.manual_seed(0)
        model = hf.BertForMaskedLM(config).to("xla").train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        schedule, forward = hf.get_linear_schedule_with_warmup(optimizer, 0, 20), wrap_model(model)

        @wrap_step
        def step(ids):
            loss = forward(input_ids=ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        losses = []
        for _ in range(12):
            losses.append(step(torch.randint(96, (2, 8)).to("xla")).item())
            schedule.step()
        return losses

    want = train(tarry.compile, lambda f: f)
    assert train(tarry.capture, lambda f: f) == pytest.approx(want, 1e-4) and replays() == 10
    assert train(lambda f: f, tarry.capture) == pytest.approx(want, 1e-4) and replays() == 20


@torch.no_grad()
def test_a_peft_model_replays_in_each_of_its_states():
    import peft

    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(MODELS["llama"](), lora)
    model.add_adapter("other", lora)
    f, ids = tarry.capture(model.eval().to("xla")), torch.randint(96, (2, 5)).to("xla")

    def check():
        before = replays()
        for _ in range(4):
            torch.testing.assert_close(f(input_ids=ids).logits, model(input_ids=ids).logits)
        assert replays() - before >= 2

    check()
    with model.disable_adapter():
        check()
    for change in (model.merge_adapter, model.unmerge_adapter, lambda: model.set_adapter("other")):
        change()
        check()


def test_a_quantised_model_replays():
    from torchao import quantization as q

    model = MODELS["llama"]().eval()
    q.quantize_(model, q.Int8DynamicActivationIntxWeightConfig(torch.int4, q.PerGroup(32)))
    x, ours = torch.randint(2, 96, (1, 5)), captured(model)
    compare(ours, model.to("xla"), x, cache_implementation="static")
    assert replays() >= TOKENS - 3
