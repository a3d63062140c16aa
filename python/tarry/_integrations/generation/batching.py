"""Runs continuous batching, and so `generate_batch` and `transformers serve`, on pages.py's step.

Transformers keeps the requests, the scheduler and the blocks. Its inputs stay on the CPU, with a
block table for every batch and no masks, and we take them from there.
"""

import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation.continuous_batching import cache as caches
from transformers.generation.continuous_batching import cb_logits_processors, input_outputs

from tarry._device.observers import everyone
from tarry._integrations.fitting import Change, amended, wrapped
from tarry._integrations.generation import filters, pages
from tarry._integrations.generation.decoder import captured_for, foreign_code_in

# A longer step would make the requests that are being answered wait, and be no more efficient.
_BATCH_TOKENS = 512
# The cache is for this many requests of the greatest length, unless their number is known.
_REQUESTS = 64
_SHARE_OF_MEMORY = 0.25

_attends_plainly: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


class _Plan(NamedTuple):
    """Marks a configuration as one that we run."""

    windows: tuple[int, ...]  # by layer, with 0 for none
    blocks: int  # all that the requests could need
    share_of_memory: float


def _plan_of(config: Any) -> _Plan | None:
    return getattr(config, "tarry_plan", None)


def _reason_not_to_replay(manager: Any) -> str | None:
    model, config = manager.model, manager.continuous_batching_config
    text = model.config.get_text_config()
    if model.config._attn_implementation != "sdpa":
        return 'its attention is not "sdpa"'
    if config.use_async_batching or config.varlen_compile_config or config.decode_compile_config:
        return "it is set to be compiled, or asynchronous"
    if manager.distributed_helper.tp_size > 1 or not model._supports_logits_to_keep():
        return f"{type(model).__name__} is split, or takes no `logits_to_keep`"
    if reason := foreign_code_in(model):
        return reason
    if model not in _attends_plainly:
        _attends_plainly[model] = getattr(
            text, "kv_lora_rank", None
        ) is None and pages.attends_plainly(model, text.num_hidden_layers)
    return (
        None if _attends_plainly[model] else f"{type(model).__name__} has its own kind of attention"
    )


