"""Has Adam and AdamW record their default step as one op, where that gives the same result."""

import operator
from typing import Any

import torch

from _tarry.native import C
from _tarry.torch_internals.patching import patch

_NUMBERS = ("lr", "beta1", "beta2", "weight_decay", "eps")
_FLAGS = ("amsgrad", "maximize", "decoupled_weight_decay")
_UNUSUAL = ("capturable", "differentiable", "has_complex")
_SETTINGS = (*_NUMBERS, *_FLAGS, *_UNUSUAL, "grad_scale", "found_inf")
_numbers, _flags, _unusual = (operator.itemgetter(*each) for each in (_NUMBERS, _FLAGS, _UNUSUAL))

Tensors = list[torch.Tensor]


def _try_fused(lists: list[Tensors], steps: Tensors, settings: dict[str, Any]) -> bool:
    # A setting that we do not know might change the result.
    if len(settings) != len(_SETTINGS):
        return False
    numbers = _numbers(settings)
    return (
        not any(_unusual(settings))
        and settings["grad_scale"] is settings["found_inf"] is None
        and all(type(number) in (float, int) for number in numbers)
        and C.try_fused_adam(lists, steps, [*numbers], [*map(bool, _flags(settings))])
    )


@patch("torch.optim.adam", "_multi_tensor_adam", keywords=_SETTINGS)
def fused_adam(
    original: Any,
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    max_exp_avg_sqs: Tensors,
    state_steps: Tensors,
    *others: Any,
    **settings: Any,
) -> None:
    """Recording a dozen ops for each parameter would take longer than running them."""
    lists = [params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs]
    if torch.compiler.is_compiling() or not _try_fused(lists, state_steps, settings):
        original(*lists, state_steps, *others, **settings)
