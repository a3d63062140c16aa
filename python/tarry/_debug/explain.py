"""Watches a stretch of a program, and keeps what it did."""

import contextlib
import time
from collections.abc import Iterator

from _tarry.native import C
from tarry._debug.findings import Event, Findings, Graph, Recompile, short
from tarry._debug.page import page
from tarry._device.observers import Observer, Place, everyone, hash_text

# What is kept for the page alone is bounded, so that a long run can be watched.
MAX_EVENTS = 5000
MAX_DRAWN_NODES = 30_000


class Report(Findings):
    """The result of `tarry.explain`."""

    def html(self) -> str:
        """Return one self-contained page, with a timeline, the graphs and their differences."""
        return page(self)


class _Watcher(Observer):
    wants_times = True

    def __init__(self, report: Report) -> None:
        self._report = report
        self._start = time.perf_counter()
        self._drawn_nodes = 0

    def ran(self, run: C.Run) -> None:
        report, key, place = self._report, hash_text(run.hash), short(run.place)
        if key not in report._graphs:
            graph = report._graphs[key] = Graph(
                len(report._graphs) + 1, key, run.name, run.ops, place
            )
            if self._drawn_nodes < MAX_DRAWN_NODES:
                graph.nodes = run.nodes()
                self._drawn_nodes += len(graph.nodes)
        graph = report._graphs[key]
        graph.add_run(run)

        if departure := run.departure():
            report._recompiles.append(Recompile.of(graph, departure))
        if run.cause == C.Cause.read:
            report._syncs[place, run.reader] += 1
        elif run.cause == C.Cause.bound:
            report._syncs[place, "too much pending work"] += 1
        if len(report._events) < MAX_EVENTS:
            seconds = run.compile_ns / 1e9, run.run_ns / 1e9
            start = max(time.perf_counter() - self._start - sum(seconds), 0)
            report._events.append(Event(graph, start, *seconds, run.cause == C.Cause.read, place))

    def met_unlowered(self, op: str, place: Place) -> None:
        self._report._unlowered[short(place), op] += 1

    def ran_python(self, function: str, reason: str) -> None:
        self._report._not_replayed[function, reason] += 1


@contextlib.contextmanager
def explain() -> Iterator[Report]:
    """Report on the programs that run inside the block, on any thread.

    ``str(report)`` is a table of each graph, recompile, forced sync and op without a lowering,
    and ``report.html()`` is a page of the same. Watching runs nothing by itself.
    """
    report = Report()
    watcher = _Watcher(report)
    everyone.add(watcher)
    try:
        yield report
    finally:
        everyone.remove(watcher)
