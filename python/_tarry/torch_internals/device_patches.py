"""Where PyTorch takes "xla" for a device without storage, or needs addresses or finished ops."""

import types
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

from _tarry.native import C, is_on_device
from _tarry.torch_internals.frames import hidden_from_dynamo
from _tarry.torch_internals.patching import patch, require, rewrite


def _without_xla(constant: Any) -> Any:
    if isinstance(constant, tuple | frozenset):
        return type(constant)(map(_without_xla, constant))
    return "not xla" if isinstance(constant, str) and constant == "xla" else constant


def _like_any_device(code: types.CodeType) -> types.CodeType:
    """Take "xla" out of a function's lists of devices, so that its general code runs."""
    constants = _without_xla(code.co_consts)
    require(constants != code.co_consts, f"{code.co_qualname} naming the device 'xla'")
    return code.replace(co_consts=constants)


@rewrite("torch", "Tensor.__deepcopy__.__code__", "Tensor._reduce_ex_internal.__code__")
def copies_keep_aliasing(code: types.CodeType) -> types.CodeType:
    """Both would copy each tensor apart from those that share its storage."""
    return _like_any_device(code)


@rewrite("torch.distributed.device_mesh", "DeviceMesh.__init__.__code__")
def mesh_makes_groups(code: types.CodeType) -> types.CodeType:
    """A mesh would make no process groups, which PyTorch/XLA does not need."""
    return _like_any_device(code)


@rewrite(
    "torch.distributed.tensor._api", "distribute_tensor.__code__", "distribute_module.__code__"
)
def dtensor_shards(code: types.CodeType) -> types.CodeType:
    """These would hand sharding to PyTorch/XLA's SPMD."""
    return _like_any_device(code)


@rewrite("torch.nn.attention.flex_attention", "_validate_device.__code__")
def flex_attention_runs(code: types.CodeType) -> types.CodeType:
    """It refuses a device that it does not list, though its unfused form is only ordinary ops."""
    if "_get_privateuse1_backend_name" in code.co_names:  # later releases list ours
        return code
    constants = tuple(
        each | {"xla"} if isinstance(each, frozenset) and "cuda" in each else each
        for each in code.co_consts
    )
    require(constants != code.co_consts, f"{code.co_qualname} listing its devices")
    return code.replace(co_consts=constants)


@patch("torch", "UntypedStorage._write_file")
@hidden_from_dynamo
def write_from_host(original: Any, self: torch.UntypedStorage, /, *args: Any) -> None:
    """The format before zip files writes from the storage's address."""
    original(self.cpu() if is_on_device(self) else self, *args)


@patch("torch", "UntypedStorage._set_from_file")
@hidden_from_dynamo
def read_through_host(original: Any, self: torch.UntypedStorage, /, *args: Any) -> Any:
    """The format before zip files reads to the storage's address."""
    if not is_on_device(self):
        return original(self, *args)
    return self.copy_(original(torch.UntypedStorage(self.nbytes()), *args))


@patch("torch", "UntypedStorage._byteswap")
@hidden_from_dynamo
def byteswap_on_host(original: Any, self: torch.UntypedStorage, /, *args: Any) -> None:
    """It swaps at the storage's address, as when a big-endian checkpoint is loaded."""
    original(host := self.cpu() if is_on_device(self) else self, *args)
    if host is not self:
        self.copy_(host)


@patch("torch", "PyTorchFileWriter.write_record")
@hidden_from_dynamo
def record_from_host(original: Any, *args: Any, **kwargs: Any) -> None:
    """It writes a storage, typed or not, from its address."""

    def on_host(value: Any) -> Any:
        is_storage = bool(torch.is_storage(value))
        return value.cpu() if is_storage and value.device.type == "xla" else value

    original(*map(on_host, args), **{name: on_host(value) for name, value in kwargs.items()})


