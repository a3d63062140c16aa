"""One step of continuous batching, whose shapes depend only on a rounded number of tokens."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.generation.continuous_batching.cache import PagedAttentionCache

from tarry._device import plugins
from tarry._integrations.generation.attention import PAGED

# On the CPU engine a block table costs only what is used of it, so most requests share one width.
_LEAST_TABLE_WIDTH = 32
_LEAST_ROWS_OF_LOGITS = 16


def padded(count: int) -> int:
    """Each size is a program, and each token of padding costs what a real one does."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if power >= 16 and count <= power * 3 // 4 else power


class Sizes(NamedTuple):
    tokens: int
    sequences: int
    table_width: int
    logits: int

    def parts(self) -> list[int]:
        """The lengths of a `Batch`'s fields, which go to the device as one array."""
        tokens, sequences = self.tokens, self.sequences
        return [
            tokens,
            tokens,
            tokens,
            sequences,
            sequences,
            sequences * self.table_width,
            self.logits,
        ]


class Batch(NamedTuple):
    ids: Any
    positions: Any
    slots: Any  # each token's page, times the size of one, plus its place there
    key_counts: Any
    query_ends: Any
    block_table: Any
    logit_rows: Any


def describe_batch(host: Any, page_size: int) -> tuple[Sizes, Tensor]:
    """Read what Transformers has put in its inputs, which are on the CPU."""
    count, tokens = host.num_request_in_batch, host.total_seqlen_q
    query_ends = host.cumulative_seqlens_q.numpy()[: count + 1]
    key_counts = np.diff(host.cumulative_seqlens_k["full_attention"].numpy()[: count + 1])
    pages = -(-int(key_counts.max()) // page_size)
    wanted = sum(each.has_new_token for each in host.requests_in_batch)
    rows, width = padded(tokens), 1 << (pages - 1).bit_length()
    logits = min(rows, max(padded(max(wanted, 1)), _LEAST_ROWS_OF_LOGITS))
    if plugins.in_use():
        sizes = Sizes(rows, padded(count), width, logits)
    else:
        sizes = Sizes(rows, rows, max(width, _LEAST_TABLE_WIDTH), logits)

    # Padding has slot 0, in the first page, which Transformers gives to no request.
    packed = np.zeros(sum(sizes.parts()), np.int32)
    batch = Batch(*np.split(packed, np.cumsum(sizes.parts()[:-1])))
    table, positions = host.numpy_block_table[0, :count, :pages], host.position_ids.numpy()[:tokens]
    owners = np.repeat(np.arange(count), np.diff(query_ends))
    batch.ids[:tokens], batch.positions[:tokens] = host.input_ids.numpy()[:tokens], positions
    batch.slots[:tokens] = table[owners, positions // page_size] * page_size + positions % page_size
    batch.key_counts[:count] = key_counts
    batch.query_ends[:count], batch.query_ends[count:] = query_ends[1:], tokens
    batch.block_table.reshape(sizes.sequences, -1)[:count, :pages] = table
    batch.logit_rows[:wanted] = host.logits_indices.numpy()[:wanted]
    return sizes, torch.from_numpy(packed)


class _StepCache(PagedAttentionCache):  # type: ignore[misc]
    """Transformers makes no masks for a cache of this class.

    A block is a page of keys and then one of values for each layer. Within a page each head is
    contiguous, which is our own choice, since Transformers only ever copies whole blocks.
    """

    def __init__(self, pages: Tensor, windows: tuple[int, ...], batch: Batch) -> None:
        self._pages, self._windows, self._batch = pages, windows, batch
        _, heads, size, _ = pages.shape
        slots = batch.slots.long()
        first_head = slots // size * (heads * size) + slots % size
        self._rows = (
            first_head + torch.arange(heads, device=pages.device)[:, None] * size
        ).flatten()

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        kwargs[PAGED] = functools.partial(self._attend, layer_idx)
        return keys, values

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, _: Any) -> Any:
        batch, features = self._batch, q.shape[-1]
        count = len(self._pages) - 2 * len(self._windows) + 1
        keys, values = (self._pages.narrow(0, 2 * layer + i, count) for i in (0, 1))
        for pages, new in ((keys, k), (values, v)):
            pages.view(-1, features).index_copy_(
                0, self._rows, new.to(pages.dtype).reshape(-1, features)
            )
        table = batch.block_table.view(len(batch.key_counts), -1)
        return torch.ops.tarry.paged_attention(
            q.to(keys.dtype),
            keys,
            values,
            batch.key_counts,
            batch.query_ends,
            table,
            scale,
            self._windows[layer],
        )


def batch_step(
    model: Any, pages: Tensor, windows: tuple[int, ...], sizes: Sizes, packed: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the logits that are wanted, and the tokens that they follow."""
    batch = Batch(*packed.split(sizes.parts()))
    logits = model(
        input_ids=batch.ids[None],
        position_ids=batch.positions[None],
        cache=_StepCache(pages, windows, batch),
        use_cache=False,
        logits_to_keep=batch.logit_rows,
    ).logits
    return logits[0], batch.ids[batch.logit_rows]


class _Probe(PagedAttentionCache):  # type: ignore[misc]
    def __init__(self) -> None:
        self.plain_layers: list[int] = []
        self.shapes: set[torch.Size] = set()

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        def attend(q: Tensor, k: Tensor, v: Tensor, _: float, options: dict[str, Any]) -> Tensor:
            has_extras = any(
                options.get(name) is not None
                for name in ("position_bias", "softcap", "s_aux", "attention_mask")
            )
            if k is keys and v is values and not has_extras:
                self.plain_layers.append(layer_idx)
                self.shapes |= {k.shape, v.shape}
            return q.new_zeros(1, 1, q.shape[1], v.shape[3])

        kwargs[PAGED] = attend
        return keys, values


def attends_plainly(model: Any, layers: int) -> bool:
    """Whether each layer gives its attention just what its cache returned, in one shape."""
    probe, zero = _Probe(), torch.zeros(1, 1, dtype=torch.int32).to(model.device)
    with torch.no_grad():
        model(input_ids=zero, position_ids=zero, cache=probe, use_cache=False)
    return probe.plain_layers == list(range(layers)) and len(probe.shapes) == 1
