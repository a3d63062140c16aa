"""The guards of `tarry.capture` for a token of SmolLM2-135M, and the wait for the first replay.

    guards.py [bf16|int8|int4 ...]

The guards are timed between tokens, when the weights have pushed Python's objects out of the
caches, and then again at once.
"""

import statistics
import sys
import time
from typing import Any

import rivals

import tarry
from _tarry.native import C

TOKENS = 128


def measure(precision: str) -> None:
    model, prompt = rivals.load("chat")
    rivals.reduce_precision(model, precision)
    model.to("xla")
    model.forward = tarry.capture(model.forward)
    check, checks = C.Guards.check, []

    def timed_check(guards: C.Guards, roots: list[Any]) -> Any:
        begin = time.perf_counter()
        match = check(guards, roots)
        middle = time.perf_counter()
        again = check(guards, roots)
        if match is not None:
            checks.append((begin, middle - begin, time.perf_counter() - middle))
        return again

    C.Guards.check = timed_check
    start = time.perf_counter()
    # The second has a cache other than the one that was traced.
    for _ in range(2):
        options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
        model.generate(prompt.to("xla"), cache_implementation="static", **options)
    C.Guards.check = check
    cold, warm = (
        1e3 * statistics.median(each[i] for each in checks[-TOKENS // 2 :]) for i in (1, 2)
    )
    print(
        f"{precision}: guards {cold:.3f} ms, and {warm:.3f} ms from the caches;",
        f"first replayed token after {checks[1][0] - start:.1f} s",
    )


if __name__ == "__main__":
    for each in sys.argv[1:] or ("bf16", "int8", "int4"):
        measure(each)
