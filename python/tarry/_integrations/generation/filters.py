"""Filters of a token's scores.

Transformers' own sort or search the vocabulary, which can take as long as the model's step.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from _tarry.native import is_on_device
from tarry._integrations.fitting import Change, wrapped


def _mark_least(scores: Tensor, weights: Tensor, limit: Tensor | float) -> Tensor:
    limits = scores.new_zeros(len(scores), 1) + limit
    return torch.ops.tarry.mark_least(scores, weights, limits)  # type: ignore[no-any-return]


def outside_top_p(scores: Tensor, top_p: Tensor | float) -> Tensor:
    return _mark_least(scores, scores.softmax(1), 1 - top_p)


def outside_top_k(scores: Tensor, top_k: Tensor) -> Tensor:
    """All the scores that equal the last to be kept stay."""
    others = _mark_least(scores, torch.ones_like(scores), scores.shape[1] - top_k)
    return scores < scores.masked_fill(others, math.inf).amin(1, keepdim=True)


def suppressed(scores: Tensor, tokens: Tensor) -> Tensor:
    """Tokens that are not in the vocabulary are ignored."""
    size, tokens = scores.shape[-1], tokens.to(scores.device).flatten()
    places = torch.where((tokens >= 0) & (tokens < size), tokens, size).long()
    marks = scores.new_zeros(size + 1, dtype=torch.bool).index_fill_(0, places, True)
    return scores.masked_fill(marks[:size], -math.inf)


def suits(scores: Tensor) -> bool:
    return (
        is_on_device(scores)
        and (scores.dim(), scores.dtype) == (2, torch.float32)
        and not scores.requires_grad
    )


def _top_p(stock: Callable[..., Any], warper: Any, input_ids: Tensor, scores: Tensor) -> Any:
    if warper.min_tokens_to_keep > 1 or not suits(scores):
        return stock(warper, input_ids, scores)
    return scores.masked_fill(outside_top_p(scores, warper.top_p), warper.filter_value)


def _suppress(stock: Callable[..., Any], processor: Any, input_ids: Tensor, scores: Tensor) -> Any:
    if not suits(scores):
        return stock(processor, input_ids, scores)
    return suppressed(scores, processor.suppress_tokens)


def changes(module: Any) -> Iterator[Change]:
    yield wrapped(module.TopPLogitsWarper, "__call__", _top_p)
    yield wrapped(module.SuppressTokensLogitsProcessor, "__call__", _suppress)
