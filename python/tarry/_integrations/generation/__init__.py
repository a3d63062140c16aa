"""Makes Transformers' `generate` and continuous batching replay their steps.

The other modules here import Transformers, so each is loaded only once the part that it changes is.

    attention.py   takes the place of "sdpa" for keys that are in one of the caches below
    caches.py      gives a growing cache fixed shapes for the length of one call of `generate`
    decoder.py     replays the model's step on such a cache
    loops.py       chooses the loop that calls that step, and sampling.py is our own
    filters.py     top-p, top-k and suppressed tokens, without sorting or searching
    batching.py    continuous batching, on the paged cache of pages.py
"""

import importlib
import sys
from collections.abc import Iterable
from typing import Any

from tarry._integrations.fitting import Change, integrate

_EARLIEST_RELEASE = (5, 27)
_PARTS = {
    "transformers.modeling_utils": "attention",
    "transformers.generation.utils": "loops",
    "transformers.generation.logits_process": "filters",
    "transformers.generation.continuous_batching.continuous_api": "batching",
}


def _changes(module: Any) -> Iterable[Change]:
    release = sys.modules["transformers"].__version__.split(".")[:2]
    if tuple(map(int, release)) < _EARLIEST_RELEASE:
        return []
    part = importlib.import_module(f"{__name__}.{_PARTS[module.__name__]}")
    return list(part.changes(module))


def install() -> None:
    for name in _PARTS:
        integrate(name, _changes)
