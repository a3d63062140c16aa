"""Replays a model's step for one new token."""

import contextvars
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules import module as modules
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, PreTrainedModel

from tarry._capture.wrapper import CapturedLoopBody
from tarry._integrations.generation import caches

_STOCK_PACKAGES = ("transformers", "kernels", "accelerate", "torch", "tarry")

_captures: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

# While it is set, Transformers is told what a CUDA graph would tell it: not to branch on values.
is_decoding = contextvars.ContextVar("is_decoding", default=False)


def captured_for(model: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Each model has its own, since a capture keeps only a few replays for one set of shapes."""
    own = _captures.setdefault(model, {})
    if function not in own:
        own[function] = CapturedLoopBody(function)
    return own[function]  # type: ignore[no-any-return]


def _wrapped_by(function: Any) -> Iterator[Any]:
    """Yield the plain functions that a call passes through, whatever names they have taken."""
    while function is not None:
        plain = getattr(function, "func", function)
        if hasattr(plain, "__code__"):
            yield plain
        elif not hasattr(function, "__wrapped__") and inspect.isfunction(type(plain).__call__):
            yield type(plain).__call__
        function = getattr(function, "__wrapped__", None)


def _is_stock(function: Any) -> bool:
    return all(
        each.__globals__.get("__name__", "").partition(".")[0] in _STOCK_PACKAGES
        for each in _wrapped_by(function)
    )


def _takes_mask_or_cache(module: Any) -> bool:
    forwards = module.forward, *(vars(kind).get("forward") for kind in type(module).__mro__)
    return any(
        name in each.__code__.co_varnames + each.__code__.co_consts
        for forward in forwards
        for each in _wrapped_by(forward)
        for name in ("attention_mask", "cache", "past_key_values")
    )


def foreign_code_in(model: Any) -> str | None:
    """Other code than Transformers' may rely on the shapes of the masks and keys that it sees."""
    hooks = [*modules._global_forward_hooks.values(), *modules._global_forward_pre_hooks.values()]
    for each in model.modules():
        hooks += *each._forward_hooks.values(), *each._forward_pre_hooks.values()
        if not _is_stock(each.forward) and any(map(_takes_mask_or_cache, each.modules())):
            return f"{type(each).__name__} has a `forward` of its own"
        if isinstance(each, PreTrainedModel):
            name = each.config._attn_implementation
            if name not in ("sdpa", "eager") or not _is_stock(ALL_ATTENTION_FUNCTIONS.get(name)):
                return f'its attention, "{name}", is not Transformers\' "sdpa" or "eager"'
    return None if all(map(_is_stock, hooks)) else "the model has forward hooks"


def decode(
    model: Any, inputs: dict[str, Any], mask_name: str, cache: Any, length: Tensor | None
) -> Any:
    """`length` is None if the cache is a static one, which has its own."""
    seen = cache if length is None else caches.for_step(cache, length)
    mask = inputs.get(mask_name)
    if isinstance(mask, Tensor) and mask.dim() == 2:
        is_to_come = torch.arange(mask.shape[1], device=mask.device) > seen.get_seq_length()
        inputs = inputs | {mask_name: mask.masked_fill(is_to_come, 0)}
    outputs = model(**inputs, cache=seen, return_dict=True)
    if length is not None:
        length.add_(1)
    return {name: value for name, value in outputs.items() if name != "cache"}


class Decoder:
    """The steps after the prompt, in one call of `generate`. Raises Refused for an odd cache."""

    def __init__(self, model: Any, cache: Any, keeps_cache: bool) -> None:
        self._model, self._fixed = model, caches.with_fixed_shapes(cache)
        self.cache, self._keeps_cache = cache, keeps_cache
        self._decode = captured_for(model, decode)
        self.mask_name = (
            "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
        )

    def __call__(self, inputs: dict[str, Any], tokens_to_come: int) -> dict[str, Any]:
        """Return the model's outputs but the cache. The mask in `inputs` is padded with ones."""
        self._fixed.make_room(tokens_to_come)
        mask, length = inputs.get(self.mask_name), self._fixed.mask_length
        if mask is None:
            # Some models would make their own, by reading the length.
            mask = torch.ones(self._fixed.rows, 1, dtype=torch.long, device=self._model.device)
        if isinstance(mask, Tensor) and mask.dim() == 2 and mask.shape[1] != length:
            # Last, so that the order of the inputs is the same whether or not it was among them.
            inputs.pop(self.mask_name, None)
            inputs[self.mask_name] = F.pad(mask, (0, length - mask.shape[1]), value=1)
        before = is_decoding.set(True)
        try:
            return self._fixed.run(self._decode, self._model, inputs, self.mask_name)  # type: ignore[no-any-return]
        finally:
            is_decoding.reset(before)

    def close(self) -> None:
        """Give the cache its own layers back."""
        self._fixed.release(self._keeps_cache)
