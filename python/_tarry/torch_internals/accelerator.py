"""Makes the device PyTorch's accelerator, and mends where PyTorch takes that for a GPU."""

import contextlib
import inspect
import sys
import types
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DispatchKey
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import rename_privateuse1_backend

from _tarry.native import is_on_device
from _tarry.torch_internals.patching import Patch, patch, require, rewrite

# What `torch.accelerator` meant before the device took its place.
_displaced = "cpu"
_is_hidden = ContextVar("is_hidden", default=False)


def check_that_the_slot_is_free() -> None:
    owner = torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone":
        raise ImportError(
            f"PyTorch has room for one outside device, and {owner!r} has taken it in this process"
        )


def register(device_module: types.ModuleType) -> None:
    global _displaced
    if before := torch.accelerator.current_accelerator():
        _displaced = before.type
    rename_privateuse1_backend("xla")
    # Beside CUDA, a placeholder has stood there.
    vars(torch).pop("xla", None)
    torch._register_device_module("xla", device_module)
    torch.get_device_module.cache_clear()


@patch("torch", "_C._accelerator_getAccelerator")
def displaced_accelerator(original: Any) -> Any:
    """`torch.accelerator` asks this, and gets None if there is no accelerator."""
    if not _is_hidden.get():
        return original()
    return None if _displaced == "cpu" else torch.device(_displaced)


