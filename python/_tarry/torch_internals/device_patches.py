"""Where PyTorch takes a device named "xla" for one without storage, or needs an address."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack
from torch.utils.dlpack import DLDeviceType

from _tarry.imports import when_imported


def _without_xla(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_without_xla, value))
    return "not xla" if isinstance(value, str) and value == "xla" else value


def _treat_like_any_device(function: Any) -> None:
    """Take "xla" out of the function's lists of devices, so that its general code runs."""
    code = function.__code__
    function.__code__ = code.replace(co_consts=_without_xla(code.co_consts))


def _instead(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Call the decorated function, with the original first, for a first argument on the device."""
    original = getattr(owner, name)

    def patch(ours: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def either(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self.device.type == "xla":
                return ours(original, self, *args, **kwargs)
            return original(self, *args, **kwargs)

        setattr(owner, name, either)

    return patch


def _shard_with_dtensor(module: Any) -> None:
    _treat_like_any_device(module.distribute_tensor)
    _treat_like_any_device(module.distribute_module)


def apply() -> None:
    # Both would copy each tensor apart from those that share its storage.
    _treat_like_any_device(torch.Tensor.__deepcopy__)
    _treat_like_any_device(torch.Tensor._reduce_ex_internal)

    # These would make no process groups, and hand sharding to PyTorch/XLA's SPMD.
    when_imported(
        "torch.distributed.device_mesh",
        lambda module: _treat_like_any_device(module.DeviceMesh.__init__),
    )
    when_imported("torch.distributed.tensor._api", _shard_with_dtensor)

    @_instead(torch.UntypedStorage, "_write_file")
    def write(original: Any, storage: Any, *args: Any) -> None:
        original(storage.cpu(), *args)

    @_instead(torch.UntypedStorage, "_set_from_file")
    def read(original: Any, storage: Any, *args: Any) -> Any:
        return storage.copy_(original(torch.UntypedStorage(storage.nbytes()), *args))

    # A buffer may move or be shared at any time, so DLPack gets a copy on the host.
    @_instead(torch.Tensor, "__dlpack_device__")
    def host(original: Any, tensor: torch.Tensor) -> tuple[DLDeviceType, int]:
        return DLDeviceType.kDLCPU, 0

    def export(original: Any, tensor: torch.Tensor, *args: Any, **options: Any) -> Any:
        if options.get("copy") is False:
            raise BufferError("A tensor on the xla device can be exported only as a copy")
        return original(tensor.cpu(), *args, **options)

    _instead(torch.Tensor, "__dlpack__")(export)
    _instead(torch.utils.dlpack, "to_dlpack")(export)
    torch.to_dlpack = torch.utils.dlpack.to_dlpack  # type: ignore[attr-defined]
