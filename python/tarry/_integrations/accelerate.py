"""Lets accelerate train on the device.

From 1.16 on, accelerate follows PyTorch's accelerator. Earlier releases know a fixed list of
devices, and no release has a way to register one, so this amends what their functions do.
"""

import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from _tarry import environment
from tarry._device import device_module, steps
from tarry._integrations import memory
from tarry._integrations.fitting import Change, amended, everywhere, integrate, wrapped

# Accelerate takes the plain name "xla" to mean that PyTorch/XLA is there.
_PROCESS_GROUP = "cpu:xla,xla:xla"
# Accelerate 1.16 uses this key, so checkpoints pass between releases.
_RNG_KEY = "torch_xla_manual_seed"


def _state(module: Any) -> Iterator[Change]:
    kinds = module.DistributedType

    def join_ranks(chosen: Any, state: Any, cpu: bool = False, *_: Any, **__: Any) -> Any:
        """Each rank would train by itself, or in older releases on the CPU."""
        is_launched = environment.text("LOCAL_RANK") and environment.count("WORLD_SIZE", 1) > 1
        needs_group = chosen[1] == kinds.MULTI_CPU or (chosen[1] == kinds.NO and is_launched)
        if cpu or not needs_group or state.device is not None:
            return chosen
        state.device = steps.device()
        # That is the one kind which expects nothing more of a device's module.
        return _PROCESS_GROUP, kinds.MULTI_CPU

    yield amended(module.PartialState, "default_device", lambda *_: torch.device("xla"))
    yield amended(module.PartialState, "_prepare_backend", join_ranks)


def _checkpoints(module: Any) -> Iterator[Change]:
    """A resumed run must draw the masks that dropout would have gone on to."""

    def state_file(folder: str | Path) -> Path:
        return Path(folder, f"{module.RNG_STATE_NAME}_{module.PartialState().process_index}.pkl")

    def save(folder: Path, *_: Any, **__: Any) -> Path:
        if _RNG_KEY not in (states := module.load(file := state_file(folder))):
            torch.save(states | {_RNG_KEY: device_module.get_rng_state()}, file)
        return folder

    def load(result: Any, input_dir: str, *_: Any, **__: Any) -> Any:
        if (file := state_file(input_dir)).is_file() and _RNG_KEY in (states := module.load(file)):
            device_module.set_rng_state(states[_RNG_KEY])
        return result

    yield from everywhere(amended(module, "save_accelerator_state", save))
    yield from everywhere(amended(module, "load_accelerator_state", load))


def _random(module: Any) -> Iterator[Change]:
    """Accelerate synchronises the generator of type "xla" through PyTorch/XLA alone."""

    def synchronize(
        original: Callable[..., None], rng_type: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if getattr(rng_type, "value", rng_type) != "xla":
            return original(rng_type, *args, **kwargs)
        operations = importlib.import_module("accelerate.utils.operations")
        (state,) = operations.broadcast_object_list([device_module.get_rng_state()])
        device_module.set_rng_state(state)

    yield from everywhere(wrapped(module, "synchronize_rng_state", synchronize))


def _memory(module: Any) -> Iterator[Change]:
    def clear(original: Callable[[bool], None], garbage_collection: bool = False) -> None:
        original(garbage_collection)
        if garbage_collection:
            memory.release()
        else:
            device_module.empty_cache()

    yield from everywhere(wrapped(module, "clear_device_cache", clear))


def _loss_scaling(module: Any) -> Iterator[Change]:
    """Before 1.16 the scaler is CUDA's, which turns itself off, so small gradients would vanish."""

    def scaler(original: Callable[..., Any], distributed_type: Any = None, **kwargs: Any) -> Any:
        if distributed_type == module.DistributedType.FSDP:
            return original(distributed_type, **kwargs)
        return torch.amp.GradScaler("xla", **kwargs)

    yield wrapped(module, "get_grad_scaler", scaler)


def _compile_backend(module: Any) -> Iterator[Change]:
    backends = module.DynamoBackend
    ours: Any = str.__new__(backends, "TARRY")
    ours._name_ = ours._value_ = "TARRY"
    yield backends, "_missing_", lambda value: ours if value == "TARRY" else None


def _autocast_on_tpus(module: Any) -> Iterator[Change]:
    """With `torch_xla` on a TPU, accelerate would only set XLA_USE_BF16, which has no effect."""
    yield amended(module, "is_bf16_available", lambda *_, **__: True)


def _autocast_on_gpus(module: Any) -> Iterator[Change]:
    """With `torch_xla` on a GPU, it would autocast CUDA's tensors and not the device's."""

    def as_on_any_hardware(answer: bool, check_is_gpu: bool = False, **_: Any) -> bool:
        return answer and not check_is_gpu

    yield amended(module, "is_torch_xla_available", as_on_any_hardware)


def install() -> None:
    integrate("accelerate.state", _state)
    integrate("accelerate.checkpointing", _checkpoints)
    integrate("accelerate.utils.random", _random)
    integrate("accelerate.utils.memory", _memory)
    integrate("accelerate.accelerator", _loss_scaling)
    integrate("accelerate.utils.dataclasses", _compile_backend)
    integrate("accelerate.accelerator", _autocast_on_tpus)
    integrate("accelerate.utils.modeling", _autocast_on_gpus)
