"""Runs the stress cases on whichever plugin the environment chooses. It needs only PyTorch.

on_the_card.py [--part I --of N]
"""

import argparse
import inspect
import sys
import traceback
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

import tarry

sys.path.append(str(Path(__file__).parents[1] / "python"))
import stress_cases


def on_host(values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), values)


def passes(case):
    try:
        torch.manual_seed(0)
        want = on_host(case("cpu"))
        for _ in range(2):
            torch.testing.assert_close(on_host(case("xla")), want, equal_nan=True)
        tarry.sync(wait=True)
    except Exception:
        print(f"{case.__name__} FAILED", traceback.format_exc(), sep="\n", flush=True)
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", type=int, default=0)
    parser.add_argument("--of", type=int, default=1)
    options = parser.parse_args()
    cases = [
        case
        for name, case in inspect.getmembers(stress_cases, inspect.isfunction)
        if case.__module__ == stress_cases.__name__ and not name.startswith("_")
    ][options.part :: options.of]
    passed = sum(map(passes, cases))
    programs = tarry.metrics.counter_value("PjrtExecute") or 0
    print(f"{passed} of {len(cases)} stress cases passed, in {programs} programs on the plugin")
    sys.exit(passed < len(cases) or programs == 0)


if __name__ == "__main__":
    main()
