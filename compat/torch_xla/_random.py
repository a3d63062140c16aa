"""The generator's state as one integer: the seed, and above its 64 bits the count of draws."""

import contextlib
import operator
from collections.abc import Iterator

from tarry import _compat
from tarry._compat import Device

_SEEDS = 2**64


def get_rng_state(device: Device = None) -> int:
    generator = _compat.generator(device)
    return generator.get_offset() * _SEEDS + generator.initial_seed()


def set_rng_state(seed: int, device: Device = None) -> None:
    draws, seed = divmod(operator.index(seed), _SEEDS)
    _compat.generator(device).manual_seed(seed).set_offset(max(draws, 0))


@contextlib.contextmanager
def fork_rng(device: Device = None, enabled: bool = True) -> Iterator[None]:
    """Put the generator back as it was when the block ends."""
    generator = _compat.generator(device)
    state = generator.get_state()
    try:
        yield
    finally:
        if enabled:
            generator.set_state(state)