@patch("torch", "UntypedStorage.share_memory_")
def sharing_raises(original: Any, self: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
    """PyTorch silently does nothing, and workers that share a model would each train a copy."""
    if is_on_device(self):
        raise RuntimeError(
            "Tensors on the xla device cannot be shared between processes. Share a copy on the "
            "CPU, or leave this call out if each worker may have its own copy."
        )
    return original(self, *args, **kwargs)


def _for_dlpack(tensor: Any, copy: bool | None) -> Any:
    if not is_on_device(tensor):
        return tensor
    if copy is False:
        raise BufferError("A tensor on the xla device can be exported only as a copy")
    return tensor.cpu()


@patch("torch", "Tensor.__dlpack__", keywords=["copy"])
def dlpack_copies(original: Any, self: torch.Tensor, **options: Any) -> Any:
    """A buffer may move or be shared at any time, so DLPack gets a copy on the host."""
    return original(_for_dlpack(self, options.get("copy")), **options)


@patch("torch", "to_dlpack", "utils.dlpack.to_dlpack")
def to_dlpack_copies(original: Any, data: torch.Tensor, *args: Any, **options: Any) -> Any:
    """This function does not go through ``__dlpack__``."""
    return original(_for_dlpack(data, options.get("copy")), *args, **options)


@patch("torch", "Tensor.__dlpack_device__")
def dlpack_names_host(original: Any, self: torch.Tensor) -> Any:
    """That is where the exported copy is. PyTorch would ask PyTorch/XLA."""
    return (DLDeviceType.kDLCPU, 0) if is_on_device(self) else original(self)


@patch("torch", "_C._set_default_dtype", "_C._set_default_tensor_type")
@hidden_from_dynamo
def default_dtype_waits(original: Any, default: Any, /) -> None:
    """ATen's kernels look at the default dtype when they run, which must be before it changes."""
    if default is not torch.get_default_dtype():
        C.finish_all_threads()
    original(default)


@patch(
    "torch",
    "_C._set_float32_matmul_precision",
    "_C._set_cublas_allow_tf32",
    "_C._set_cudnn_allow_tf32",
    "_C._set_fp32_precision_setter",
)
@hidden_from_dynamo
def precision_waits(original: Any, *args: Any, **kwargs: Any) -> Any:
    """An accelerator's program takes its precision as it starts, and not as it is traced."""
    # Dynamo puts a backend's setting back after each compile, though it has not changed.
    is_unchanged = len(args) == 3 and torch._C._get_fp32_precision_getter(*args[:2]) == args[2]
    if C.has_accelerator() and not is_unchanged and not kwargs.get("raw"):
        C.finish_all_threads()
    return original(*args, **kwargs)


@patch("torch", "_C._set_deterministic_algorithms")
@hidden_from_dynamo
def determinism_waits(original: Any, mode: bool, *args: Any, **kwargs: Any) -> Any:
    """An accelerator's program takes this setting as it starts, and not as it is traced."""
    if C.has_accelerator() and mode != torch.are_deterministic_algorithms_enabled():
        C.finish_all_threads()
    return original(mode, *args, **kwargs)


@patch(
    "torch.nn.modules.linear_cross_entropy_options",
    "LinearCrossEntropyOptions._adjust",
    keywords=["device"],
)
def chunked_loss_sums_in_float32(original: Any, *args: Any, **kwargs: Any) -> Any:
    """On a device that it does not know, `linear_cross_entropy` would sum halves as halves."""
    if (device := kwargs.get("device")) is not None and device.type == "xla":
        kwargs["device"] = torch.device("cpu")
    return original(*args, **kwargs)


PATCHES = (
    copies_keep_aliasing,
    mesh_makes_groups,
    dtensor_shards,
    flex_attention_runs,
    write_from_host,
    read_through_host,
    byteswap_on_host,
    record_from_host,
    sharing_raises,
    dlpack_copies,
    to_dlpack_copies,
    dlpack_names_host,
    default_dtype_waits,
    precision_waits,
    determinism_waits,
    *[chunked_loss_sums_in_float32] * hasattr(torch.nn, "LinearCrossEntropyOptions"),
)
