"""What rivals.py and stock.py share: a process for each contender, and their turns."""

import argparse
import contextlib
import ctypes
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

Round = Callable[[], dict[str, float]]
Built = tuple[Round, Callable[[], np.ndarray]]  # one timed round, and the output to be judged
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
TEXT = (
    "The river rises in the hills north of the town, and for most of the year it is shallow enough "
    "to walk across. In spring it floods the low fields and leaves a layer of silt behind. A stone "
    "bridge carries the road to the coast, and a market grew up at its eastern end. "
) * 8


def milliseconds(function: Callable[[], Any], calls: int = 1) -> float:
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def keep_freed_memory() -> None:
    """Tune malloc for a rival, as PyTorch's guide advises.

    llama.cpp must have its weights by then, or they would lie in malloc's heap, from which it
    reads more slowly.
    """
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def take_turns(pipe: Connection, row: dict[str, Any], one_round: Round) -> None:
    """In a contender's process: say that it is ready, and run a round whenever it is asked to."""
    pipe.send(row)
    while pipe.recv():
        pipe.send(one_round())


def main(serve: Callable[..., None], tasks: list[str], usage: str) -> int:
    """Start `serve` in a process for each contender, and let them take turns."""
    parser = argparse.ArgumentParser(
        description=usage, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=tasks)
    parser.add_argument("contenders", nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", help="also write the figures here")
    args = parser.parse_args()
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")

    context = multiprocessing.get_context("spawn")
    pipes: dict[str, Connection] = {}
    rows: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folders:
        for name in args.contenders:
            ours, theirs = context.Pipe()
            folder = tempfile.mkdtemp(dir=folders)
            context.Process(target=serve, args=(args.task, name, folder, theirs)).start()
            theirs.close()
            with contextlib.suppress(EOFError):
                rows[name], pipes[name] = ours.recv() | {"rounds": []}, ours
        for _ in range(args.rounds):
            for name, pipe in pipes.items():
                time.sleep(0.25)  # let the last contender's threads stop spinning
                pipe.send(True)
                rows[name]["rounds"].append(pipe.recv())
        for pipe in pipes.values():
            pipe.send(False)

    for name in args.contenders:
        if (row := rows.get(name)) is None:
            print(f"{args.task:11}{name:18}FAILED")
            continue
        times = [
            f"{key} {statistics.median(each[key] for each in row['rounds']):8.1f}"
            for key in row["rounds"][0]
        ]
        rest = f"start {row['start s']:6.2f} s  error {row['error']:.4f}"
        print(f"{args.task:11}{name:18}", *times, rest, "" if row["agrees"] else "WRONG")
    if args.json:
        with open(args.json, "w") as out:
            json.dump(rows, out, indent=1)
    return 0 if all(rows.get(name, {}).get("agrees") for name in args.contenders) else 1
