"""Runs the cases that its standard input names, on the backend that its environment selects."""

import json
import sys
import warnings

import checks
import torch

import tarry
from _tarry.native import C


def outcome(check, entry):
    tarry.metrics.clear()
    try:
        checks.CHECKS[check](entry)
        result = {"status": "passed"}
    except checks.NotApplicable:
        result = {"status": "not applicable"}
    except Exception as error:
        result = {
            "status": "failed",
            "why": " ".join(f"{type(error).__name__}: {error}".split())[:300],
        }
    for _ in range(2):
        try:
            tarry.sync(wait=True)
        except Exception as error:
            result = {"status": "failed", "why": f"Left pending: {error}"[:300]}
    return result | {"counters": [name for name in C.counters() if "::" in name]}


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    cases = checks.all_cases()
    wanted = json.load(sys.stdin)
    for check, name in wanted:
        print(f"\n@{json.dumps([check, name, outcome(check, cases[check, name])])}", flush=True)


if __name__ == "__main__":
    main()
