"""Importing this adds ``init_method="xla://"``. The backend ``"xla"`` is Tarry's own."""

import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist


class _ByBackend(type):
    def __instancecheck__(cls, group: Any) -> bool:
        return isinstance(group, dist.ProcessGroup) and dist.get_backend(group) == "xla"


class ProcessGroupXla(metaclass=_ByBackend):
    """Only for `isinstance`: groups come from ``init_process_group`` and ``new_group``."""


def _meet(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
    given = dict(parse_qsl(urlparse(url).query))
    if int(given.get("world_size", os.environ.get("WORLD_SIZE", 1))) == 1:
        yield dist.HashStore(), 0, 1
    else:
        yield from dist.rendezvous(url.replace("xla:", "env:", 1), **options)


dist.register_rendezvous_handler("xla", _meet)
