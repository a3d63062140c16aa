"""Key-value caches whose shapes stay the same from one token to the next.

A `DynamicCache` is copied into buffers with spare room. Meanwhile it holds `_Roomy` layers, which
look to `generate` like those that they stand for. Within a step, the model sees `_Step` layers,
which look like a static cache's. When the room runs out, the buffers are made anew.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import cache_utils as stock

from _tarry.native import is_on_device
from _tarry.refusal import Refused
from tarry._integrations.generation.attention import mark_as_cache

_LEAST_CAPACITY = 256
_LARGEST_STEP = 1024
# New buffers have room for this many tokens, unless fewer are to come.
_LEAST_ROOM = 64


def capacity_for(length: int) -> int:
    """Each capacity is a program of its own, so there are few."""
    if length > _LARGEST_STEP:
        return -(-length // _LARGEST_STEP) * _LARGEST_STEP
    return max(1 << (length - 1).bit_length(), _LEAST_CAPACITY)


def _decoder_part(cache: Any) -> Any:
    return cache.self_attention_cache if type(cache) is stock.EncoderDecoderCache else cache


class _Buffers(NamedTuple):
    keys: Tensor
    values: Tensor
    window: int | None
    first: Tensor | None  # the position of the first key, if there is a window


class _Step(stock.StaticLayer):  # type: ignore[misc]
    """Made within a step, and so leaves no state behind but what is in its tensors."""

    def __init__(self, buffers: _Buffers, length: Tensor) -> None:
        self.keys, self.values, self._window, self._first = buffers
        self.is_initialized, self.is_sliding = True, self._window is not None
        self.device, self.max_cache_len = self.keys.device, self.keys.shape[2]
        self.cumulative_length = length

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        length = self.cumulative_length
        place = (length if self._first is None else length - self._first).view(1)
        self.keys.index_copy_(2, place, keys.to(self.keys.dtype))
        self.values.index_copy_(2, place, values.to(self.values.dtype))
        self.cumulative_length = length + 1
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, Tensor | int]:
        return self.max_cache_len, 0 if self._first is None else self._first

    def get_max_length(self) -> int:
        return self._window or self.max_cache_len


class _Roomy(stock.DynamicLayer):  # type: ignore[misc]
    def __init__(
        self, owner: "GrowingCache", layer: Any, first_as_tensor: Callable[[int], Tensor], room: int
    ) -> None:
        self._owner, self.original = owner, layer
        self.is_initialized, self.is_sliding = True, layer.is_sliding
        self.device, held = layer.keys.device, layer.keys.shape[2]
        window = layer.sliding_window if layer.is_sliding else None
        capacity = capacity_for(held + room)
        if window is not None:
            capacity = min(capacity, window + _LEAST_CAPACITY)
        self._first = owner.length - held
        self.end = self._first + capacity
        keys, values = (F.pad(x, (0, 0, 0, capacity - held)) for x in (layer.keys, layer.values))
        self.buffers = _Buffers(
            keys, values, window, None if window is None else first_as_tensor(self._first)
        )
        mark_as_cache(keys)
        layer.keys = layer.values = None

    def _held(self, buffer: Tensor) -> Tensor:
        end, window = self._owner.length - self._first, self.buffers.window
        return buffer[:, :, 0 if window is None else max(end - window + 1, 0) : end]

    @property
    def keys(self) -> Tensor:
        return self._held(self.buffers.keys)

    @property
    def values(self) -> Tensor:
        return self._held(self.buffers.values)

    def get_seq_length(self) -> int:
        return self._owner.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        keys, values = (x.index_select(0, beam_idx.to(x.device)) for x in self.buffers[:2])
        self.buffers = self.buffers._replace(keys=keys, values=values)
        mark_as_cache(keys)

    def restored(self, is_kept: bool) -> Any:
        layer = self.original
        layer.keys, layer.values = (x.clone() if is_kept else x for x in (self.keys, self.values))
        if self.is_sliding:
            layer.cumulative_length = self._owner.length
        return layer


class GrowingCache:
    """Stands behind a `DynamicCache` until it is released."""

    def __init__(self, cache: Any) -> None:
        self._cache, self._part = cache, _decoder_part(cache)
        self.length: int = self._part.get_seq_length()
        self.rows, self.mask_length = len(self._part.layers[0].keys), 0
        self._end = 0  # the length at which some layer is full

    def make_room(self, tokens_to_come: int) -> None:
        if self.length < self._end:
            return
        self.release(is_kept=False)
        device, tensors = self._part.layers[0].keys.device, dict[int, Tensor]()

        def as_tensor(first: int) -> Tensor:
            if first not in tensors:
                tensors[first] = torch.tensor(first, device=device)
            return tensors[first]

        room, layers = min(tokens_to_come, _LEAST_ROOM), self._part.layers
        for i, layer in enumerate(layers):
            layers[i] = _Roomy(self, layer, as_tensor, room)
        self._length = torch.tensor(self.length, device=device)
        self._end = min(layer.end for layer in layers)
        # One more, so that a window which has not yet moved has the mask of one that has.
        self.mask_length = capacity_for(max(layer.end + layer.is_sliding for layer in layers))

    def run(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """Call `step` with the cache and its length too. It must add one to that."""
        result = step(*arguments, self._cache, self._length)
        self.length += 1
        return result

    def release(self, is_kept: bool) -> None:
        """A cache that `is_kept` does not go on holding the spare room."""
        self._end, layers = 0, self._part.layers
        for i, layer in enumerate(layers):
            if isinstance(layer, _Roomy):
                layers[i] = layer.restored(is_kept)


class FixedCache:
    """The same for a `StaticCache`, which needs no help."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self.rows, _, self.mask_length, _ = _decoder_part(cache).layers[0].keys.shape

    def make_room(self, tokens_to_come: int) -> None:
        pass

    def run(self, step: Callable[..., Any], *arguments: Any) -> Any:
        return step(*arguments, self._cache, None)

    def release(self, is_kept: bool) -> None:
        pass


