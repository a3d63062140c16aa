"""Compiles a module to a file, and compares what libtarry makes of that with eager."""

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import tarry
import tarry_runtime


class Call(nn.Module):
    """A function of the module and its arguments. Tensors among `members` become buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            is_buffer = isinstance(member, torch.Tensor)
            (self.register_buffer if is_buffer else self.add_module)(name, member)

    def forward(self, *arguments):
        return self.function(self, *arguments)


def exported(module, *examples, dynamic=None):
    if dynamic is not None and isinstance(module, Call):
        dynamic = (tuple(dynamic),)
    return tarry.export(torch.export.export(module, examples, dynamic_shapes=dynamic))


def compiled(folder, module, *examples, dynamic=None, target="native"):
    exported(module, *examples, dynamic=dynamic).compile(folder / "model.tarry", target)
    return tarry_runtime.Model(folder / "model.tarry")


def allows(program, *arguments):
    """Whether the sizes are within what exporting assumed."""
    try:
        program._functions.model.flatten(arguments, {})
    except ValueError:
        return False
    return True


def to_numpy(x):
    if not isinstance(x, torch.Tensor):
        return x
    return x.view(torch.int16).numpy().view("V2") if x.dtype == torch.bfloat16 else x.numpy()


def from_numpy(x):
    is_bfloat16 = x.dtype == np.dtype("V2")
    return (
        torch.from_numpy(x.view("int16")).view(torch.bfloat16)
        if is_bfloat16
        else torch.from_numpy(x)
    )


def outputs_of(model, *arguments):
    return [*map(from_numpy, model(*map(to_numpy, arguments)))]


@torch.no_grad()
def assert_agrees(model, module, *arguments, **tolerances):
    """Compare the outputs, and the arguments afterwards."""
    copies = [each.clone() if isinstance(each, torch.Tensor) else each for each in arguments]
    got = [*outputs_of(model, *copies), *copies]
    want = [*tree_leaves(module(*arguments)), *arguments]
    as_tensors = [[torch.as_tensor(x) for x in each if x is not None] for each in (got, want)]
    torch.testing.assert_close(*as_tensors, equal_nan=True, **tolerances)
