"""Time every entry of PyTorch's op database that Tarry lowers, beside eager.

Each entry's samples are tiled to a small and a large size, and run forward, and then forward and
backward. A case is judged as in `cliffs.py`.
"""

import argparse
import contextlib
import json
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from cliffs import Cost, is_within, measure, warm_up
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves, tree_map_only

import tarry
from tarry import metrics

# The least elements of the largest operand or result.
SIZES = {"small": 1 << 12, "large": 1 << 19}
# A call that takes eager this long counts as large too, and so does not grow further.
LONG_SECONDS = 0.01
LEAST_SLOW_SIZE = 500  # a smaller call is slow only because it is the first
SAMPLES_TRIED, MOST_DOUBLINGS, STEPS = 8, 24, 5
LEAST_SHARE_WITHIN = 0.98

Call = tuple[list[Any], dict[str, Any]]


class Outcome(NamedTuple):
    name: str
    eager: Cost
    ours: Cost


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def elements_in(call: Call) -> int:
    return sum(each.numel() for each in tensors_in(call))


def size_of(entry: Any, call: Call) -> int:
    """0 if eager refuses the call."""
    start = time.perf_counter()
    try:
        result = entry.op(*call[0], **call[1])
    except Exception:
        return 0
    is_slow = time.perf_counter() - start > LONG_SECONDS
    size = max((each.numel() for each in tensors_in((call, result))), default=0)
    return max(size, SIZES["large"] * (is_slow and size > LEAST_SLOW_SIZE))


def doubled(call: Call, extents: set[int], dims: slice) -> Call:
    """Tile those of the dimensions that have these extents. Indices stay in range."""

    def double(x: torch.Tensor) -> torch.Tensor:
        chosen = range(x.dim())[dims]
        factors = [2 if d in chosen and x.shape[d] in extents else 1 for d in range(x.dim())]
        return x.repeat(factors) if 2 in factors else x

    return tree_map_only(torch.Tensor, double, call)


def grown(entry: Any, call: Call) -> Iterator[tuple[int, Call]]:
    """Yield ever larger calls. The shortest dimension that eager lets grow is doubled first."""
    size, refused = size_of(entry, call), set()
    for _ in range(MOST_DOUBLINGS):
        yield size, call
        extents = sorted({n for x in tensors_in(call) for n in x.shape if n > 1})
        ways = [({n}, dims) for dims in (slice(None), slice(1), slice(-1, None)) for n in extents]
        for chosen, dims in [*ways, (set(extents), slice(None))]:
            if (way := (*chosen, str(dims))) in refused:
                continue
            candidate = doubled(call, chosen, dims)
            if elements_in(candidate) > elements_in(call) and (larger := size_of(entry, candidate)):
                size, call = larger, candidate
                break
            refused.add(way)
        else:
            return


def sized_calls(entry: Any) -> dict[str, Call]:
    """Take the largest sample that can be grown."""
    dtypes = entry.supported_dtypes("cpu")
    dtype = next(
        (each for each in (torch.float32, torch.int64, torch.bool) if each in dtypes), None
    )
    torch.manual_seed(0)
    samples = entry.sample_inputs("cpu", dtype) if dtype else ()
    calls = [([each.input, *each.args], each.kwargs) for each in samples]
    calls = [c for c in calls if all(x.layout == torch.strided for x in tensors_in(c))]
    calls.sort(key=elements_in, reverse=True)
    for call in calls[:SAMPLES_TRIED]:
        found: dict[str, Call] = {}
        if not is_lowered(entry, call):
            continue
        for size, larger in grown(entry, call):
            found |= {name: larger for name, least in SIZES.items() if size >= least} | found
            if len(found) == len(SIZES):
                return {name: each for name, each in found.items() if is_lowered(entry, each)}
    return {}


def case_of(entry: Any, call: Call, backward: bool) -> Callable[[str], Callable[[int], Any]]:
    def case(device: str) -> Callable[[int], Any]:
        def moved(x: torch.Tensor) -> torch.Tensor:
            return x.detach().to(device).requires_grad_(backward and x.is_floating_point())

        args = tree_map_only(torch.Tensor, moved, call[0])
        kwargs = tree_map_only(torch.Tensor, lambda x: x.to(device), call[1])
        kwargs |= {"device": device} if "device" in kwargs else {}
        if not backward:
            return lambda _: entry.op(*args, **kwargs)
        leaves = [x for x in tensors_in(args) if x.requires_grad]

        def outputs() -> list[torch.Tensor]:
            return [y for y in tensors_in(entry.op(*args, **kwargs)) if y.requires_grad]

        seeds = [torch.ones_like(y) for y in outputs()]
        return lambda _: (
            ys := outputs(),
            torch.autograd.grad(ys, leaves, seeds, allow_unused=True),
        )

    return case


def counted(prefix: str) -> bool:
    names = set(metrics.counter_names()) - {"aten::_local_scalar_dense"}
    return any(name.startswith(prefix) for name in names)


def is_lowered(entry: Any, call: Call) -> bool:
    with contextlib.suppress(Exception):
        step = case_of(entry, call, backward=False)("xla")
        metrics.clear()
        step(0)
        tarry.sync()
        return counted("xla::") and not counted("aten::")
    return False


def can_differentiate(entry: Any, call: Call) -> bool:
    with contextlib.suppress(Exception):
        return entry.supports_autograd and bool(case_of(entry, call, backward=True)("cpu")(0)[0])
    return False


def outcomes(pattern: str) -> Iterator[Outcome]:
    # The original saves and restores the generator, which would be timed too.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    for entry in database.op_db:
        if not re.search(pattern, entry.full_name):
            continue
        for size, call in sized_calls(entry).items():
            for backward in (False, True)[: 1 + can_differentiate(entry, call)]:
                case = case_of(entry, call, backward)
                shapes = " ".join(str(list(x.shape)) for x in tensors_in(call)[:3])
                name = f"{entry.full_name}, {size}{', backward' * backward} {shapes}"
                yield Outcome(name, measure(case, "cpu", STEPS), measure(case, "xla", STEPS))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of entries' names")
    parser.add_argument("--json", help="also write the figures here")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    warm_up()
    done = []
    for each in outcomes(args.pattern):
        done.append(each)
        if not is_within(each.ours, each.eager):
            print(f"{each.name:84} eager {each.eager}   xla {each.ours}", flush=True)
    if not done:
        parser.error(f"no entry that is lowered matches {args.pattern!r}")
    within = sum(is_within(each.ours, each.eager) for each in done)
    far = sum(each.ours.ms > 3 * each.eager.ms + 0.3 for each in done)
    print(f"Cases within eager's cost: {within:,} of {len(done):,}")
    print(f"Cases that take over three times eager's time: {far}")
    if args.json:
        with open(args.json, "w") as out:
            json.dump(done, out)
    return 0 if within >= LEAST_SHARE_WITHIN * len(done) and not far else 1


if __name__ == "__main__":
    sys.exit(main())
