"""Converts a Transformers model for llama.cpp, and generates with it."""

import ctypes
import os
from typing import Any

import numpy as np
import torch

EXPERT_TENSORS = {
    "weight": ["gate_inp"],
    "gate_up_proj": ["gate_exps", "up_exps"],
    "down_proj": ["down_exps"],
}


def write_gguf(model: Any, path: str) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, model.config.model_type)
    writer.add_context_length(8192)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    head = config.hidden_size // config.num_attention_heads
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("none")
    if config.model_type == "granitemoe":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        array = weight.detach().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
            halves = array.reshape(-1, 2, head // 2, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        if "block_sparse_moe" not in name:
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), array)
            continue
        parts = EXPERT_TENSORS[name.rpartition(".")[2]]
        for part, each in zip(parts, np.split(array, len(parts), axis=1), strict=True):
            writer.add_tensor(f"blk.{name.split('.')[2]}.ffn_{part}.weight", each)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(model: Any, precision: str, folder: str) -> bytes:
    import llama_cpp as lib

    write_gguf(model, source := f"{folder}/source.gguf")
    kinds = {"f32": "ALL_F32", "bf16": "MOSTLY_BF16", "int8": "MOSTLY_Q8_0", "int4": "MOSTLY_Q4_0"}
    quantizing = lib.llama_model_quantize_default_params()
    quantizing.ftype = getattr(lib, f"LLAMA_FTYPE_{kinds[precision]}")
    path = f"{folder}/model.gguf".encode()
    if lib.llama_model_quantize(source.encode(), path, ctypes.byref(quantizing)) != 0:
        raise RuntimeError("llama.cpp could not convert the model")
    os.remove(source)
    return path


class LlamaCpp:
    def __init__(
        self, model: Any, precision: str, folder: str, sequences: int, context: int
    ) -> None:
        import llama_cpp as lib

        options = lib.llama_context_default_params()
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.n_seq_max, options.n_ctx, options.n_batch = sequences, context, context
        weights = lib.llama_model_load_from_file(
            convert(model, precision, folder), lib.llama_model_default_params()
        )
        self._lib, self._vocabulary = lib, model.config.vocab_size
        self._context = lib.llama_init_from_model(weights, options)
        self._batch = lib.llama_batch_init(context, 0, 1)

    def _decode(self, tokens: list[tuple[int, int, int, bool]]) -> list[np.ndarray]:
        """Each token has its sequence, its position, and whether its logits are wanted."""
        lib, batch = self._lib, self._batch
        batch.n_tokens = len(tokens)
        for i, (token, sequence, position, wanted) in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, wanted
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        if lib.llama_decode(self._context, batch) != 0:
            raise RuntimeError("llama.cpp could not decode")
        rows = (
            lib.llama_get_logits_ith(self._context, i) for i, each in enumerate(tokens) if each[3]
        )
        return [np.ctypeslib.as_array(row, (self._vocabulary,)) for row in rows]

    def _forget(self) -> None:
        self._lib.llama_memory_clear(self._lib.llama_get_memory(self._context), False)

    def generate(self, prompts: list[list[int]], count: int, streamer: Any = None) -> None:
        """`streamer` is given what Transformers would give it: the prompts, then each step's."""
        self._forget()
        put = streamer.put if streamer else lambda _: None
        put(prompts)
        tokens = [
            (token, sequence, position, position == len(prompt) - 1)
            for sequence, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
        ]
        for step in range(count):
            rows = enumerate(self._decode(tokens))
            tokens = [(int(row.argmax()), i, len(prompts[i]) + step, True) for i, row in rows]
            put(tokens)

    def logits(self, text: list[int]) -> np.ndarray:
        self._forget()
        return np.array(self._decode([(token, 0, i, True) for i, token in enumerate(text)]))
