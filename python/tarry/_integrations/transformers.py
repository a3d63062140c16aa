"""Lets Transformers' `Trainer`, and so PEFT and TRL, train on the device that accelerate chose."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from tarry._device import device_module, steps
from tarry._integrations.fitting import Change, amended, integrate, wrapped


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


def _hub_kernels(module: Any) -> Iterator[Change]:
    """`kernels` is asked when a pretrained model changes mode, and refuses an unlisted device."""

    def admit_the_device(validate: Callable[[str], None], device_type: str) -> None:
        if device_type != "xla":
            validate(device_type)

    if hasattr(module, "_validate_device_type"):
        yield wrapped(module, "_validate_device_type", admit_the_device)


def install() -> None:
    integrate("transformers.training_args", _arguments)
    integrate("transformers.trainer", _trainer)
    integrate("kernels*.kernelize", _hub_kernels, optional=True)
