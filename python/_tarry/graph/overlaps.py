"""Keeps a functionalized graph from arguments that share memory as its examples did not.

Such a graph reads all of its arguments first and writes them last, so a write does not show
through another argument. Dynamo has no guard for that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from _tarry.native import C
from _tarry.torch_internals.aot_autograd import Assumptions


def _sharing(arguments: Sequence[Any]) -> list[Any]:
    """For each storage that several arguments have: its size, and where each of them lies."""
    users: dict[torch.UntypedStorage, list[tuple[int, int]]] = {}
    for i, each in enumerate(arguments):
        if isinstance(each, torch.Tensor) and each.layout == torch.strided:
            users.setdefault(each.untyped_storage(), []).append((i, int(each.storage_offset())))
    return [(storage.nbytes(), places) for storage, places in users.items() if len(places) > 1]


def guarded(
    compiled: Callable[..., Any],
    assumptions: Assumptions,
    original: Callable[..., Any],
    examples: Sequence[Any],
) -> Callable[..., Any]:
    """Return a function that leaves the calls that break the assumptions to `original`."""
    written = assumptions.written
    # Compiled autograd passes its gradients in a list, which the graph must be able to empty.
    if any(isinstance(each, list) for each in examples):
        return compiled

    if assumptions.has_shared_bases:
        expected, everything = _sharing(examples), list(range(len(examples)))

        def with_shared_bases(*arguments: Any) -> Any:
            fits = _sharing(arguments) == expected
            fits = fits and not C.writes_overlap(arguments, everything, True)
            return (compiled if fits else original)(*arguments)

        return with_shared_bases

    def with_writes(*arguments: Any) -> Any:
        return (original if C.writes_overlap(arguments, written, False) else compiled)(*arguments)

    return with_writes if written else compiled
