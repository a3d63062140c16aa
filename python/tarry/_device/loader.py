"""Moves batches to the device ahead of their use, and ends a step between them."""

import atexit
import itertools
import os
import queue
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch

from tarry._device import steps
from tarry._device.nested import moved

_END = object()
_POLL_SECONDS, _EXIT_SECONDS = 0.05, 5


class Prefetcher:
    """Iterates on a thread of its own, up to `depth` items ahead."""

    _running: ClassVar[weakref.WeakSet["Prefetcher"]] = weakref.WeakSet()

    def __init__(self, items: Iterator[Any], depth: int) -> None:
        self._ready: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(depth)
        self._stopped = threading.Event()
        # Samplers seed themselves from the global generator, which must not race with the model.
        self._ready.put((next(items, _END), None))
        self._thread = threading.Thread(target=self._fetch, args=(items,), daemon=True)
        self._process = os.getpid()
        self._running.add(self)
        self._thread.start()

    def __iter__(self) -> Iterator[Any]:
        items = self._take()
        weakref.finalize(items, self._stopped.set)
        return items

    def _take(self) -> Iterator[Any]:
        while not self._stopped.is_set():
            try:
                item, error = self._ready.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if error is not None:
                raise error
            if item is _END:
                return
            yield item

    def close(self, timeout: float | None = None) -> None:
        self._stopped.set()
        if self._process == os.getpid():
            self._thread.join(timeout)

    def _fetch(self, items: Iterator[Any]) -> None:
        try:
            for item in itertools.chain(items, [_END]):
                if not self._hand_over(item, None):
                    return
        except BaseException as error:
            self._hand_over(None, error)

    def _hand_over(self, item: Any, error: BaseException | None) -> bool:
        while not self._stopped.is_set():
            try:
                self._ready.put((item, error), timeout=_POLL_SECONDS)
                return True
            except queue.Full:
                continue
        return False


@atexit.register
def _stop_prefetching() -> None:
    # Python's shutdown aborts a thread that is inside PyTorch.
    for prefetcher in list(Prefetcher._running):
        prefetcher.close(_EXIT_SECONDS)


class DeviceLoader:
    """Yields batches with their tensors on the device, and syncs before each.

    Args:
        loader: Any iterable of batches. Their tensors may be nested in any way.
        device: Where the tensors go.
        prefetch: How many batches a thread loads ahead. With 0, each is loaded when it is needed.

    Example:
        >>> [batch.device.type for batch in tarry.DeviceLoader([torch.ones(2), torch.ones(2)])]
        ['xla', 'xla']
    """

    _batches_per_step = 1

    def __init__(
        self, loader: Iterable[Any], device: torch.device | str = "xla", prefetch: int = 4
    ) -> None:
        if type(prefetch) is not int or prefetch < 0:
            raise ValueError(f"prefetch is {prefetch!r}, but must be an integer of at least 0")
        self._loader, self._device, self._prefetch = loader, steps.resolved(device), prefetch
        self._pass: Prefetcher | None = None

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        self._close()
        return self._as_steps(self._ahead(map(self._moved, self._loader)))

    def _close(self) -> None:
        if self._pass is not None:
            self._pass.close()
            self._pass = None

    def _moved(self, batch: Any) -> Any:
        return moved(batch, self._device)

    def _ahead(self, batches: Iterator[Any]) -> Iterator[Any]:
        # Accelerate trims what it gathers as soon as its loader has given the last batch.
        if self._prefetch == 0 or hasattr(self._loader, "gradient_state"):
            return batches
        self._pass = Prefetcher(batches, self._prefetch)
        return iter(self._pass)

    def _as_steps(self, batches: Iterator[Any]) -> Iterator[Any]:
        for index, batch in enumerate(batches):
            if index % self._batches_per_step == 0:
                self._end_step()
            yield batch
        self._end_step()

    def _end_step(self) -> None:
        steps.sync_because("torch_xla.sync in parallel loader at step end")