def for_step(cache: Any, length: Tensor) -> Any:
    """Return the cache that the model is to see in place of one that has `_Roomy` layers."""
    if type(cache) is stock.EncoderDecoderCache:
        whole = copy.copy(cache)
        whole.self_attention_cache = for_step(cache.self_attention_cache, length)
        return whole
    static = stock.StaticCache.__new__(stock.StaticCache)
    stock.Cache.__init__(static, [_Step(layer.buffers, length) for layer in cache.layers])
    return static


def with_fixed_shapes(cache: Any) -> GrowingCache | FixedCache:
    """Take a cache that has seen the prompt. Raises Refused if it is of another kind."""
    part = _decoder_part(cache)
    if type(part) not in (stock.DynamicCache, stock.StaticCache):
        raise Refused(
            f"its cache is a {type(part).__name__}" if part is not None else "it uses no cache"
        )
    is_static = type(part) is stock.StaticCache
    kinds = (
        [stock.StaticLayer] if is_static else [stock.DynamicLayer, stock.DynamicSlidingWindowLayer]
    )
    for layer in part.layers:
        if type(layer) not in kinds:
            raise Refused(f"its cache has a {type(layer).__name__}")
        if part.offloading or not is_on_device(layer.keys):
            raise Refused("its cache is not all on the device")
        if getattr(layer, "record_past", False) or getattr(layer, "sliding_window", None) == 1:
            raise Refused("its sliding windows keep their past")
    if is_static:
        return FixedCache(cache)
    lengths = {layer.get_seq_length() for layer in part.layers}
    if len(lengths) != 1 or any(
        x.dim() != 4 for layer in part.layers for x in (layer.keys, layer.values)
    ):
        raise Refused("the layers of its cache are not alike")
    return GrowingCache(cache)
