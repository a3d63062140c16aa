"""Ties a replay's results to the tensors that they share memory with, as autograd would have.

A launch gives each result a tensor of its own. But a write to a view must count as one to its base,
and gives that base a history if the written value has one.
"""

import collections
from collections.abc import Callable
from typing import Any

from torch import Tensor

from _tarry.native import C
from _tarry.torch_internals.call_state import base_of
from tarry._capture.outputs import Reference


def _can_view(x: Tensor, source: Tensor) -> bool:
    """Whether `as_strided` gives `x` from `source`."""
    kinds = [(each.dtype, each.is_conj(), each.is_neg()) for each in (x, source)]
    return kinds[0] == kinds[1] and not x.requires_grad and not source.requires_grad


class Aliases:
    def __init__(
        self, arguments: list[Tensor], made: list[Tensor], find: Callable[[Tensor], Reference]
    ) -> None:
        """`find` adds a tensor to `made` if the call made it, as it may have a view's base."""
        self._counters: list[tuple[int, Reference]] = []
        self._views: list[tuple[int, Reference]] = []
        families = collections.defaultdict[int, list[Tensor]](list)
        for each in arguments + made:
            families[C.version_counter_of(each)].append(each)
        for i, result in enumerate(made):
            family = families[counter] if (counter := C.version_counter_of(result)) else []
            if len(family) < 2:
                continue
            base = base_of(result)
            relatives = [x for x in family if x is not result and base_of(x) is base]
            # An argument that is a view will do for its base, which no guard may reach.
            source = next((x for x in arguments if base_of(x) is base), base) if relatives else base
            if relatives and base is not result and _can_view(result, source):
                self._views.append((i, find(source)))
            elif result is not family[0]:
                self._counters.append((i, find(family[0])))

    def restore(self, objects: list[Any], made: list[Tensor]) -> None:
        pools = objects, made
        for i, (pool, source) in self._counters:
            C.share_version_counter(made[i], pools[pool][source])
        for i, (pool, source) in self._views:
            x = made[i]
            made[i] = pools[pool][source].as_strided(x.shape, x.stride(), x.storage_offset())
