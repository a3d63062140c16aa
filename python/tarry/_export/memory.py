"""Copies tensors with their strides, and with the memory that they share."""

import contextlib
import mmap
from collections.abc import Sequence
from typing import NamedTuple

import torch

# That of complex128.
_MAX_ITEMSIZE = 16
# A block with this many bytes in gaps takes only the pages that its tensors touch.
_SPARSE_BYTES = 2**20


class Placement(NamedTuple):
    """Where a tensor lies. Tensors that overlap, directly or through others, are in one block."""

    block: int
    offset: int  # in elements
    strides: tuple[int, ...]


def is_plain(value: object) -> bool:
    """Whether it is a tensor whose elements simply lie in its storage."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


def _span(tensor: torch.Tensor, strides: Sequence[int]) -> int:
    """The elements from its first to its last."""
    steps = (stride * (size - 1) for size, stride in zip(tensor.shape, strides, strict=True))
    return 1 + sum(steps) if tensor.numel() else 0


def span_in_bytes(tensor: torch.Tensor, place: Placement) -> int:
    return _span(tensor, place.strides) * tensor.itemsize


def block_size(tensors: Sequence[torch.Tensor], places: Sequence[Placement]) -> int:
    """In bytes."""
    pairs = zip(tensors, places, strict=True)
    return max(p.offset * each.itemsize + span_in_bytes(each, p) for each, p in pairs)


def with_narrow_gaps(tensor: torch.Tensor, place: Placement) -> Placement:
    """Shrink each gap to one element. The same views and reshapes then need a copy as before."""
    strides = list(place.strides)
    # The strides that the next dimension would have without a gap, before and after.
    wide = narrow = 1
    span = 1  # of the dimensions so far
    for dim in sorted(range(tensor.dim()), key=strides.__getitem__):
        size, stride = tensor.shape[dim], strides[dim]
        if size > 1 and stride:
            if stride < span:
                return place  # Its elements may overlap.
            strides[dim] = narrow + (stride != wide)
            span += (size - 1) * stride
            wide, narrow = size * stride, size * strides[dim]
    return Placement(place.block, 0, tuple(strides))


def _extent(tensor: torch.Tensor) -> tuple[int, int, int]:
    """Its address space, first byte and end. Separate storages on the CPU may overlap."""
    storage, begin = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
    space, begin = (0, storage.data_ptr() + begin) if tensor.is_cpu else (id(storage), begin)
    return space, begin, begin + _span(tensor, tensor.stride()) * tensor.itemsize


def placements(tensors: Sequence[torch.Tensor]) -> list[Placement]:
    extents = [*map(_extent, tensors)]
    blocks: list[list[int]] = []
    reach = (-1, 0)
    for i in sorted(range(len(tensors)), key=extents.__getitem__):
        space, begin, end = extents[i]
        if (space, begin) >= reach:
            blocks.append([])
        blocks[-1].append(i)
        reach = max(reach, (space, end))

    placed: dict[int, Placement] = {}
    # By their first tensors, so that the numbers do not depend on addresses.
    for number, block in enumerate(sorted(blocks, key=min)):
        first = extents[block[0]][1]
        # The block may have to start early, for each tensor to be a whole number of elements in.
        for start in range(first, first - _MAX_ITEMSIZE, -1):
            offsets = [divmod(extents[i][1] - start, tensors[i].itemsize) for i in block]
            if not any(rest for _, rest in offsets):
                break
        else:
            raise ValueError("Two of the model's tensors overlap by a part of an element")
        for i, (offset, _) in zip(block, offsets, strict=True):
            placed[i] = Placement(number, offset, tensors[i].stride())
    return [placed[i] for i in range(len(tensors))]


def by_block(places: Sequence[Placement]) -> list[list[int]]:
    """Return the positions of each block's tensors."""
    blocks: dict[int, list[int]] = {}
    for i, place in enumerate(places):
        blocks.setdefault(place.block, []).append(i)
    return list(blocks.values())


def has_gaps_or_repeats(tensor: torch.Tensor) -> bool:
    return not tensor.permute(order_in_memory(tensor)).is_contiguous()


def order_in_memory(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its dimensions, from the outermost."""
    return tuple(sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim]))


def _view(block: torch.Tensor, like: torch.Tensor, place: Placement) -> torch.Tensor:
    view = torch.empty(0, dtype=like.dtype, device=block.device)
    return view.set_(block.untyped_storage(), place.offset, like.shape, place.strides)


def _sparse_zeros(count: int, dtype: torch.dtype) -> torch.Tensor:
    pages = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)


def in_one_block(
    values: Sequence[torch.Tensor], places: Sequence[Placement], device: torch.device
) -> list[torch.Tensor]:
    """Return new tensors with these values, at these places in one new storage."""
    pairs = list(zip(values, places, strict=True))
    size = block_size(values, places)
    widest = max(values, key=lambda each: each.itemsize)
    count = -(-size // widest.itemsize)
    if size - sum(each.nbytes for each in values) < _SPARSE_BYTES:
        block = torch.zeros(count, dtype=widest.dtype, device="cpu")
    else:
        block = _sparse_zeros(count, widest.dtype)
    for each, place in pairs:
        # `copy_` refuses to write an element twice, as it would along an expanded dimension.
        once = tuple(slice(None if stride else 1) for stride in place.strides)
        _view(block, each, place)[once].copy_(each.detach()[once])
    block = block.to(device)
    return [_view(block, each, place) for each, place in pairs]


def copies(
    tensors: Sequence[torch.Tensor], device: torch.device | None = None
) -> list[torch.Tensor]:
    """Return copies of plain tensors, each on `device` or else on its own."""
    places = placements(tensors)
    made: dict[int, torch.Tensor] = {}
    for block in by_block(places):
        members, where = [tensors[i] for i in block], device or tensors[block[0]].device
        made.update(
            zip(block, in_one_block(members, [places[i] for i in block], where), strict=True)
        )
    return [made[i] for i in range(len(tensors))]
