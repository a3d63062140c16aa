"""Lets accelerate and Transformers' `Trainer`, and so PEFT and TRL, train on the device.

Accelerate finds the device by itself, as PyTorch's accelerator. Neither library has a way to
register one, so the rest amends what their functions return.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from _tarry import environment
from tarry._device import device_module, steps
from tarry._integrations.fitting import Change, amended, integrate

# Accelerate takes the plain name "xla" to mean that PyTorch/XLA is there.
_PROCESS_GROUP = "cpu:xla,xla:xla"


def _arguments(module: Any) -> Iterator[Change]:
    def accelerates_device(device: torch.device, arguments: Any) -> torch.device:
        if arguments.distributed_state.device.type != "xla" or device.type == "xla":
            return device
        arguments._n_gpu = 0
        return steps.resolved(arguments.distributed_state.device)

    yield amended(module.TrainingArguments, "_setup_devices", accelerates_device)
    yield amended(module, "is_torch_bf16_gpu_available", lambda _: True)


def _trainer(module: Any) -> Iterator[Change]:
    """A resumed run must draw the masks that dropout would have gone on to."""

    def state_file(trainer: Any, folder: str | None) -> Path | None:
        if folder is None or trainer.args.device.type != "xla" or module.is_torch_xla_available():
            return None
        return Path(folder, f"rng_state_xla_{trainer.args.process_index}.pth")

    def save(_: None, trainer: Any, output_dir: str) -> None:
        if file := state_file(trainer, output_dir):
            torch.save(device_module.get_rng_state(trainer.args.device), file)

    def load(_: None, trainer: Any, checkpoint: str | None) -> None:
        if (file := state_file(trainer, checkpoint)) and file.is_file():
            device_module.set_rng_state(torch.load(file, weights_only=True), trainer.args.device)

    yield amended(module.Trainer, "_save_rng_state", save)
    yield amended(module.Trainer, "_load_rng_state", load)


def _processes(module: Any) -> Iterator[Change]:
    """Accelerate knows no process group for the device, so each rank would train by itself."""
    kinds = module.DistributedType

    def join_ranks(chosen: Any, state: Any, cpu: bool = False, *_: Any, **__: Any) -> Any:
        is_launched = environment.text("LOCAL_RANK") and environment.count("WORLD_SIZE", 1) > 1
        if cpu or chosen[1] != kinds.NO or not is_launched or state.device is not None:
            return chosen
        state.device = steps.device()
        # That is the one kind which expects nothing more of a device's module.
        return _PROCESS_GROUP, kinds.MULTI_CPU

    yield amended(module.PartialState, "_prepare_backend", join_ranks)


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


def _hub_kernels(module: Any) -> Iterator[Change]:
    """`kernels` is asked when a pretrained model changes mode, and refuses an unlisted device."""
    if not (validate := getattr(module, "_validate_device_type", None)):
        return

    @functools.wraps(validate)
    def admit_the_device(device_type: str) -> None:
        if device_type != "xla":
            validate(device_type)

    yield module, "_validate_device_type", admit_the_device


def install() -> None:
    integrate("transformers.training_args", _arguments)
    integrate("transformers.trainer", _trainer)
    integrate("accelerate.state", _processes)
    integrate("accelerate.utils.dataclasses", _compile_backend)
    integrate("accelerate.accelerator", _autocast_on_tpus)
    integrate("accelerate.utils.modeling", _autocast_on_gpus)
    integrate("kernels*.kernelize", _hub_kernels)
