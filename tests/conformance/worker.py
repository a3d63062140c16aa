"""Runs the cases that its standard input names, on the backend that its environment selects."""

import json
import os
import sys
import warnings

import checks
import torch
from comparison import Comparison, NotApplicable
from exceptions import exception_for

import tarry
from _tarry.native import C


def outcome(check, entry, exception):
    tarry.metrics.clear()
    comparison = Comparison(entry, exception)
    try:
        comparison.run(checks.CHECKS[check](entry))
        status = "excused" if comparison.was_excused else "passed"
        result = {"status": status, "error_ratio": comparison.worst_error_ratio}
    except NotApplicable:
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
        exception = exception_for(os.environ["TARRY_BACKEND"], check, name)
        result = outcome(check, cases[check, name], exception)
        print(f"\n@{json.dumps([check, name, result])}", flush=True)


if __name__ == "__main__":
    main()
