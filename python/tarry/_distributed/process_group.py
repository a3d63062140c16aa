"""Makes ``"xla"`` a backend of `torch.distributed`."""

import datetime
from typing import Any

import torch
import torch.distributed as dist

from _tarry.native import C

# Tensors on the host take the same connections, so that all collectives have one order.
DEVICES = ["cpu", "xla"]


def backend(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    C.finish_collectives()
    return C.process_group(dist.ProcessGroupGloo(store, rank, size, timeout=timeout))


def private_group(store: dist.Store, rank: int, size: int) -> dist.ProcessGroup:
    """Return a group that only its members create, and that leaves the default one to the user."""
    group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.CUSTOM
    ours = backend(store, rank, size, dist.constants.default_pg_timeout)
    group._set_default_backend(kind)
    for device in DEVICES:
        group._register_backend(torch.device(device), kind, ours)
    return group


def register() -> None:
    dist.Backend.register_backend("xla", backend, devices=DEVICES)
