"""Run PyTorch's op, module and optimizer databases on the device, and compare with the CPU.

Fails if an outcome is not as exceptions.py says. A whole run rewrites docs/conformance.md's tables.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import checks
import report
from exceptions import reason_for

ON_PJRT = ("float32",)


def run_cases(backend, cases):
    """Return an outcome for each case. One that ends its process has failed."""
    outcomes = {}
    while cases := [case for case in cases if (backend, *case) not in outcomes]:
        worker = subprocess.run(
            [sys.executable, Path(__file__).with_name("worker.py")],
            input=json.dumps(cases),
            env={**os.environ, "TARRY_BACKEND": backend, "TARRY_JIT": "always"},
            capture_output=True,
            text=True,
        )
        done = [
            json.loads(line[1:]) for line in worker.stdout.splitlines() if line.startswith("@[")
        ]
        outcomes |= {(backend, check, name): outcome for check, name, outcome in done}
        if len(done) < len(cases):
            why = f"The process ended with {worker.returncode}: {worker.stderr[-300:]}"
            outcomes[backend, *cases[len(done)]] = {"status": "failed", "why": why, "counters": []}
    return outcomes


def surprises(outcomes):
    for case, outcome in sorted(outcomes.items()):
        if outcome["status"] == "failed" and reason_for(*case) is None:
            yield f"{' '.join(case)}: {outcome['why']}"
        elif outcome["status"] == "passed" and reason_for(*case) is not None:
            print(f"{' '.join(case)}: passed here, though it is an exception")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="of cases, like 'native float32 add'"
    )
    parser.add_argument("--sample", type=int, help="run this many cases, chosen by --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    cases = [
        (backend, check, name)
        for backend in ("native", "pjrt")
        for check, name in checks.all_cases()
        if (backend == "native" or check in ON_PJRT)
        and re.search(args.pattern, f"{backend} {check} {name}")
    ]
    if args.sample:
        cases = sorted(random.Random(args.seed).sample(cases, min(args.sample, len(cases))))
    shares = [
        (backend, [case[1:] for case in cases if case[0] == backend][i :: args.jobs])
        for backend in ("native", "pjrt")
        for i in range(args.jobs)
    ]
    with ThreadPoolExecutor(args.jobs) as pool:
        outcomes = {
            case: each
            for share in pool.map(lambda s: run_cases(*s), shares)
            for case, each in share.items()
        }
    unexpected = list(surprises(outcomes))
    print(report.tables(outcomes), *unexpected, sep="\n")
    if not args.pattern and not args.sample:
        report.write(outcomes)
    return 1 if unexpected or not outcomes else 0


if __name__ == "__main__":
    sys.exit(main())
