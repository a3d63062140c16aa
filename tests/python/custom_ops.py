"""Ops of every kind that PyTorch can be taught, each of which says when it runs."""

import torch

calls = []


@torch.library.custom_op("tests::note", mutates_args=())
def note(x: torch.Tensor, tag: str) -> None:
    calls.append((tag, x.sum().item()))


@torch.library.custom_op("tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    calls.append(("twice", x.sum().item()))
    return x * 2


@torch.library.custom_op("tests::logged", mutates_args=())
def logged(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    calls.append(("logged", x.sum().item()))
    return x + 1, x.sum()


@torch.library.custom_op("tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    calls.append(("bump", x.sum().item()))
    x += 1


class Refusal(LookupError):
    pass


@torch.library.custom_op("tests::refuse_negative", mutates_args=())
def refuse_negative(x: torch.Tensor) -> torch.Tensor:
    calls.append(("refuse_negative", x.sum().item()))
    if (x < 0).any():
        raise Refusal("negative")
    return x.clone()


def _twice_backward(context, grad):
    note(grad, "backward")
    return grad * 2


note.register_fake(lambda x, tag: None)
twice.register_fake(torch.empty_like)
twice.register_autograd(_twice_backward)
logged.register_fake(lambda x: (torch.empty_like(x), x.new_empty(())))
torch._higher_order_ops.effects._register_effectful_op(
    logged, torch._library.effects.EffectType.ORDERED
)
refuse_negative.register_fake(torch.empty_like)


def effectful(x):
    """Whose effects nothing uses."""
    note(x, "first")
    twice(x + 5)
    y = x * 3
    bump(y[1:])
    logged(y)
    note(x, "first")
    note(x, "first")
    bump(x + 1)
    return twice(y)


def calls_of(function, *arguments):
    calls.clear()
    result = function(*arguments)
    torch.accelerator.synchronize()
    return result, list(calls)
