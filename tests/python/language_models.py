"""Small models of Transformers' architectures, with random weights."""

import copy

import torch
import transformers as hf

VOCABULARY = 96
SPECIAL = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
# Each architecture has its own names for these.
SIZES = {
    64: "hidden_size n_embd d_model embed_dim word_embed_proj_dim",
    48: "intermediate_size moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim",
    16: "head_dim d_kv rotary_dim v_head_dim kv_lora_rank q_lora_rank",
    9: "sliding_window attention_chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim num_mel_bins",
    10: "max_source_positions",
    4: "num_attention_heads n_head num_heads encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_key_value_heads num_experts_per_tok",
    1: "decoder_start_token_id n_group topk_group first_k_dense_replace",
    0.2: "initializer_range init_std",
}


def small_config(kind, **changes):
    usual = hf.AutoConfig.for_model(kind)
    known = usual.to_dict()
    settings = {
        name: size for size, names in SIZES.items() for name in names.split() if name in known
    }
    if known.get("sliding_window") is None:
        settings.pop("sliding_window", None)
    if "kv_lora_rank" in known:
        settings |= {"num_key_value_heads": 4, "head_dim": 8}
    if len(kinds := sorted(set(known.get("layer_types") or ()))) == 2:
        settings["layer_types"] = kinds
    suppressed = {name: None for name in known if name.endswith("suppress_tokens")}
    return hf.AutoConfig.for_model(kind, **settings | SPECIAL | suppressed | changes)


def small_model(kind, **changes):
    config = small_config(kind, **changes)
    auto = hf.AutoModelForCausalLM
    if config.is_encoder_decoder:
        auto = hf.AutoModelForSpeechSeq2Seq if kind == "whisper" else hf.AutoModelForSeq2SeqLM
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > 2e7:
            raise ValueError(f"{kind} has sizes under other names")
    torch.manual_seed(0)
    return auto.from_config(config).eval()


def on_both(kind, **changes):
    """Return a model on the CPU, and its copy on the device."""
    model = small_model(kind, **changes)
    return model, copy.deepcopy(model).to("xla")


def prompt(model, rows=2, length=7, padding=0):
    if model.config.model_type == "whisper":
        return {"input_features": torch.randn(rows, 8, 20)}
    ids = torch.randint(2, VOCABULARY, (rows, length))
    ids[0, :padding] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def generate(model, inputs, **options):
    inputs = {name: x.to(model.device) for name, x in inputs.items()}
    usual = {"max_new_tokens": 14, "do_sample": False, "output_logits": True}
    return model.generate(**inputs, **usual | options, return_dict_in_generate=True)


def contents(cache):
    """Return all that a user can see of one."""
    if isinstance(cache, hf.EncoderDecoderCache):
        return contents(cache.self_attention_cache) | {
            f"cross {name}": x for name, x in contents(cache.cross_attention_cache).items()
        }
    seen = {}
    for i, layer in enumerate(getattr(cache, "layers", ())):
        if getattr(layer, "keys", None) is not None:
            name = (
                f"{type(cache).__name__} {i} {type(layer).__name__} {int(layer.get_seq_length())}"
            )
            seen[name] = layer.keys.cpu(), layer.values.cpu()
    return seen


def assert_generates_as_eager(models, inputs, **options):
    want, got = (generate(model, inputs, **options) for model in models)
    assert type(got) is type(want) and list(got) == list(want)
    assert got.sequences.tolist() == want.sequences.tolist()
    near = {"rtol": 2e-3, "atol": 2e-3, "check_device": False}
    for name in {"logits", "scores", "hidden_states", "sequences_scores"} & set(want):
        torch.testing.assert_close(got[name], want[name], **near)
    if want.cache is not None:
        torch.testing.assert_close(contents(got.cache), contents(want.cache), **near)
    return want, got


def answers(model, prompts, tokens=9, **settings):
    """Return the tokens that continuous batching gives each prompt."""
    config = hf.GenerationConfig(max_new_tokens=tokens, eos_token_id=-1, pad_token_id=0)
    batching = hf.ContinuousBatchingConfig(
        **{"page_size": 8, "num_blocks": 64, "max_batch_tokens": 32} | settings
    )
    return [
        each.generated_tokens for each in model.generate_batch(prompts, config, batching).values()
    ]
