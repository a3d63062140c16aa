"""`tarry.DeviceLoader`, for one device or for several that take turns."""

import collections
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import torch

from tarry._compat import SteppingLoader, resolved
from torch_xla._transfers import shard_inputs
from torch_xla.debug import profiler

Device = torch.device | str


class PerDeviceLoader:
    """One pass over a device's batches."""

    def __init__(self, batches: Iterator[Any], source: Any, sharding: object = None) -> None:
        self._batches, self._source, self._sharding = batches, source, sharding

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        # A tensor leaves the host when a program first uses it, and then only in its shards.
        return shard_inputs(next(self._batches), self._sharding)

    next = __next__

    def __len__(self) -> int:
        return len(self._source)


class MpDeviceLoader(SteppingLoader):
    """`batchdim`, `loader_prefetch_size` and the number of threads have no effect."""

    def __init__(
        self,
        loader: Iterable[Any],
        device: Device,
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: object = None,
    ) -> None:
        if type(batches_per_execution) is not int or batches_per_execution < 1:
            raise ValueError(
                f"batches_per_execution is {batches_per_execution!r}, but must be at least 1"
            )
        super().__init__(loader, device, device_prefetch_size, batches_per_execution)
        # Transformers writes a sharding here.
        self._parallel_loader_kwargs = {"input_sharding": input_sharding}

    def __iter__(self) -> Iterator[Any]:
        return PerDeviceLoader(
            super().__iter__(), self, self._parallel_loader_kwargs["input_sharding"]
        )

    def step_is_open(self) -> bool:
        was_marked = profiler.get_tracer_marked_step()
        profiler.set_tracer_marked_step(False)
        return not was_marked


class _Share:
    """The batches of one of several devices. A last round that is not full is dropped."""

    def __init__(self, dealer: "ParallelLoader") -> None:
        self._dealer = dealer
        self.dealt: collections.deque[Any] = collections.deque()

    def __len__(self) -> int:
        return self._dealer.per_device_samples()

    def __iter__(self) -> Iterator[Any]:
        while self._dealer._fill(self):
            yield self.dealt.popleft()


class ParallelLoader:
    """Deals one pass over `cpu_loader` to the devices. It takes `MpDeviceLoader`'s options."""

    def __init__(
        self, cpu_loader: Iterable[Any], devices: Sequence[Device], *args: Any, **kwargs: Any
    ) -> None:
        if not devices:
            raise ValueError("ParallelLoader needs at least one device")
        self._loader, self._dealing = cpu_loader, threading.Lock()
        self._rounds: Iterator[tuple[Any, ...]] = zip(
            *[iter(cpu_loader)] * len(devices), strict=False
        )
        self._shares = [_Share(self) for _ in devices]
        self._loaders = {
            resolved(device): MpDeviceLoader(share, device, *args, **kwargs)
            for device, share in zip(devices, self._shares, strict=True)
        }
        self._passes: dict[torch.device, Iterator[Any]] = {}

    def per_device_loader(self, device: Device) -> Iterator[Any]:
        if (device := resolved(device)) not in self._loaders:
            raise ValueError(f"{device} is not one of this loader's devices")
        if device not in self._passes:
            self._passes[device] = iter(self._loaders[device])
        return self._passes[device]

    def per_device_samples(self) -> int:
        return len(self._loader) // len(self._shares)  # type: ignore[arg-type]

    def close(self) -> None:
        self._rounds = iter(())
        for loader in self._loaders.values():
            loader.stop_prefetching()

    def _fill(self, wanting: _Share) -> bool:
        with self._dealing:
            if not wanting.dealt:
                for share, batch in zip(self._shares, next(self._rounds, ()), strict=False):
                    share.dealt.append(batch)
            return bool(wanting.dealt)
