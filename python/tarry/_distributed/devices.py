"""Connects the ranks' GPUs, so that they run collectives themselves."""

import datetime
import os
import secrets
import socket
import warnings
import zlib
from typing import NamedTuple

import torch.distributed as dist

from _tarry.native import C
from _tarry.torch_internals.distributed import ddp_agrees_on_the_host
from tarry._device import plugins
from tarry._distributed import replicas


class _Place(NamedTuple):
    """A process's place among those whose plugins have started together."""

    job: int = 0  # or 0 if its plugin has not
    rank: int = 0
    world_size: int = 1


class _Member(NamedTuple):
    job: int
    rank: int
    card: int  # tells it from other cards, or is 0 if the plugin cannot start with others
    random: int


_own = _Place()


def are_joined() -> bool:
    return _own.job != 0


def own_rank() -> int:
    return _own.rank


def obstacle() -> str | None:
    """Why this rank's device cannot be joined with the others', if that lies with this rank."""
    if (plugin := plugins.in_use()) is None or plugin.kind != "CUDA":
        return "it needs PJRT_DEVICE=CUDA"
    if plugin.native.has_started:
        return "this rank ran a program before it joined the others"
    if C.device_count() > 1:
        return "this rank has several cards. Start one process for each, as `torchrun` does"
    return None


def _card(plugin: plugins.Plugin | None) -> int:
    if plugin is None or obstacle():
        return 0
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return 1 + zlib.crc32(f"{host} {visible} {plugin.card or 0}".encode())


def _members(gloo: dist.ProcessGroupGloo, card: int) -> list[_Member]:
    own = _Member(_own.job, _own.rank, card, 1 + secrets.randbits(62))
    return [_Member(*row) for row in C.gather_numbers(gloo, own)]


def group_of(
    gloo: dist.ProcessGroupGloo, store: dist.Store, timeout: datetime.timedelta
) -> C.DeviceGroup | None:
    """All of Gloo's ranks call this, and either all get a group or none does."""
    global _own
    plugin, rank, size = plugins.in_use(), gloo.rank(), gloo.size()
    members = _members(gloo, _card(plugin))
    if plugin is None:
        return None
    # A store may outlive a group, and its keys with it.
    store = dist.PrefixStore(f"tarry{members[0].random}", store)
    if size == 1:
        return C.DeviceGroup([0], 1, 0, store, timeout)
    cards = {each.card for each in members}
    if 0 not in cards and len(cards) == size and size >= replicas.world_size():
        C.join_ranks(plugin.native, dist.PrefixStore("plugin", store), rank, size, timeout)
        ddp_agrees_on_the_host.apply()
        _own = _Place(members[0].random, rank, size)
        return C.DeviceGroup([*range(size)], size, rank, store, timeout)
    # XLA's groups are all of one size.
    if _own.job and {each.job for each in members} == {_own.job} and _own.world_size % size == 0:
        return C.DeviceGroup([each.rank for each in members], _own.world_size, rank, store, timeout)
    why = obstacle() or (0 not in cards and len(cards) < size and "ranks share a card")
    if plugin.kind == "CUDA" and why and not _own.job:
        warnings.warn(f"Collectives will go through the host, because {why}.", stacklevel=2)
    return None
