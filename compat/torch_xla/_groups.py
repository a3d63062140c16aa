"""The process groups behind ``xla_model``'s collectives, which need no ``init_process_group``."""

import functools
from collections.abc import Sequence

import torch.distributed as dist

from tarry._compat import private_group, replicas, shared_store
from torch_xla import runtime

Groups = Sequence[Sequence[int]] | None


def processes() -> tuple[int, ...]:
    return tuple(range(replicas.world_size()))


def members(groups: Groups = None) -> tuple[int, ...]:
    """Return the ranks of this replica's group, in the group's order."""
    if runtime.world_size() < runtime.process_count():
        return (replicas.rank(),)
    everyone = list(processes())
    if not groups:
        return tuple(everyone)
    if sorted(rank for group in groups for rank in group) != everyone:
        raise ValueError(
            f"groups must have each of the {len(everyone)} replicas once, but is {groups}"
        )
    return next(tuple(map(int, group)) for group in groups if replicas.rank() in group)


@functools.cache
def group_of(ranks: tuple[int, ...]) -> dist.ProcessGroup:
    store = dist.PrefixStore(f"torch_xla{ranks}", shared_store())
    return private_group(store, ranks.index(replicas.rank()), len(ranks))
