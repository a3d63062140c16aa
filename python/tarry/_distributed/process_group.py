"""Makes ``"xla"`` a backend of `torch.distributed`."""

import datetime
import functools
import itertools
from typing import Any

import torch.distributed as dist

from _tarry.native import C
from _tarry.torch_internals import distributed as internals
from _tarry.torch_internals.aliases import default_store
from tarry._distributed import devices, replicas

# Tensors on the host take the same connections, so that all collectives have one order.
DEVICES = ["cpu", "xla"]
_attempts = itertools.count()


def backend(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    C.finish_collectives()
    gloo = dist.ProcessGroupGloo(store, rank, size, timeout=timeout)
    return C.process_group(gloo, devices.group_of(gloo, store, timeout))


def private_group(store: dist.Store, rank: int, size: int) -> dist.ProcessGroup:
    """Return a group that only its members create, and that leaves the default one to the user."""
    ours = backend(store, rank, size, dist.constants.default_pg_timeout)
    return internals.group_of(ours, DEVICES, store)


@functools.cache
def shared_store() -> dist.Store:
    """The default group's, or else the launcher's."""
    if dist.is_initialized():
        return default_store()
    store: dist.Store = next(dist.rendezvous("env://"))[0]
    return store


def join_devices() -> None:
    """Every rank calls this. Making the first group of them all does it too."""
    if not devices.are_joined():
        # The store still has the addresses of an attempt that failed.
        store = dist.PrefixStore(f"tarry.devices{next(_attempts)}", shared_store())
        backend(store, replicas.rank(), replicas.world_size(), dist.constants.default_pg_timeout)


def register() -> None:
    dist.Backend.register_backend("xla", backend, devices=DEVICES)
    for patch in internals.PATCHES:
        patch.apply()