@patch("torch", "_C._get_accelerator")
def displaced_accelerator_or_cpu(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Distributed code asks this, and gets the CPU if there is no accelerator."""
    return torch.device(_displaced) if _is_hidden.get() else original(*args, **kwargs)


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Within the block, this thread finds the accelerator that it would without the import."""
    token = _is_hidden.set(True)
    try:
        with displaced_accelerator, displaced_accelerator_or_cpu:
            yield
    finally:
        _is_hidden.reset(token)
        # Its cache may have kept an answer from within the block.
        torch.get_device_module.cache_clear()


@patch("torch.nn.parallel.data_parallel", "_get_available_device_type")
def data_parallel_only_wraps(original: Any) -> Any:
    """`DataParallel` would move any model to the device, and scatter with CUDA's functions.

    Without a GPU it only calls the model, wherever that is.
    """
    return None if (kind := original()) == "xla" else kind


@patch("torch.optim.swa_utils", "_get_foreach_kernels_supported_devices")
def averaging_as_on_cpu(original: Any) -> list[str]:
    """The code for GPUs fails on integer buffers, and reads the count of models at every update."""
    return [kind for kind in original() if kind != "xla"]


def _steps_with_tensor_betas(name: str) -> Patch:
    @patch(f"torch.optim.{name}", f"_multi_tensor_{name}", keywords=["beta1", "beta2"])
    def tensor_betas(original: Any, params: list[Tensor], *args: Any, **settings: Any) -> Any:
        """On an accelerator the default step is the one for lists, which needs Python numbers."""
        has_tensor = any(isinstance(settings.get(beta), Tensor) for beta in ("beta1", "beta2"))
        if has_tensor and any(map(is_on_device, params)):
            original = getattr(sys.modules[f"torch.optim.{name}"], f"_single_tensor_{name}")
        return original(params, *args, **settings)

    return tensor_betas


def _can_be_pinned(tensor: Tensor) -> bool:
    is_expanded = tensor.layout == torch.strided and not tensor.is_nested and 0 in tensor.stride()
    return not (is_on_device(tensor) or tensor.is_quantized or is_expanded)


@patch("torch.utils.data._utils.pin_memory", "pin_memory")
def loader_pins_what_it_can(original: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    """Without an accelerator ``DataLoader(pin_memory=True)`` pins nothing, and takes any batch."""
    if isinstance(data, Tensor) and not _can_be_pinned(data):
        return data
    return original(data, *args, **kwargs)


def _set_default(function: Any, parameter: str, value: Any) -> None:
    """The function is changed in place, since programs import it by name, often before Tarry."""
    signature = inspect.signature(function)
    names = [name for name, each in signature.parameters.items() if each.default is not each.empty]
    require(
        parameter in names and function.__defaults__, f"{function.__name__} having a `{parameter}`"
    )
    defaults = dict(zip(names, function.__defaults__, strict=False)) | {parameter: value}
    function.__defaults__, function.__signature__ = tuple(defaults.values()), signature


@rewrite("torch.nn.attention.flex_attention", "create_mask", "create_block_mask")
def masks_stay_where_they_were(function: Any) -> Any:
    """Without a `device` these use the accelerator, though the program's tensors are elsewhere."""
    _set_default(function, "device", _displaced)
    return function


@rewrite("torch.random", "fork_rng")
def forking_includes_the_device(function: Any) -> Any:
    """Older releases fork CUDA's generators by default, whatever the accelerator is."""
    if inspect.signature(function).parameters["device_type"].default == "cuda":
        _set_default(inspect.unwrap(function), "device_type", "xla")
    return function


@rewrite("torch.utils.checkpoint", "DefaultDeviceType._default_device_type")
def checkpoints_default_to_the_device(_: str | None) -> str:
    """The default is CUDA in older releases, and in newer ones is settled at its first use."""
    return "xla"


@patch("torch.utils.checkpoint", "get_device_states")
def checkpoints_always_save_the_generator(original: Any, *args: Any) -> Any:
    """PyTorch saves the generators of the positional tensors' devices alone.

    A function that gets its tensors by keyword or closure would be recomputed with other masks.
    """
    devices, states = original(*args)
    if devices or torch.utils.checkpoint._infer_device_type(*args) != "xla":
        return devices, states
    module = torch.get_device_module("xla")
    devices = list(range(module.device_count()))
    return devices, [module.get_rng_state(device) for device in devices]


@rewrite("torch._ops", "_HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS")
def control_flow_under_autocast(keys: list[DispatchKey]) -> list[DispatchKey]:
    """`cond` and its like pass through the autocast of PyTorch's own devices, and refuse ours."""
    require(DispatchKey.AutocastCPU in keys, "higher-order ops passing through autocast")
    ours = DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
    for op in torch._ops._higher_order_ops.values():
        op.fallthrough(ours)
    return [*keys, ours]


@patch("torch", "_TorchCompileInductorWrapper.__call__")
def default_backend_takes_the_device(
    original: Any, self: Any, model_: torch.fx.GraphModule, inputs_: Any, **options: Any
) -> Any:
    """Inductor has no code for the device, so a graph that uses it goes to Tarry's backend."""
    graphs = (each.graph for each in model_.modules() if isinstance(each, torch.fx.GraphModule))
    values = [node.meta.get("example_value") for graph in graphs for node in graph.nodes]
    if not any(map(is_on_device, tree_leaves(values))):
        return original(self, model_, inputs_, **options)
    return torch._dynamo.lookup_backend("tarry")(model_, inputs_)


def _would_drop_padding(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    """Whether the encoder would use a nested tensor, given a padding mask and no other."""
    tensors = (src, *encoder.layers[0].parameters())
    return (
        not (getattr(encoder, "mask_check", True) and torch.compiler.is_compiling())
        and torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not encoder.layers[0].training
        and src.dim() == 3
        and not torch.is_autocast_enabled()
        and not torch.overrides.has_torch_function(tensors)
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    )


@patch("torch.nn.modules.transformer", "TransformerEncoder.forward")
def encoder_keeps_padding(
    original: Any,
    self: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    """In inference the encoder drops padding with a nested tensor, and the device has none.

    This gives the same result with the padding in place, down to the zeros there.
    """
    if (
        src_key_padding_mask is None
        or mask is not None
        or not is_on_device(src)
        or not _would_drop_padding(self, src)
    ):
        return original(self, src, mask, src_key_padding_mask, is_causal)
    for layer in self.layers:
        src = layer(src, src_key_padding_mask=src_key_padding_mask, is_causal=is_causal is True)
    padding = src_key_padding_mask != 0
    # PyTorch drops nothing if any token follows padding.
    has_gaps = (padding[:, :-1] & ~padding[:, 1:]).any()
    src = src.masked_fill((padding & ~has_gaps).unsqueeze(-1), 0)
    return src if self.norm is None else self.norm(src)


PATCHES: tuple[Patch, ...] = (
    data_parallel_only_wraps,
    averaging_as_on_cpu,
    *map(_steps_with_tensor_betas, ("adam", "adamax", "nadam", "radam")),
    loader_pins_what_it_can,
    masks_stay_where_they_were,
    forking_includes_the_device,
    checkpoints_default_to_the_device,
    checkpoints_always_save_the_generator,
    control_flow_under_autocast,
    default_backend_takes_the_device,
    encoder_keeps_padding,
)
