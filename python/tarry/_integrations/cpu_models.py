"""Keeps models on the CPU as they were, where a library takes any accelerator for theirs."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from _tarry.torch_internals import accelerator
from tarry._integrations.fitting import Change, everywhere, integrate, wrapped

_AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


def _hiding_the_device(owner: Any, name: str, is_for_cpu: Callable[..., bool]) -> Change:
    """The function sees no device in the calls whose arguments satisfy `is_for_cpu`."""

    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not is_for_cpu(*args, **kwargs):
            return original(*args, **kwargs)
        with accelerator.hidden():
            return original(*args, **kwargs)

    return wrapped(owner, name, call)


def _is_host(place: torch.device | str | int) -> bool:
    return str(place).partition(":")[0] in ("cpu", "disk")


def _loads_on_host(*_: Any, device_map: Any = None, **__: Any) -> bool:
    if device_map in _AUTOMATIC_MAPS:
        return all(map(_is_host, importlib.import_module("accelerate.utils").get_max_memory()))
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    return device_map is None or all(map(_is_host, places))


def _mxfp4_quantizer(module: Any) -> Iterator[Change]:
    """With an accelerator that it does not know, Transformers unpacks the weights to bfloat16."""
    for name in ("validate_environment", "_process_model_before_weight_loading"):
        yield _hiding_the_device(module.Mxfp4HfQuantizer, name, _loads_on_host)


def _mxfp4_weights(module: Any) -> Iterator[Change]:
    """Transformers would move packed weights from the CPU to the accelerator."""
    yield _hiding_the_device(module, "swizzle_mxfp4_convertops", lambda *_, **__: True)


def _parallel_models(module: Any) -> Iterator[Change]:
    """Transformers can start no process group for the device, and gloo's does not serve it."""

    def has_no_group_for_device(*_: Any, **__: Any) -> bool:
        return not (dist.is_initialized() and "xla:" in dist.get_backend_config())

    # Each release has its own set of these.
    for name in vars(module):
        if name.startswith(("initialize_", "_ensure_torch_distributed", "_distributed_barrier")):
            yield from everywhere(_hiding_the_device(module, name, has_no_group_for_device))


def _adapters(module: Any) -> Iterator[Change]:
    """PEFT would load and initialise adapters on the device, wherever their model is."""
    yield from everywhere(_hiding_the_device(module, "infer_device", lambda: True))


def install() -> None:
    integrate("transformers.quantizers.quantizer_mxfp4", _mxfp4_quantizer)
    integrate("transformers.integrations.mxfp4", _mxfp4_weights)
    integrate("transformers.distributed.utils", _parallel_models, optional=True)
    integrate("peft.utils.other", _adapters)
