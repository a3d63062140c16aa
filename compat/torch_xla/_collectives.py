"""Collectives among replicas. Those on the device's tensors are part of the step's program."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

import torch
import torch.distributed as dist
from torch import Tensor

import tarry
from tarry._compat import all_gather_single, hidden_from_dynamo, reduce_scatter_single, replicas
from torch_xla._groups import Groups, group_of, members, processes
from torch_xla._transfers import _maybe_convert_to_cpu

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "mul": dist.ReduceOp.PRODUCT,
    "and": dist.ReduceOp.BAND,
    "or": dist.ReduceOp.BOR,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}
REDUCE_SUM, REDUCE_MUL, REDUCE_AND, REDUCE_OR, REDUCE_MIN, REDUCE_MAX = _OPS


def _op(reduce_type: str) -> Any:
    if reduce_type not in _OPS:
        raise ValueError(f"reduce_type is {reduce_type!r}, but must be one of: {', '.join(_OPS)}")
    return _OPS[reduce_type]


def _scale(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else tensor.copy_(tensor * scale)


def _shares(value: Tensor, dim: int, count: int, ranks: Sequence[int]) -> Tensor:
    """Return `value` cut along `dim` into a share for each rank, stacked."""
    if count != len(ranks):
        raise ValueError(f"Cannot split into {count} shares among {len(ranks)} replicas")
    if value.size(dim) % count:
        raise ValueError(f"Dimension {dim} has size {value.size(dim)}, not a multiple of {count}")
    return torch.stack(value.detach().tensor_split(count, dim))


def _for_each(function: Callable[[Tensor], Tensor], values: Any, outputs: Any) -> Any:
    """Apply `function` to a tensor or to each of a list, into `outputs` if there are any."""
    if not isinstance(values, Tensor):
        places = [None] * len(values) if outputs is None else outputs
        return [_for_each(function, *pair) for pair in zip(values, places, strict=True)]
    result = function(values)
    if outputs is None:
        return result
    if outputs.shape != result.shape:
        raise ValueError(f"output has shape {[*outputs.shape]}, but must have {[*result.shape]}")
    outputs.detach().copy_(result)
    return outputs


@overload
def all_reduce(
    reduce_type: str,
    inputs: Tensor,
    scale: float = ...,
    groups: Groups = ...,
    pin_layout: bool = ...,
) -> Tensor: ...
@overload
def all_reduce(
    reduce_type: str,
    inputs: list[Tensor],
    scale: float = ...,
    groups: Groups = ...,
    pin_layout: bool = ...,
) -> list[Tensor]: ...
@hidden_from_dynamo
def all_reduce(
    reduce_type: str,
    inputs: Tensor | list[Tensor],
    scale: float = 1.0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor | list[Tensor]:
    """Return a tensor's reduction, or reduce each of a list in place."""
    if isinstance(inputs, Tensor):
        return all_reduce(reduce_type, [inputs.clone()], scale, groups)[0]
    op, ranks = _op(reduce_type), members(groups)
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for tensor in inputs:
        by_dtype.setdefault(tensor.dtype, []).append(tensor.detach())
    for tensors in by_dtype.values():
        if len(ranks) > 1:
            options = dist.AllreduceCoalescedOptions()
            options.reduceOp = op
            group_of(ranks).allreduce_coalesced(tensors, options)
        for tensor in tensors:
            _scale(tensor, scale)
    return inputs


@hidden_from_dynamo
def all_gather(
    value: Any,
    dim: int = 0,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    ranks = members(groups)

    def gather(tensor: Tensor) -> Tensor:
        tensor = torch.atleast_1d(tensor)
        if len(ranks) == 1:
            return torch.cat([tensor], dim)
        shares = tensor.new_empty(len(ranks), *tensor.shape)
        all_gather_single(shares, tensor.detach(), group_of(ranks))
        return torch.cat(shares.unbind(), dim)

    return _for_each(gather, value, output)


@hidden_from_dynamo
def reduce_scatter(
    reduce_type: str,
    input: Any,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    op, ranks = _op(reduce_type), members(groups)

    def scatter(tensor: Tensor) -> Tensor:
        shares = _shares(tensor, scatter_dim, shard_count, ranks)
        share = shares[0].clone()
        if len(ranks) > 1:
            reduce_scatter_single(share, shares, op, group_of(ranks))
        return _scale(share, scale)

    return _for_each(scatter, input, output)


@hidden_from_dynamo
def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor:
    ranks = members(groups)
    shares = _shares(value, split_dimension, split_count, ranks)
    if len(ranks) > 1:
        dist.all_to_all_single(shares, shares.clone(), group=group_of(ranks))
    return torch.cat(shares.unbind(), concat_dimension)


@hidden_from_dynamo
def collective_permute(value: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """Send `value` along each ``(source, target)``. A replica that gets nothing has zeros."""
    ranks, rank = members(), replicas.rank()
    for ends in zip(*pairs, strict=True):
        if len(set(ends)) != len(ends) or not set(ends) <= set(ranks):
            raise ValueError(
                f"pairs must have each of the {len(ranks)} replicas at most once as a source "
                f"and once as a target, but is {pairs}"
            )
    value = value.detach()
    if len(ranks) == 1:
        return value.clone() if pairs else torch.zeros_like(value)
    routes = {(int(source), int(target)) for source, target in pairs}
    sent = [int((rank, peer) in routes) for peer in ranks]
    received = [int((peer, rank) in routes) for peer in ranks]
    rows = value.new_empty(sum(received), value.numel())
    dist.all_to_all_single(
        rows, value.reshape(1, value.numel())[: sum(sent)], received, sent, group_of(ranks)
    )
    return rows.view(value.shape) if any(received) else torch.zeros_like(value)


@hidden_from_dynamo
def collective_broadcast(
    tensors: Iterable[Tensor], root_ordinal: int = 0, groups: Groups = None, pin_layout: bool = True
) -> None:
    ranks = members(groups)
    if root_ordinal not in ranks:
        raise ValueError(f"The root {root_ordinal} is not among this group's replicas, {ranks}")
    if len(ranks) > 1:
        for tensor in tensors:
            group_of(ranks).broadcast(tensor.detach(), ranks.index(root_ordinal))


def broadcast_master_param(model: torch.nn.Module) -> None:
    collective_broadcast([*model.parameters(), *model.buffers()])
    tarry.sync()


def _everyones(value: Any) -> list[Any]:
    tarry.sync()
    ranks = processes()
    values = [value] * len(ranks)
    if len(ranks) > 1:
        dist.all_gather_object(values, value, group_of(ranks))
    return values


@hidden_from_dynamo
def rendezvous(tag: str, payload: bytes = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    """Sync, wait for all replicas, and return their payloads."""
    if not isinstance(payload, bytes):
        raise TypeError(f"payload must be bytes, but is of type {type(payload).__name__}")
    if replicas and tuple(sorted(replicas)) != processes():
        raise ValueError(f"All replicas take part in a rendezvous, but replicas is {replicas}")
    return _everyones(payload)


@hidden_from_dynamo
def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    return reduce_fn(_everyones(_maybe_convert_to_cpu(data)))
