"""Run PyTorch's op, module and optimizer databases on the device, and compare with the CPU.

Fails on any difference but those in exceptions.py. A whole run rewrites the tables in the docs.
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
from exceptions import Refusal, exception_for

HERE = Path(__file__).parent
ON_PJRT = ("float32",)


def run_cases(backend, cases, script=HERE / "worker.py"):
    """Return an outcome for each case. One that ends its process has failed."""
    outcomes = {}
    while cases := [case for case in cases if (backend, *case) not in outcomes]:
        worker = subprocess.run(
            [sys.executable, script],
            input=json.dumps(cases),
            env={**os.environ, "TARRY_BACKEND": backend, "TARRY_JIT": "always"},
            capture_output=True,
            text=True,
        )
        done = [
            json.loads(line[1:]) for line in worker.stdout.splitlines() if line.startswith("@[")
        ]
        outcomes |= {(backend, check, name): outcome for check, name, outcome in done}
        if len(done) < len(cases) or worker.returncode:
            # A crash on the way out is charged to the last case.
            culprit = cases[min(len(done), len(cases) - 1)]
            why = f"The process ended with {worker.returncode}: {worker.stderr[-300:]}"
            outcomes[backend, *culprit] = {"status": "failed", "why": why, "counters": []}
    return outcomes


def failures(outcomes):
    failed = [
        f"{' '.join(case)}: {outcome['why']}"
        for case, outcome in sorted(outcomes.items())
        if outcome["status"] == "failed"
    ]
    if all(outcome["status"] == "not applicable" for outcome in outcomes.values()):
        return ["No case was compared"]
    return failed


def notes(outcomes):
    for case, outcome in sorted(outcomes.items()):
        if outcome["status"] == "passed" and exception_for(*case):
            yield f"{' '.join(case)}: passed here, though it is an exception"
        elif outcome["status"] == "excused":
            is_refusal = isinstance(exception_for(*case), Refusal)
            how = "refused" if is_refusal else f"{outcome['error_ratio']:.2f} times eager's error"
            yield f"{' '.join(case)}: excused ({how})"


def seed_of_commit(folder=HERE):
    """So that each commit tries other cases, and the same ones every time. 0 if there is none."""
    git = subprocess.run("git rev-parse HEAD", shell=True, cwd=folder, capture_output=True)
    return 0 if git.returncode else int(git.stdout[:8], 16)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="of cases, like 'native float32 add'"
    )
    parser.add_argument("--sample", type=int, help="run this many cases, chosen by --seed")
    parser.add_argument(
        "--seed", type=int, default=seed_of_commit(), help="by default, the commit's"
    )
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
        print(f"To repeat this sample: --sample {args.sample} --seed {args.seed}", flush=True)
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
    failed = failures(outcomes)
    print(report.tables(outcomes), *notes(outcomes), *failed, sep="\n")
    if not args.pattern and not args.sample:
        report.write(outcomes)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
