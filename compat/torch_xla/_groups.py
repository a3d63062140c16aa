"""The process groups behind ``xla_model``'s collectives, which need no ``init_process_group``."""

import functools
from collections.abc import Sequence

import torch.distributed as dist

from tarry._compat import default_store, private_group, replicas

Groups = Sequence[Sequence[int]] | None


def members(groups: Groups = None) -> tuple[int, ...]:
    """Return the ranks of this replica's group, in the group's order."""
    everyone = list(range(replicas.world_size()))
    if not groups:
        return tuple(everyone)
    if sorted(rank for group in groups for rank in group) != everyone:
        raise ValueError(
            f"groups must have each of the {len(everyone)} replicas once, but is {groups}"
        )
    return next(tuple(map(int, group)) for group in groups if replicas.rank() in group)


@functools.cache
def _store() -> dist.Store:
    if dist.is_initialized():
        return default_store()
    store: dist.Store = next(dist.rendezvous("env://"))[0]
    return store


@functools.cache
def group_of(ranks: tuple[int, ...]) -> dist.ProcessGroup:
    store = dist.PrefixStore(f"torch_xla{ranks}", _store())
    return private_group(store, ranks.index(replicas.rank()), len(ranks))
