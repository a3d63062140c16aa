"""The checks of an entry of PyTorch's test databases. Each gives trials for a `Comparison`."""

import copy
import functools
import itertools
from dataclasses import dataclass, field

import torch
from comparison import NotApplicable
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._pytree import tree_leaves, tree_map_only

from _tarry.native import C

DTYPES = {
    name: getattr(torch, name)
    for name in ("float32", "float64", "bfloat16", "float16", "int64", "bool", "complex64")
}
F32 = torch.float32


def samples_of(entry, dtype, **options):
    if dtype not in entry.supported_dtypes("cpu"):
        raise NotApplicable
    torch.manual_seed(0)
    return entry.sample_inputs("cpu", dtype, **options)


def trials_of(samples, run):
    def trial(sample, move):
        return run(*move(([sample.input, *sample.args], sample.kwargs)))

    return [functools.partial(trial, sample) for sample in samples]


def forward(entry, dtype):
    return trials_of(
        samples_of(entry, dtype), lambda args, kwargs: (entry.op(*args, **kwargs), args)
    )


def noncontiguous(entry):
    def scatter(sample):
        return sample.transform(lambda t: noncontiguous_like(t) if has_strides(t) else t)

    def has_strides(value):
        return isinstance(value, torch.Tensor) and value.layout == torch.strided

    samples = map(scatter, samples_of(entry, F32))
    return trials_of(samples, lambda args, kwargs: entry.op(*args, **kwargs))


def gradients_of(outputs, inputs):
    smooth = [t for t in tree_leaves(outputs) if isinstance(t, torch.Tensor) and t.requires_grad]
    leaves = [t for t in tree_leaves(inputs) if isinstance(t, torch.Tensor) and t.requires_grad]
    if not smooth or not leaves:
        return []
    # In single precision, so that a run in float64 gets the same.
    noise = torch.Generator().manual_seed(1)
    seeds = [
        torch.randn(t.shape, dtype=torch.complex64 if t.is_complex() else F32, generator=noise)
        for t in smooth
    ]
    seeds = [seed.to(t.device, t.dtype) for seed, t in zip(seeds, smooth, strict=True)]
    return torch.autograd.grad(smooth, leaves, seeds, materialize_grads=True)


def gradient(entry):
    if not entry.supports_autograd or F32 not in entry.supported_backward_dtypes("cpu"):
        raise NotApplicable

    def run(args, kwargs):
        return gradients_of(entry.op(*args, **kwargs), (args, kwargs))

    return trials_of(samples_of(entry, F32, requires_grad=True), run)


def inplace(entry):
    if entry.inplace_variant is None:
        raise NotApplicable

    def run(args, kwargs):
        assert entry.inplace_variant(*args, **kwargs) is args[0]
        return args

    return trials_of(samples_of(entry, F32), run)


def out(entry):
    if not entry.supports_out:
        raise NotApplicable

    def run(args, kwargs):
        results = entry.op(*args, **kwargs)
        fitting = tree_map_only(torch.Tensor, torch.zeros_like, results)
        empty = tree_map_only(torch.Tensor, lambda t: t.new_empty(0), results)
        for outputs in (fitting, empty):
            entry.op(
                *args,
                **kwargs,
                out=outputs if isinstance(outputs, torch.Tensor | list) else tuple(outputs),
            )
        return fitting, empty

    return trials_of(samples_of(entry, F32), run)


@dataclass
class Raised:
    kind: type
    message: str = field(compare=False)


def errors(entry):
    if entry.error_inputs_func is None:
        raise NotApplicable

    def trial(sample, move):
        args, kwargs = move(([sample.input, *sample.args], sample.kwargs))
        try:
            results = entry.op(*args, **kwargs)
            C.sync()
            C.wait()
        except Exception as error:
            return Raised(type(error), str(error))
        del results
        if move.device == "cpu":
            raise NotApplicable
        return None

    return [functools.partial(trial, case.sample_input) for case in entry.error_inputs("cpu")]


def module(entry):
    def trial(made, call, move):
        net, (args, kwargs) = move((made, call))
        outputs = net(*args, **kwargs)
        grads = gradients_of(outputs, (args, kwargs, [*net.parameters()]))
        return outputs, grads, [*net.buffers()]

    for training in (True, False)[: 1 + entry.train_and_eval_differ]:
        torch.manual_seed(0)
        for case in entry.module_inputs_func(
            entry, "cpu", F32, requires_grad=True, training=training
        ):
            if case.forward_input is None:
                continue
            # An attribute that `to` would leave behind, in eager too.
            case.constructor_input.kwargs.pop("_random_samples", None)
            made = entry.module_cls(
                *case.constructor_input.args, **case.constructor_input.kwargs
            ).train(training)
            call = case.forward_input.args, case.forward_input.kwargs
            if any(isinstance(p, torch.nn.UninitializedParameter) for p in made.parameters()):
                made(*call[0], **call[1])
            yield functools.partial(trial, made, call)


def optimizer(entry):
    if entry.only_supports_sparse_grads:
        raise NotApplicable
    kinds = [{}, *({kind: True} for kind in entry.supported_impls if kind in ("foreach", "fused"))]
    for case, kind in itertools.product(entry.optim_inputs_func(device="cpu", dtype=F32), kinds):
        yield functools.partial(_optimise, entry, {**case.kwargs, **kind})


def _optimise(entry, options, move):
    start, target = move(torch.randn(2, 2, 5, 7, generator=torch.Generator().manual_seed(0)))
    weights = [torch.nn.Parameter(each.clone()) for each in start]
    made = entry.optim_cls(weights, **copy.deepcopy(options))

    def closure():
        made.zero_grad()
        loss = (torch.stack(weights) - target).square().sum()
        loss.backward()
        return loss

    for _ in range(3):
        made.step(closure)
    return weights


OP_CHECKS = {
    **{name: lambda entry, dtype=dtype: forward(entry, dtype) for name, dtype in DTYPES.items()},
    **{check.__name__: check for check in (gradient, noncontiguous, inplace, out, errors)},
}
CHECKS = {**OP_CHECKS, "module": module, "optimizer": optimizer}


def all_cases():
    """Return each check's name with each of its entries, by name."""
    from torch.testing._internal import common_methods_invocations as ops
    from torch.testing._internal.common_modules import module_db
    from torch.testing._internal.common_optimizers import optim_db

    # The original puts the generator's state back, which hides which samples draw from it.
    ops.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {
        **{(check, entry.full_name): entry for entry in ops.op_db for check in OP_CHECKS},
        **{("module", entry.name): entry for entry in module_db},
        **{("optimizer", entry.name): entry for entry in optim_db},
    }
