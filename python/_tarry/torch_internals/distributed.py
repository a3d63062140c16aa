"""What the backend "xla" needs of `torch.distributed` beyond being registered."""

import datetime
import os
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from _tarry.native import C
from _tarry.torch_internals.patching import patch

_C10D = "torch.distributed.distributed_c10d"
_LAUNCHER_HOSTS = "TORCHELASTIC_USE_AGENT_STORE"
# The variable that holds MASTER_PORT as the launcher set it.
LAUNCHERS_PORT = "_TARRY_LAUNCHERS_PORT"


@patch(_C10D, "_new_process_group_helper")
def default_group_takes_host_tensors(
    original: Any,
    group_size: int,
    group_rank: int,
    global_ranks_in_group: list[int],
    backend: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """With no backend named, PyTorch serves the accelerator's tensors and no others."""
    if backend == dist.Backend.UNDEFINED:
        has_nccl = dist.is_nccl_available() and torch.cuda.is_available()
        backend = dist.Backend("cpu:xla,xla:xla,cuda:nccl" if has_nccl else "xla")
    return original(group_size, group_rank, global_ranks_in_group, backend, *args, **kwargs)


@patch("torch.distributed", "monitored_barrier", "distributed_c10d.monitored_barrier")
def monitored_barrier_takes_our_groups(
    original: Any,
    group: dist.ProcessGroup | None = None,
    timeout: datetime.timedelta | float | None = None,
    wait_all_ranks: bool = False,
) -> Any:
    """PyTorch refuses every backend but the one named "gloo", and ours is Gloo underneath."""
    members = dist.group.WORLD if group is None else group
    if not isinstance(members, dist.ProcessGroup) or dist.get_backend(members) != "xla":
        return original(group, timeout, wait_all_ranks)
    if isinstance(timeout, float):
        timeout = datetime.timedelta(seconds=timeout)
    limit = dist.constants.default_pg_timeout if timeout is None else timeout
    return members.monitored_barrier(limit, wait_all_ranks=wait_all_ranks)  # type: ignore[attr-defined]


@patch("torch.distributed.rendezvous", "_create_c10d_store")
def rank_zero_hosts_other_ports(
    original: Any, hostname: str, port: int, *args: Any, **kwargs: Any
) -> Any:
    """Scripts often set a MASTER_PORT of their own, where PyTorch would wait for the launcher."""
    if str(port) == os.environ.get(LAUNCHERS_PORT) or _LAUNCHER_HOSTS not in os.environ:
        return original(hostname, port, *args, **kwargs)
    setting = os.environ.pop(_LAUNCHER_HOSTS)
    try:
        return original(hostname, port, *args, **kwargs)
    finally:
        os.environ[_LAUNCHER_HOSTS] = setting


@patch("torch.distributed", "_verify_params_across_processes", "Reducer._rebuild_buckets")
def ddp_agrees_on_the_host(original: Any, *args: Any, **kwargs: Any) -> Any:
    """These send a few sizes and read them at once, and each would be a program to compile."""
    C.keep_collectives_on_host(True)
    try:
        return original(*args, **kwargs)
    finally:
        C.keep_collectives_on_host(False)


def group_of(backend: Any, devices: Iterable[str], store: dist.Store) -> dist.ProcessGroup:
    """Return a group of the backend's ranks, of which `torch.distributed` keeps no record."""
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    kind = dist.ProcessGroup.BackendType.CUSTOM
    group._set_default_backend(kind)
    for device in devices:
        group._register_backend(torch.device(device), kind, backend)
    return group


PATCHES = (default_group_takes_host_tensors, monitored_barrier_takes_our_groups)
