"""Chooses the loop for `generate`: ours, Transformers' with our step, or all Transformers'."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils, masking_utils
from transformers.utils import import_utils

from _tarry.native import C, is_on_device
from _tarry.refusal import Refused
from tarry._device.observers import everyone
from tarry._integrations.fitting import Change, amended, wrapped
from tarry._integrations.generation import sampling
from tarry._integrations.generation.attention import mark_as_cache
from tarry._integrations.generation.decoder import Decoder, foreign_code_in, is_decoding

# A model's step is replayed from its third token on, so fewer would only pay for tracing it.
_FEWEST_TOKENS = 5
# What a step may be given that changes from token to token.
_PER_TOKEN = {"input_ids", "position_ids", "token_type_ids", "mm_token_type_ids", "cache_position"}
# The arguments of a loop that are not for the model.
_OF_THE_LOOP = (
    "logits_processor",
    "stopping_criteria",
    "generation_config",
    "synced_gpus",
    "streamer",
)


def _report(reason: str, can_be_helped: bool = False) -> None:
    everyone.generated_without_replays("generate", reason, can_be_helped)


def _may_replay(model: Any, tokens: int, config: Any, arguments: dict[str, Any]) -> bool:
    name = type(model).__name__
    obstacles = {
        f"it makes fewer than {_FEWEST_TOKENS} tokens": tokens < _FEWEST_TOKENS,
        "it is another model's assistant": config.is_assistant,
        "`synced_gpus` is set": arguments.get("synced_gpus"),
        "it is within a compiled region": C.in_region() or torch.compiler.is_compiling(),
        f"{name} does not take a static cache": not model._can_compile_fullgraph,
        f"{name} reorders its own cache": config.num_beams > 1 and hasattr(model, "_reorder_cache"),
        "the model is spread over devices": len(set(getattr(model, "hf_device_map", {}).values()))
        > 1,
    }
    choices = {
        "`disable_compile` is set": config.disable_compile,
        "`compile_config` is set": config.compile_config,
        "`output_attentions` is set": config.output_attentions
        or arguments.get("output_attentions"),
        "`use_cache` is off": not arguments.get("use_cache"),
    }
    reason = next((reason for reason, applies in (obstacles | choices).items() if applies), None)
    if reason := reason or foreign_code_in(model):
        _report(reason, can_be_helped=reason not in obstacles)
    return not reason


class _StandIn:
    """Takes the model's place in Transformers' loops, after the prompt has been read."""

    def __init__(
        self,
        model: Any,
        prefilled: list[Any],
        decoder: Decoder | None,
        tokens: int,
        given: dict[str, Any],
    ) -> None:
        self._model, self._prefilled, self._decoder = model, prefilled, decoder
        self._tokens_to_come, self._given = tokens, given

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _prefill(self, *_: Any, **__: Any) -> Any:
        return self._prefilled.pop()

    def __call__(self, **arguments: Any) -> Any:
        self._tokens_to_come = max(self._tokens_to_come - 1, 1)
        cache = arguments.get("cache")
        inputs = {name: x for name, x in arguments.items() if name not in ("cache", "return_dict")}
        if self._decoder is not None and (
            name := self._growing_input(inputs, cache, self._decoder)
        ):
            _report(f"the model is given another `{name}` at each step")
            self._decoder.close()
            self._decoder = None
        if self._decoder is None:
            return self._model(**arguments)
        return _Outputs(self._decoder(inputs, self._tokens_to_come), cache=cache)

    def _growing_input(self, inputs: dict[str, Any], cache: Any, decoder: Decoder) -> str | None:
        """Return the name of one whose size may follow the cache's."""

        def fits(name: str, x: Any) -> bool:
            if name == decoder.mask_name:
                return x is None or cache.is_compileable or (isinstance(x, Tensor) and x.dim() == 2)
            if name.removeprefix("decoder_") in _PER_TOKEN and isinstance(x, Tensor):
                return x.shape[-1] == 1
            return not isinstance(x, Tensor) or x is self._given.get(name)

        if cache is not decoder.cache:
            return "cache"
        return next((name for name, x in inputs.items() if not fits(name, x)), None)


class _Outputs(dict[str, Any]):
    """Reads like a model's outputs, in which what is absent is None."""

    def __getattr__(self, name: str) -> Any:
        return self.get(name)


def _decoding(own_loop: Callable[..., Any] | None) -> Callable[..., Any]:
    def decode(
        stock_loop: Callable[..., Any], model: Any, input_ids: Tensor, *rest: Any, **arguments: Any
    ) -> Any:
        config = arguments.get("generation_config")
        if rest or config is None or model.device.type != "xla":
            return stock_loop(model, input_ids, *rest, **arguments)
        tokens = config.max_length - input_ids.shape[-1]
        if not _may_replay(model, tokens, config, arguments):
            return stock_loop(model, input_ids, **arguments)

        given = {name: x for name, x in arguments.items() if name not in _OF_THE_LOOP}
        # In a list, so that the loop can take the outputs and free them.
        prefilled = [model._prefill(input_ids, config, given, is_first_iteration=True)]
        cache = given["cache"] = prefilled[0].get("cache")
        keeps_cache = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
        decoder = None
        try:
            decoder = Decoder(model, cache, keeps_cache)
        except Refused as why:
            _report(str(why))
        try:
            if decoder and own_loop and sampling.fits(model, input_ids, config, given):
                return own_loop(model, decoder, input_ids, prefilled.pop().logits, given, arguments)
            return stock_loop(
                _StandIn(model, prefilled, decoder, tokens, given), input_ids, **arguments
            )
        finally:
            if decoder:
                decoder.close()

    return decode


def _padding_mask(prepare: Callable[..., Any], mask: Any, kv_length: int, kv_offset: Any) -> Any:
    """Only our caches have their offset in a tensor, and their masks are long enough."""
    return mask if isinstance(kv_offset, Tensor) else prepare(mask, kv_length, kv_offset)


def _is_capturing(on_cuda: Callable[[], bool]) -> bool:
    return on_cuda() or (not torch.compiler.is_compiling() and is_decoding.get())


def _mark_static_layer(_: None, layer: Any, *__: Any, **___: Any) -> None:
    if (
        type(layer) is cache_utils.StaticLayer
        and not torch.compiler.is_compiling()
        and is_on_device(layer.keys)
    ):
        mark_as_cache(layer.keys)


def changes(module: Any) -> Iterator[Change]:
    yield wrapped(module.GenerationMixin, "_sample", _decoding(sampling.sample))
    yield wrapped(module.GenerationMixin, "_beam_search", _decoding(None))
    yield wrapped(masking_utils, "prepare_padding_mask", _padding_mask)
    yield wrapped(import_utils, "is_cuda_stream_capturing", _is_capturing)
    yield amended(cache_utils.StaticLayer, "lazy_initialization", _mark_static_layer)
