"""Check the random programs of a range of seeds, on the backend that the environment selects.

A program that differs from eager is shrunk and printed. One that crashes or hangs is named, and
the rest go on in a new process. The package `programs` writes them.
"""

import argparse
import contextlib
import faulthandler
import multiprocessing
import sys
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from programs.faults import PyTorchFault, check_program
from programs.kinds import EVERY_MODE, KINDS, kind_of

HANG_SECONDS = 300
EAGER_RAN = "eager has run the program"


class Outcome(NamedTuple):
    kind: str
    status: str
    seconds: float = 0


def check(kind, seed, args, after_eager):
    try:
        check_program(kind, seed, args.jit, args.shrink, after_eager)
    except PyTorchFault as error:
        print(f"Seed {seed} ({kind}) is skipped, as PyTorch alone gives {error!s:.200}", flush=True)
        return "skipped"
    except AssertionError as error:
        print(error, flush=True)
        return "failed"
    except Exception:
        print(f"Seed {seed} ({kind}) could not be written:", traceback.format_exc(), flush=True)
        return "failed"
    return "passed"


def work(programs, args, pipe):
    warnings.simplefilter("ignore")
    faulthandler.enable()
    for kind, seed in programs:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        start = time.process_time()
        status = check(kind, seed, args, lambda: pipe.send(EAGER_RAN))
        pipe.send((status, time.process_time() - start))


def until_a_crash(programs, args):
    """Return the outcomes from one process, its exit code, and whether it ended in eager's part."""
    context, outcomes, is_in_eager = multiprocessing.get_context("spawn"), [], True
    ours, theirs = context.Pipe(duplex=False)
    worker = context.Process(target=work, args=(programs, args, theirs))
    worker.start()
    theirs.close()
    with contextlib.suppress(EOFError):
        while len(outcomes) < len(programs):
            message = ours.recv()
            if is_in_eager := message != EAGER_RAN:
                outcomes.append(Outcome(programs[len(outcomes)][0], *message))
    worker.join()
    return outcomes, worker.exitcode, is_in_eager


def outcomes_of(programs, args):
    outcomes = []
    while len(outcomes) < len(programs):
        done, code, is_in_eager = until_a_crash(programs[len(outcomes) :], args)
        outcomes += done
        if len(outcomes) == len(programs):
            break
        kind, seed = program = programs[len(outcomes)]
        # It is eager's crash only if it also comes in a process that has not used the device.
        if is_in_eager and until_a_crash([program], args) == ([], code, True):
            print(f"Seed {seed} ({kind}) is skipped, as PyTorch alone ends with {code}", flush=True)
            outcomes.append(Outcome(kind, "skipped"))
        else:
            print(f"Seed {seed} ({kind}) ended its process with {code}", flush=True)
            outcomes.append(Outcome(kind, "failed"))
    return outcomes


def print_summary(outcomes):
    print(f"{'Kind':14}{'Passed':>8}{'Failed':>8}{'Skipped':>8}{'CPU ms each':>13}")
    groups = {kind: [each for each in outcomes if each.kind == kind] for kind in KINDS}
    for kind, group in {**groups, "all": outcomes}.items():
        if group:
            counts = Counter(each.status for each in group)
            cells = "".join(f"{counts[status]:8}" for status in ("passed", "failed", "skipped"))
            print(
                f"{kind:14}{cells}{1000 * sum(each.seconds for each in group) / len(group):13.0f}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, help="the seed after the last")
    parser.add_argument("--jit", nargs="+", choices=EVERY_MODE, help="in place of each kind's own")
    parser.add_argument("--kind", nargs="+", choices=KINDS, help="write these for every seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share the seeds")
    parser.add_argument("--shrink", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    if args.first >= args.end or args.jobs < 1:
        parser.error("there must be at least one seed and one job")
    seeds = range(args.first, args.end)
    programs = [(kind, seed) for seed in seeds for kind in args.kind or [kind_of(seed)]]
    with ThreadPoolExecutor(args.jobs) as pool:
        shares = pool.map(lambda i: outcomes_of(programs[i :: args.jobs], args), range(args.jobs))
        outcomes = [outcome for share in shares for outcome in share]
    print_summary(outcomes)
    failures = sum(outcome.status == "failed" for outcome in outcomes)
    print(f"{len(outcomes)} programs, {failures} failures")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
