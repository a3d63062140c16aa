"""Gives Lightning's `Trainer` and `Fabric` the accelerator ``"tarry"``.

The accelerator goes in their registries. Their choices of a device for one process, of autocast
and of DDP's arguments take any outside accelerator for the CPU or CUDA, so those are amended.
So are its helpers for random state and for freeing memory, which know only CUDA.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tarry._device import device_module, plugins
from tarry._integrations import memory
from tarry._integrations.fitting import Change, amended, everywhere, integrate, wrapped

NAME = "tarry"
_RNG_KEY = "torch.xla"


class _Accelerator:
    """`devices` counts processes, each of which sees its own card as ``xla:0``."""

    package: str

    def setup_device(self, device: torch.device) -> None:
        if device.type != "xla":
            raise ValueError(f"The accelerator {NAME!r} runs on the xla device, not on {device}")
        plugins.take_own_card()
        device_module.set_device(device)

    def teardown(self) -> None:
        device_module.synchronize()

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        return device_module.memory_stats(device)

    @staticmethod
    def parse_devices(devices: Any) -> int:
        text = str(devices).strip()
        if not text.isdecimal() or int(text) < 1:
            raise ValueError(
                f"With accelerator={NAME!r}, `devices` is a number of processes, not {devices!r}"
            )
        return int(text)

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device("xla", 0)] * devices

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return NAME

    def __reduce__(self) -> Any:
        return _accelerator, (self.package,)


@functools.cache
def _accelerator_class(package: str) -> type:
    base = importlib.import_module(f"{package}.accelerators").Accelerator
    return type("TarryAccelerator", (_Accelerator, base), {"package": package})


def _accelerator(package: str) -> Any:
    """Unpickling this imports Tarry in a spawned process."""
    return _accelerator_class(package)()


def _connector(package: str, name: str, registry: str, module: Any) -> Iterator[Change]:
    def on_the_device(strategy: Any, connector: Any) -> Any:
        is_alone = type(strategy) is module.SingleDeviceStrategy
        if is_alone and isinstance(connector.accelerator, _Accelerator):
            return module.SingleDeviceStrategy(device=torch.device("xla", 0))
        return strategy

    def autocasting_the_device(plugin: Any, connector: Any) -> Any:
        is_for_cuda = type(plugin) is module.MixedPrecision and plugin.device == "cuda"
        if is_for_cuda and isinstance(connector.accelerator, _Accelerator):
            return module.MixedPrecision(plugin.precision, "xla")
        return plugin

    def without_cudas_ids(ids: list[int] | None, strategy: Any) -> list[int] | None:
        return None if isinstance(strategy.accelerator, _Accelerator) else ids

    ddp = importlib.import_module(f"{package}.strategies.ddp").DDPStrategy
    private = "_" * package.endswith("fabric")
    yield amended(getattr(module, name), "_choose_strategy", on_the_device)
    yield amended(getattr(module, name), "_check_and_init_precision", autocasting_the_device)
    yield amended(ddp, f"{private}determine_ddp_device_ids", without_cudas_ids)
    getattr(module, registry).register(NAME, _accelerator_class(package), "Tarry", override=True)


def _random_states(module: Any) -> Iterator[Change]:
    """`isolate_rng`, the sanity check, the learning-rate finder and spawned ranks use these."""

    def collect(states: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        indices = range(device_module.device_count())
        return states | {_RNG_KEY: [device_module.get_rng_state(index) for index in indices]}

    def restore(_: None, rng_state_dict: dict[str, Any]) -> None:
        # A rank may see fewer devices than the process that spawned it.
        states = rng_state_dict.get(_RNG_KEY, [])[: device_module.device_count()]
        for index, state in enumerate(states):
            device_module.set_rng_state(state, index)

    yield from everywhere(amended(module, "_collect_rng_states", collect))
    yield from everywhere(amended(module, "_set_rng_states", restore))


def _memory(module: Any) -> Iterator[Change]:
    def collect_garbage(original: Callable[[], None]) -> None:
        original()
        memory.release()

    yield from everywhere(wrapped(module, "garbage_collection_cuda", collect_garbage))


def install() -> None:
    for package in ("lightning.fabric", "lightning_fabric"):
        changes = functools.partial(_connector, package, "_Connector", "ACCELERATOR_REGISTRY")
        integrate(f"{package}.connector", changes)
        integrate(f"{package}.utilities.seed", _random_states)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        changes = functools.partial(
            _connector, package, "_AcceleratorConnector", "AcceleratorRegistry"
        )
        integrate(f"{package}.trainer.connectors.accelerator_connector", changes)
        integrate(f"{package}.utilities.memory", _memory)
