"""Starts one process for each replica."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from _tarry.native import C
from _tarry.torch_internals.distributed import LAUNCHERS_PORT, rank_zero_hosts_other_ports
from tarry._device import device_module, first_use, plugins
from tarry._distributed import replicas

_LOOPBACK = "127.0.0.1"
_is_replica = False


def launch(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    start_method: str = "spawn",
) -> None:
    """Call ``fn(index, *args)`` in several processes, and wait for them.

    Each gets the variables that ``torchrun`` sets, and its share of the cores. If one fails, the
    others are ended and its error is raised. A single process is this one, and so is each of
    ``torchrun``'s, with its local rank for the index.

    Args:
        fn: What each process runs.
        args: Its arguments after the index.
        nprocs: How many processes. By default there is one for each device.
        start_method: That of `multiprocessing`.

    Example:
        >>> tarry.launch(print, ("is ready",), nprocs=1)
        0 is ready
    """
    if nprocs is not None and (type(nprocs) is not int or nprocs < 1):
        raise ValueError(f"nprocs is {nprocs!r}, but must be None or an integer of at least 1")
    first_use.ask()
    if _is_replica or dist.is_torchelastic_launched():
        _run(fn, args)
    elif (count := nprocs or C.device_count()) == 1:
        with _meeting_place(1), _variables(RANK="0", LOCAL_RANK="0"):
            _run(fn, args)
    else:
        threads = max(torch.get_num_threads() // count, 1)
        threads_each = os.environ.get("OMP_NUM_THREADS") or str(threads)
        with _meeting_place(count), _variables(OMP_NUM_THREADS=threads_each, CPU_NUM_DEVICES="1"):
            torch.multiprocessing.start_processes(
                _be_replica, (fn, args), count, start_method=start_method
            )


def _be_replica(index: int, fn: Callable[..., object], args: Sequence[Any]) -> None:
    global _is_replica
    _is_replica = True
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index))
    if (threads := os.environ["OMP_NUM_THREADS"]).isdecimal():
        torch.set_num_threads(max(int(threads), 1))
    _run(fn, args)


def _run(fn: Callable[..., object], args: Sequence[Any]) -> None:
    first_use.ask()
    index = replicas.local_rank()
    plugins.take_own_card()
    device_module.set_device(index % C.device_count())
    launchers = {LAUNCHERS_PORT: os.environ.get("MASTER_PORT", "")}
    with _variables(**launchers), rank_zero_hosts_other_ports:
        fn(index, *args)
    C.finish_collectives()
    C.wait()


@contextlib.contextmanager
def _meeting_place(count: int) -> Iterator[None]:
    """Host the store here, on a port that is ours already, and out of other machines' reach."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    with _variables(
        MASTER_ADDR=_LOOPBACK,
        MASTER_PORT=str(store.port),
        WORLD_SIZE=str(count),
        LOCAL_WORLD_SIZE=str(count),
        TORCHELASTIC_USE_AGENT_STORE="True",
        GLOO_SOCKET_IFNAME=os.environ.get("GLOO_SOCKET_IFNAME", "lo"),
    ):
        yield


@contextlib.contextmanager
def _variables(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
