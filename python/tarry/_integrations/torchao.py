"""Makes torchao's quantised layers quick to record."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from _tarry.native import C, is_on_device
from _tarry.torch_internals import call_state
from tarry._integrations.fitting import Change, integrate


def _integer_product(module: Any) -> Iterator[Change]:
    """torchao's own is made for cuBLAS.

    It prints its input, to learn whether that is fake, which runs all that is pending at every
    layer. For odd sizes it also moves both matrices to the CPU.
    """
    if original := getattr(module, "safe_int_mm", None):

        @functools.wraps(original)
        def safe_int_mm(input: torch.Tensor, mat2: torch.Tensor) -> Any:
            if input.device.type == "xla":
                return input.to(torch.int32) @ mat2.to(torch.int32)
            return original(input, mat2)

        yield module, "safe_int_mm", safe_int_mm


def _needs_only_ops(x: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """Whether recording a layer's ops is all that calling it would do."""
    needs_gradients = x.requires_grad or (bias is not None and bias.requires_grad)
    return (
        is_on_device(x)
        and not (needs_gradients and torch.is_grad_enabled())
        and not torch.is_autocast_enabled("xla")
        and not call_state.is_observed()
    )


def _spliced(original: Callable[..., Any], kind: Any) -> Callable[..., Any]:
    """A layer records some thirty ops, through Python that takes longer than running them.

    Layers of one kind and shape record the same ones, so those are captured once and spliced in.
    """
    replayers: dict[Any, C.Replayer] = {}

    def record(names: list[str], settings: Any, arguments: list[Any]) -> list[Any]:
        # Then layers that quantise the same input do so once.
        C.fix_captured_numbers()
        x, bias, *parts = arguments
        weight = kind.__tensor_unflatten__(
            dict(zip(names, parts, strict=True)), settings, None, None
        )
        return [original(F.linear, (kind,), (x, weight, bias), {})]

    @functools.wraps(original)
    def linear(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs or type(args[1]) is not kind:
            return original(function, types, args, kwargs)
        x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        if _needs_only_ops(x, bias):
            names, settings = weight.__tensor_flatten__()
            device = x.device.index
            key = device, *names, repr(settings)
            if (replayer := replayers.get(key)) is None:
                trace = functools.partial(record, names, settings)
                replayer = replayers[key] = C.Replayer(trace, "", device, [False], False, [])
            # If capturing fails, the layer itself says why, or does without.
            with contextlib.suppress(RuntimeError):
                if results := replayer.splice(
                    [x, bias, *(getattr(weight, name) for name in names)]
                ):
                    return results[0]
        return original(function, types, args, kwargs)

    return linear


def _linear_layers(module: Any) -> list[Change]:
    for name in ("Int8Tensor", "IntxUnpackedToInt8Tensor"):
        kind = getattr(module, name, None)
        functions = getattr(kind, "_TORCH_FN_TABLE", {}).get(kind, {})
        if F.linear in functions:
            functions[F.linear] = _spliced(functions[F.linear], kind)
    return []


def install() -> None:
    integrate("torchao.kernel.intmm", _integer_product, optional=True)
    integrate("torchao.quantization", _linear_layers)
