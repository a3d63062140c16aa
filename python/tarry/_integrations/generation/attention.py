"""Attention that reads only the filled part of a key-value cache."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tarry._device import plugins
from tarry._integrations.fitting import Change

# Under this key, a paged cache leaves in a layer's keyword arguments the function that attends.
PAGED = "tarry_attend"


def mark_as_cache(keys: Tensor) -> None:
    """Promise that the last keys and values, where a mask hides them, are only spare room."""
    # XLA's programs have fixed sizes, so there the whole cache is read anyway.
    if not plugins.in_use():
        keys.tarry_has_spare_room = True  # type: ignore[attr-defined]


def _attend_to_filled_part(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Any:
    counts = torch.arange(1, k.shape[2] + 1, dtype=torch.int32, device=k.device)
    key_counts = torch.where(mask, counts, 0).amax((1, 2, 3)).expand(q.shape[0])
    added = torch.where(mask, q.new_zeros(()), -math.inf)
    return torch.ops.tarry.cached_attention(q, k, v, key_counts, added, scale)


def _is_plain(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> bool:
    return (
        isinstance(mask, Tensor)
        and (mask.dtype, mask.dim()) == (torch.bool, 4)
        and (q.dtype, k.shape) == (k.dtype, v.shape)
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("xla"))
        and not any(options.get(name) for name in ("dropout", "softcap", "output_attentions"))
        and options.get("position_bias") is None
    )


def changes(module: Any) -> Iterator[Change]:
    functions = module.AttentionInterface._global_mapping
    sdpa = functions["sdpa"]

    @functools.wraps(sdpa)
    def attend(
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        *rest: Any,
        **options: Any,
    ) -> Any:
        if query.device.type == "xla" and not rest and not torch.compiler.is_compiling():
            scale = options.get("scaling")
            scale = query.shape[-1] ** -0.5 if scale is None else scale
            if PAGED in options:
                return options[PAGED](query, key, value, scale, options), None
            if hasattr(key, "tarry_has_spare_room") and _is_plain(
                query, key, value, attention_mask, options
            ):
                return _attend_to_filled_part(query, key, value, attention_mask, scale), None
        return sdpa(module, query, key, value, attention_mask, *rest, **options)

    yield module.AttentionInterface, "_global_mapping", functions | {"sdpa": attend}