def _plan(
    _: None,
    manager: Any,
    model: Any,
    generation_config: Any,
    continuous_batching_config: Any,
    workload_hints: Any = None,
) -> None:
    if model.device.type != "xla":
        return
    asked, config, text = (
        continuous_batching_config,
        manager.continuous_batching_config,
        model.config.get_text_config(),
    )
    # Left alone, Transformers would take nine tenths of the memory, after a step of 8,192 tokens.
    share = config.max_memory_percent = asked.max_memory_percent or _SHARE_OF_MEMORY
    config.max_batch_tokens = asked.max_batch_tokens or _BATCH_TOKENS
    config.max_requests_per_batch = min(config.max_requests_per_batch, config.max_batch_tokens)
    if reason := _reason_not_to_replay(manager):
        everyone.generated_without_replays("generate_batch", reason, False)
        return
    sliding = caches.group_layers_by_attn_type(text).get(caches.SLIDING_ATTENTION, ())
    windows = tuple(
        text.sliding_window if i in sliding else 0 for i in range(text.num_hidden_layers)
    )
    requests, length = _REQUESTS, getattr(text, "max_position_embeddings", None) or 2**20
    if workload_hints is not None:
        requests = workload_hints.num_requests or requests
        if workload_hints.max_generated_length:
            length = workload_hints.max_prompt_length + workload_hints.max_generated_length
        length = max(length, workload_hints.max_prompt_length)
    # Twice, so that the scheduler's safety margin holds no request back.
    blocks = 2 * requests * (length // config.page_size + 1)
    config.tarry_plan = _Plan(windows, 1 << (blocks - 1).bit_length(), share)


def _count_sectors(probe: Callable[..., int], manager: Any, cached: dict[int, Any]) -> int:
    config = manager.continuous_batching_config
    if (plan := _plan_of(config)) is None:
        return probe(manager, cached)
    block = (
        config.page_size
        * manager.model.dtype.itemsize
        * sum(shape[1] * shape[3] for layer in cached.values() for shape, *_ in layer)
    )
    device = manager.model.device
    spare = torch.accelerator.get_memory_info(device)[1] - torch.accelerator.memory_allocated(
        device
    )
    return max(min(plan.blocks, int(spare * plan.share_of_memory) // block), 1)


def _make_cache(
    make: Callable[..., None], cache: Any, config: Any, continuous_batching_config: Any, **rest: Any
) -> None:
    if (plan := _plan_of(continuous_batching_config)) is None:
        return make(cache, config, continuous_batching_config, **rest)
    # Layers with windows get no block table, so their keys are kept like any others.
    whole = copy.copy(config)
    vars(whole)["layer_types"] = [caches.FULL_ATTENTION] * len(plan.windows)
    make(cache, whole, continuous_batching_config, **rest)
    allocator = cache.cache_allocators[caches.FULL_ATTENTION]
    cache.max_blocks_per_request = allocator.num_blocks
    cache.max_block_table_length = cache.max_tokens_read
    # Nothing reads a key before it is written, and memory that is never touched costs nothing.
    # The zeros that this replaces were only recorded.
    cache.cache_tensor = torch.empty_like(cache.cache_tensor)
    allocator.register_cache_tensor(
        cache.bytes_per_sector,
        cache.num_sectors * cache.bytes_per_sector,
        cache.cache_tensor,
        cache.pool,
    )
    return None


def _make_inputs(make: Callable[..., None], inputs: Any, **arguments: Any) -> None:
    inputs.is_tarrys = _plan_of(arguments["continuous_batching_config"]) is not None
    if inputs.is_tarrys:
        without_masks = copy.copy(arguments["config"])
        without_masks._attn_implementation_internal = "tarry"
        arguments |= {"device": torch.device("cpu"), "config": without_masks}
    make(inputs, **arguments)


def _prepare_batch(prepare: Callable[..., None], inputs: Any, *args: Any, **arguments: Any) -> None:
    prepare(inputs, *args, **arguments | ({"use_block_table": True} if inputs.is_tarrys else {}))


def choose_tokens(runner: Any, logits: Tensor, ids: Tensor, settings: Tensor) -> Tensor:
    scores = runner.logit_processor(ids, logits.float(), settings)
    outputs = logits.new_empty((1 + runner.return_logprobs, len(logits)), dtype=torch.int32)
    runner._sample(scores[None], outputs)
    return outputs


def _step(stock_step: Callable[..., None], processor: Any, model: Any) -> None:
    if (plan := _plan_of(processor.cb_config)) is None:
        return stock_step(processor, model)
    host, allocator = (
        processor.inputs_and_outputs,
        processor.cache.cache_allocators[caches.FULL_ATTENTION],
    )
    if host.max_length_q == 0:
        return None
    page = (allocator.num_key_value_heads, allocator.tokens_per_page, allocator.head_dim)
    sizes, packed = pages.describe_batch(host, allocator.tokens_per_page)
    settings = host.logits_processors_defaults.repeat(1, sizes.logits)
    rows = min(sizes.logits, host.num_request_in_batch)
    settings[:, :rows] = host._bulk_input_tensor[host.static_inputs :, :rows]
    with torch.no_grad():
        step = captured_for(model, pages.batch_step)
        logits, ids = step(
            model,
            allocator.cache_tensor.view(-1, *page),
            plan.windows,
            sizes,
            packed.to(model.device),
        )
        outputs = captured_for(model, choose_tokens)(
            processor.model_runner, logits, ids, settings.to(model.device)
        )
    host.output_ids[:, :rows] = outputs.cpu()[:, :rows]
    return None


def _filtering(
    outside: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype
) -> Callable[..., Any]:
    def call(stock: Callable[..., Any], warper: Any, scores: Tensor, settings: Tensor) -> Any:
        if warper.min_tokens_to_keep > 1 or not filters.suits(scores):
            return stock(warper, scores, settings)
        return scores.masked_fill(
            outside(scores, settings[: len(scores), None].view(dtype)), warper.filter_value
        )

    return call


def changes(module: Any) -> Iterator[Change]:
    yield amended(module.ContinuousBatchingManager, "__init__", _plan)
    yield wrapped(
        module.ContinuousBatchingManager, "_run_probe_and_infer_num_sectors", _count_sectors
    )
    yield wrapped(caches.PagedAttentionCache, "__init__", _make_cache)
    yield wrapped(input_outputs.ContinuousBatchingIOs, "__init__", _make_inputs)
    yield wrapped(input_outputs.ContinuousBatchingIOs, "prepare_batch_tensors", _prepare_batch)
    yield wrapped(module.ContinuousBatchProcessor, "_generation_step", _step)
    top_k, top_p = (
        cb_logits_processors.ContinuousBatchingTopKLogitsWarper,
        cb_logits_processors.ContinuousBatchingTopPLogitsWarper,
    )
    yield wrapped(top_k, "__call__", _filtering(filters.outside_top_k, torch.int32))
    yield wrapped(top_p, "__call__", _filtering(filters.outside_top_p, torch.float32))
