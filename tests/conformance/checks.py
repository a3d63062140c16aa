"""One check of one entry of PyTorch's test databases, against eager on the CPU.

A check records all of an entry's samples, and then reads the results. Tolerances are those of
`torch.testing.assert_close`, or the looser ones that the entry itself declares for the CPU.
"""

import copy
import itertools

import torch
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._pytree import tree_leaves, tree_map_only

from _tarry.native import C

DTYPES = {
    name: getattr(torch, name)
    for name in ("float32", "float64", "bfloat16", "float16", "int64", "bool", "complex64")
}
F32 = torch.float32
# Their values are arbitrary or random, so only their shapes and dtypes are compared.
UNPREDICTABLE = ("empty", "new_empty", "resize_", "resize_as_")


class NotApplicable(Exception):
    """Eager on the CPU does not do this either."""


class Mover:
    """Copies tensors to a device, with their strides and whatever storage they share."""

    def __init__(self, device):
        self._device, self._storages, self._tensors = device, {}, {}

    def __call__(self, value):
        if isinstance(value, torch.Tensor):
            return self._tensors.setdefault(id(value), (self._tensor(value), value))[0]
        if isinstance(value, dict):
            return {
                key: self._device if key == "device" else self(item) for key, item in value.items()
            }
        if type(value) in (list, tuple):
            return type(value)(map(self, value))
        is_cpu = isinstance(value, str | torch.device) and str(value) == "cpu"
        return self._device if is_cpu else value

    def _tensor(self, tensor):
        if tensor.is_meta:
            return tensor
        if tensor.layout != torch.strided:
            return tensor.to(self._device)
        storage = tensor.untyped_storage()
        if storage._cdata not in self._storages:
            whole = torch.empty(0, dtype=torch.uint8).set_(storage)
            self._storages[storage._cdata] = whole.to(self._device, copy=True).untyped_storage()
        moved = torch.empty(0, dtype=tensor.dtype, device=self._device)
        moved.set_(
            self._storages[storage._cdata], tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        torch._C._set_conj(moved, tensor.is_conj())
        torch._C._set_neg(moved, tensor.is_neg())
        return moved.requires_grad_(tensor.requires_grad)


def tolerances(entry, dtype):
    rtol, atol = torch.testing._comparison.default_tolerances(dtype)
    for info in entry.decorators or ():
        if getattr(info, "device_type", None) not in (None, "cpu") or not getattr(
            info, "active_if", True
        ):
            continue
        for decorator in getattr(info, "decorators", [info]):
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                rtol, atol = max(rtol, decorator.d[dtype].rtol), max(atol, decorator.d[dtype].atol)
            elif isinstance(decorator, precisionOverride) and dtype in decorator.d:
                atol = max(atol, decorator.d[dtype])
    return {"rtol": rtol, "atol": atol}


def compare(entry, pairs, values=True):
    for got, want in pairs:
        for ours, eagers in zip(tree_leaves(got), tree_leaves(want), strict=True):
            if not isinstance(eagers, torch.Tensor):
                if values and isinstance(eagers, float | complex):
                    torch.testing.assert_close(
                        ours, eagers, equal_nan=True, **tolerances(entry, F32)
                    )
                assert (
                    not values
                    or isinstance(eagers, float | complex | str | torch.device)
                    or ours == eagers
                )
                continue
            assert (ours.shape, ours.dtype) == (eagers.shape, eagers.dtype), "shape or dtype"
            ours, eagers = ours.detach().cpu(), eagers.detach()
            if values:
                torch.testing.assert_close(
                    ours, eagers, equal_nan=True, **tolerances(entry, eagers.dtype)
                )


def both_sides(entry, samples, run):
    """Compare `run(arguments, options, device)`, wherever it works in eager."""
    pairs, random = [], entry.name.startswith(UNPREDICTABLE) or entry.has_nondeterministic_output
    for sample in samples:
        call = [sample.input, *sample.args], sample.kwargs
        torch.manual_seed(0)
        before = torch.get_rng_state()
        try:
            want = run(*Mover("cpu")(call), "cpu")
        except Exception:
            continue
        random |= not torch.equal(before, torch.get_rng_state()) or _is_seeded(entry)
        pairs.append((run(*Mover("xla")(call), "xla"), want))
    if not pairs:
        raise NotApplicable
    compare(entry, pairs, values=not random)


def _is_seeded(entry):
    """Such an entry seeds the generator around its op, and some of its samples draw nothing."""
    code = getattr(entry.op, "__code__", None)
    wrapped = code is not None and "wrapper_set_seed" in code.co_names
    return wrapped and _draws(entry)


def _draws(entry):
    return entry.name not in (
        "nn.functional.scaled_dot_product_attention",
        "nn.functional.multi_head_attention_forward",
    )


def samples_of(entry, dtype, **options):
    if dtype not in entry.supported_dtypes("cpu"):
        raise NotApplicable
    torch.manual_seed(0)
    # Attention's samples with dropout would hide the values of all its others.
    samples = entry.sample_inputs("cpu", dtype, **options)
    return [s for s in samples if _draws(entry) or not _has_dropout(entry, s)]


def _has_dropout(entry, sample):
    return sample.kwargs.get("dropout_p", 0) > 0 or (
        entry.name.endswith("forward") and sample.args[9] > 0
    )


def forward(entry, dtype):
    both_sides(
        entry, samples_of(entry, dtype), lambda args, kwargs, _: (entry.op(*args, **kwargs), args)
    )


def noncontiguous(entry):
    def scatter(sample):
        return sample.transform(
            lambda t: noncontiguous_like(t) if isinstance(t, torch.Tensor) else t
        )

    samples = map(scatter, samples_of(entry, F32))
    both_sides(entry, samples, lambda args, kwargs, _: entry.op(*args, **kwargs))


def gradients_of(outputs, inputs, device):
    smooth = [t for t in tree_leaves(outputs) if isinstance(t, torch.Tensor) and t.requires_grad]
    leaves = [t for t in tree_leaves(inputs) if isinstance(t, torch.Tensor) and t.requires_grad]
    if not smooth or not leaves:
        return []
    noise = torch.Generator().manual_seed(1)
    seeds = [torch.randn(t.shape, dtype=t.dtype, generator=noise).to(device) for t in smooth]
    return torch.autograd.grad(smooth, leaves, seeds, materialize_grads=True)


def gradient(entry):
    if not entry.supports_autograd or F32 not in entry.supported_backward_dtypes("cpu"):
        raise NotApplicable

    def run(args, kwargs, device):
        return gradients_of(entry.op(*args, **kwargs), (args, kwargs), device)

    both_sides(entry, samples_of(entry, F32, requires_grad=True), run)


def inplace(entry):
    if entry.inplace_variant is None:
        raise NotApplicable

    def run(args, kwargs, _):
        assert entry.inplace_variant(*args, **kwargs) is args[0]
        return args

    both_sides(entry, samples_of(entry, F32), run)


def out(entry):
    if not entry.supports_out:
        raise NotApplicable

    def run(args, kwargs, _):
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

    both_sides(entry, samples_of(entry, F32), run)


def errors(entry):
    if entry.error_inputs_func is None:
        raise NotApplicable

    def raised(sample, device):
        args, kwargs = Mover(device)(([sample.input, *sample.args], sample.kwargs))
        try:
            results = entry.op(*args, **kwargs)
            C.sync()
            C.wait()
        except Exception as error:
            return error
        del results
        return None

    for case in entry.error_inputs("cpu"):
        if (want := raised(case.sample_input, "cpu")) is not None:
            got = raised(case.sample_input, "xla")
            assert type(got) is type(want), f"{got!r} instead of {want!r}"


def module(entry):
    pairs, random = [], False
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
            before, sides = torch.get_rng_state(), []
            for device in ("cpu", "xla"):
                net, (args, kwargs) = copy.deepcopy(made).to(device), _with_packed(call, device)
                outputs = net(*args, **kwargs)
                grads = gradients_of(outputs, (args, kwargs, [*net.parameters()]), device)
                sides.append((outputs, grads, [*net.buffers()]))
            random = not torch.equal(before, torch.get_rng_state())
            pairs.append((sides[::-1], random))
    if not pairs:
        raise NotApplicable
    for sides, random in pairs:
        compare(entry, [sides], values=not random)


def _with_packed(call, device):
    args, kwargs = Mover(device)(call)
    packed = torch.nn.utils.rnn.PackedSequence
    return [x.to(device) if isinstance(x, packed) else x for x in args], kwargs


def optimizer(entry):
    if entry.only_supports_sparse_grads:
        raise NotApplicable
    kinds = [{}, *({kind: True} for kind in entry.supported_impls if kind in ("foreach", "fused"))]
    pairs = []
    for case, kind in itertools.product(entry.optim_inputs_func(device="cpu", dtype=F32), kinds):
        torch.manual_seed(0)
        start, target = torch.randn(2, 2, 5, 7)
        try:
            want = _optimise(entry, {**case.kwargs, **kind}, start, target, "cpu")
        except Exception:
            continue
        pairs.append((_optimise(entry, {**case.kwargs, **kind}, start, target, "xla"), want))
    compare(entry, pairs)


def _optimise(entry, options, start, target, device):
    weights = [torch.nn.Parameter(each.to(device, copy=True)) for each in start]
    made = entry.optim_cls(weights, **copy.deepcopy(options))

    def closure():
        made.zero_grad()
        loss = (torch.stack(weights) - target.to(device)).square().sum()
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
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db
    from torch.testing._internal.common_optimizers import optim_db

    return {
        **{(check, entry.full_name): entry for entry in op_db for check in OP_CHECKS},
        **{("module", entry.name): entry for entry in module_db},
        **{("optimizer", entry.name): entry for entry in optim_db},
    }
