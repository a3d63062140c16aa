"""Where a program's time went, and which changes would save the most of it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from _tarry.native import C
from tarry._debug.words import counted, is_the_users, milliseconds, short

MOST_ADVICE = 3
# A smaller share of the time is not worth a change.
LEAST_SHARE = 0.02
# `tarry.capture` runs this many calls before it replays any.
WATCHED_CALLS = 2
# Recording fewer ops takes less than the checks of a replay.
FEWEST_OPS_TO_CAPTURE = 16
# Padding to a few sizes adds about this share to the running time.
COST_OF_PADDING = 1 / 8

_STEP_ENDS = (C.Cause.sync, C.Cause.optimizer_step, C.Cause.region_exit)


class Advice(NamedTuple):
    seconds: float
    text: str


@dataclass
class _Loop:
    """The runs of one sequence of ops, at whatever sizes."""

    flushed_at: str
    grows_a_cache: bool
    # Its sizes and its steps are then Transformers' own, and not the user's to change.
    is_generating: bool = False
    runs: int = 0
    sizes: int = 1
    sizes_differ_at: str = ""
    replanning: float = 0
    tracing: float = 0
    running: float = 0
    is_captured: bool = False


class Costs:
    """All times are in seconds."""

    def __init__(self) -> None:
        self.before_first_program = 0.0
        self.python = self.planning = self.compiling = self.running = 0.0
        self.captured: set[str] = set()  # the names of functions that `tarry.capture` ran
        self.why_generating_is_slow: str | None = None
        self._generating = 0.0  # Python and planning, in Transformers' generation
        self._loops: dict[int, _Loop] = {}
        self._reads: Counter[str] = Counter()
        self._read_seconds: defaultdict[str, float] = defaultdict(float)
        # The user's reads since the last step ended, each with what its program cost by existing.
        self._open_reads: dict[str, float] = {}

    def add(self, run: C.Run, family: int, new_size_at: str | None, python: float) -> None:
        """`family` is the same for graphs that differ only in sizes."""
        preparing, compiling = run.compile_ns / 1e9, run.codegen_ns / 1e9
        self.python += python
        self.planning += preparing - compiling
        self.compiling += compiling
        self.running += run.run_ns / 1e9

        loop = self._loops.setdefault(family, _Loop(short(run.place), run.grows_a_cache))
        loop.runs += 1
        loop.running += run.run_ns / 1e9
        loop.is_generating |= _is_generating(run, new_size_at)
        self._generating += (python + preparing - compiling) * loop.is_generating
        loop.is_captured |= run.name in self.captured
        if new_size_at and loop.runs > 1:
            loop.sizes += 1
            loop.sizes_differ_at = loop.sizes_differ_at or new_size_at
        # Some size would have had to be planned, so the first to come after the first is free.
        if loop.runs > WATCHED_CALLS:
            loop.replanning += preparing * (loop.sizes > 1)
            if run.cause != C.Cause.compiled_call and run.ops >= FEWEST_OPS_TO_CAPTURE:
                loop.tracing += min(run.tracing_ns / 1e9, python)
        self._note_reads(run, preparing)

    def _note_reads(self, run: C.Run, preparing: float) -> None:
        if run.cause == C.Cause.read and is_the_users(run.place):
            launching = (run.run_ns - sum(step[2] for step in run.steps())) / 1e9
            self._open_reads[short(run.place)] = preparing + launching
        elif run.cause in _STEP_ENDS:
            for place, seconds in self._open_reads.items():
                self._reads[place] += 1
                self._read_seconds[place] += seconds
            self._open_reads.clear()

    def _total(self) -> float:
        return self.python + self.planning + self.compiling + self.running

    def split(self) -> str:
        parts = {
            "Python": self.python,
            "planning": self.planning,
            "compiling": self.compiling,
            "running": self.running,
        }
        total = self._total() or 1
        shares = (f"{name} {milliseconds(s)} ({s / total:.0%})" for name, s in parts.items())
        before = milliseconds(self.before_first_program)
        return f"Time: {', '.join(shares)}, after {before} before the first op."

    def advice(self) -> list[Advice]:
        worthwhile = [each for each in self._all() if each.seconds > LEAST_SHARE * self._total()]
        return sorted(worthwhile, reverse=True)[:MOST_ADVICE]

    def _all(self) -> Iterator[Advice]:
        for loop in self._loops.values():
            if not loop.is_generating:
                yield from _about(loop)
        if self.why_generating_is_slow:
            yield Advice(
                self._generating,
                "Let `generate` replay its steps. "
                f"It did not, because {self.why_generating_is_slow}.",
            )
        for place, count in self._reads.items():
            if count > 1:
                yield Advice(
                    self._read_seconds[place],
                    f"Move the read at {place} to after the optimizer's step, or into "
                    f"tarry.add_step_closure. It cut {counted(count, 'step')} in two.",
                )
        if not any(loop.sizes > 1 for loop in self._loops.values()):
            yield Advice(
                self.compiling,
                "Keep the cache folder (TARRY_CACHE_DIR), so that the next run compiles nothing.",
            )


def _is_generating(run: C.Run, new_size_at: str | None) -> bool:
    return any(
        place.startswith("transformers/generation/")
        for place in (short(run.place), new_size_at or "")
    )


def _about(loop: _Loop) -> Iterator[Advice]:
    where = f"{loop.sizes_differ_at} had {loop.sizes} sizes"
    if loop.sizes > WATCHED_CALLS and loop.grows_a_cache:
        wrap = "" if loop.is_captured else ", and wrap the step in tarry.capture"
        yield Advice(
            loop.replanning + loop.tracing,
            f"Use a static cache, which is updated in place{wrap}. "
            f"A cache grows at each step: {where}.",
        )
        return
    if loop.sizes > WATCHED_CALLS:
        yield Advice(
            loop.replanning - COST_OF_PADDING * loop.running,
            f"Pad the inputs to one size, or to a few: {where}.",
        )
    if loop.runs > WATCHED_CALLS * loop.sizes and not loop.is_captured:
        yield Advice(
            loop.tracing,
            f"Wrap the step that ends at {loop.flushed_at} in tarry.capture, to skip its Python. "
            f"It recorded the same ops {loop.runs} times.",
        )
