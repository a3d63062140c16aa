"""Lets sentence-transformers pick the device where it would have picked the CPU."""

from collections.abc import Callable, Iterator
from typing import Any

from tarry._integrations.fitting import Change, integrate, wrapped


def _models(module: Any) -> Iterator[Change]:
    def start(initialise: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
        # The other backends are not PyTorch, and a `device_map` places the model by itself.
        is_open = (
            kwargs.get("device") is None
            and kwargs.get("backend", "torch") == "torch"
            and "device_map" not in (kwargs.get("model_kwargs") or {})
        )
        if is_open and module.get_device_name() == "cpu":
            kwargs["device"] = "xla"
        initialise(model, *args, **kwargs)

    yield wrapped(module.BaseModel, "__init__", start)


def install() -> None:
    integrate("sentence_transformers.base.model", _models, optional=True)
