"""Makes ``"xla"`` a backend of `torch.distributed`."""

import datetime
from typing import Any

import torch.distributed as dist

from _tarry.native import C
from _tarry.torch_internals import distributed as internals

# Tensors on the host take the same connections, so that all collectives have one order.
DEVICES = ["cpu", "xla"]


def backend(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    C.finish_collectives()
    return C.process_group(dist.ProcessGroupGloo(store, rank, size, timeout=timeout))


def private_group(store: dist.Store, rank: int, size: int) -> dist.ProcessGroup:
    """Return a group that only its members create, and that leaves the default one to the user."""
    ours = backend(store, rank, size, dist.constants.default_pg_timeout)
    return internals.group_of(ours, DEVICES, store)


def register() -> None:
    dist.Backend.register_backend("xla", backend, devices=DEVICES)
    for patch in internals.PATCHES:
        patch.apply()
