"""``xu``: small helpers of PyTorch/XLA's examples and tests."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tarry._compat import environment, rewritten
from torch_xla._unsupported import absent_names

__getattr__ = absent_names(
    __name__,
    """Cleaner DataWrapper LazyProperty TimedScope TmpFolder eprint flatten_nested_tuple
    get_print_fn list_copy_append null_print parallel_work shape timed""",
)


def for_each_instance_rewrite(
    value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], Any]
) -> Any:
    return rewritten(value, select_fn, fn)


def for_each_instance(
    value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], object]
) -> None:
    def visit(selected: Any) -> Any:
        fn(selected)
        return selected

    rewritten(value, select_fn, visit)


class _Repeater:
    """An iterator over `count` results of `make`, which a loop starts afresh."""

    def __init__(self, make: Callable[[], Any], count: int) -> None:
        self._count, self._taken = count, 0
        self._make = make

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return _Repeater(self._make, self._count)

    def __next__(self) -> Any:
        if self._taken >= self._count:
            raise StopIteration
        self._taken += 1
        return self._make()

    next = __next__


class SampleGenerator(_Repeater):
    def __init__(self, data: Any, sample_count: int) -> None:
        self._data = data
        super().__init__(self._sample, sample_count)

    def _sample(self) -> Any:
        return self._data


class FnDataGenerator(_Repeater):
    def __init__(
        self,
        func: Callable[[Any], Any],
        batch_size: int,
        gen_tensor: Callable[..., Any],
        dims: Sequence[int] | None = None,
        count: int = 1,
    ) -> None:
        super().__init__(lambda: (x := gen_tensor(batch_size, *(dims or [1])), func(x)), count)


def as_list(t: Any) -> Any:
    return t if isinstance(t, list | tuple) else [t]


def getenv_as(name: str, type: Callable[[Any], Any], defval: Any = None) -> Any:
    if (text := os.environ.get(name)) is None:
        return defval
    if type is not bool:
        return type(text)
    is_on = environment.switch(text)
    return int(text) != 0 if is_on is None else is_on


def check_env_flag(name: str, default: str = "") -> bool:
    return bool(environment.switch(os.environ.get(name, default)))


def get_free_tcp_ports(n: int = 1) -> list[int]:
    with contextlib.ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(n)]
        return [server.getsockname()[1] for server in servers]
