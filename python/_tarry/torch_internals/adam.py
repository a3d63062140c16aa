"""Has Adam and AdamW record their default step as one op, where that gives the same result."""

import functools
import operator
import sys
from typing import Any

import torch

from _tarry.native import C

_NUMBERS = operator.itemgetter("lr", "beta1", "beta2", "weight_decay", "eps")
_FLAGS = operator.itemgetter("amsgrad", "maximize", "decoupled_weight_decay")
_UNUSUAL = operator.itemgetter("capturable", "differentiable", "has_complex")


def _try_fused(lists: tuple[list[torch.Tensor], ...], settings: dict[str, Any]) -> bool:
    numbers = _NUMBERS(settings)
    return (
        not any(_UNUSUAL(settings))
        and settings["grad_scale"] is settings["found_inf"] is None
        and all(type(number) in (float, int) for number in numbers)
        and C.try_fused_adam([*lists[:5]], lists[5], [*numbers], [*map(bool, _FLAGS(settings))])
    )


def fuse_the_default_step() -> None:
    module: Any = sys.modules[torch.optim.Adam.__module__]
    original = module._multi_tensor_adam

    @functools.wraps(original)
    def step(*lists: list[torch.Tensor], **settings: Any) -> None:
        if torch.compiler.is_compiling() or len(lists) != 6 or not _try_fused(lists, settings):
            original(*lists, **settings)

    module._multi_tensor_adam = step
