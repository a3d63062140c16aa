"""Lets Transformers' `Trainer`, pipelines and server, and so PEFT and TRL, use the device."""

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from tarry._device import device_module, plugins, steps
from tarry._integrations.fitting import Change, amended, everywhere, integrate, wrapped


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


def _pipelines(module: Any) -> Iterator[Change]:
    """Asked for no device, or for one by its number, a pipeline would fall back to the CPU."""
    signature = inspect.signature(module.Pipeline.__init__)

    def chosen(model: Any, asked: Any) -> Any:
        if not issubclass(type(model), torch.nn.Module) or hasattr(model, "hf_device_map"):
            return asked
        if asked is None and model.device.type == "xla":
            return model.device
        # Most of Transformers' quantizers have kernels for certain devices only.
        method = getattr(model, "quantization_method", "torchao")
        if torch.cuda.is_available() or getattr(method, "value", method) != "torchao":
            return asked
        is_open = asked is None or (isinstance(asked, int) and asked >= 0)
        return steps.device(asked) if is_open else asked

    def start(initialise: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        given["device"] = chosen(given["model"], given.get("device"))
        initialise(*bound.args, **bound.kwargs)

    yield wrapped(module.Pipeline, "__init__", start)


def _server(module: Any) -> Iterator[Change]:
    """It leaves one thread to any device but the CPU."""

    def set_threads(to_one: Callable[[torch.device], None], device: torch.device) -> None:
        if device.type != "xla" or plugins.device_type() != "CPU":
            to_one(device)

    if hasattr(module, "set_torch_threads_for_serving"):
        yield from everywhere(wrapped(module, "set_torch_threads_for_serving", set_threads))


def _experts(module: Any) -> Iterator[Change]:
    """torchao can quantise a mixture's experts to 8 bits, but has no grouped matmul for them."""

    def multiply(
        linear: Callable[..., Any], input: torch.Tensor, weight: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if (
            type(weight).__name__ == "Int8Tensor"
            and input.device.type == "xla"
            and weight.act_quant_kwargs is None
        ):
            weight = weight.dequantize()
        return linear(input, weight, *args, **kwargs)

    if hasattr(module, "_grouped_linear"):
        yield wrapped(module, "_grouped_linear", multiply)


def install() -> None:
    integrate("transformers.training_args", _arguments)
    integrate("transformers.trainer", _trainer)
    integrate("transformers.pipelines.base", _pipelines)
    integrate("transformers.cli.serving.utils", _server, optional=True)
    integrate("transformers.integrations.moe", _experts, optional=True)
    integrate("kernels*.kernelize", _hub_kernels, optional=True)
