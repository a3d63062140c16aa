"""Watches a stretch of a program, and keeps what it did."""

import contextlib
import time
from collections.abc import Iterator
from html import escape
from typing import Any

from _tarry.native import C
from tarry._debug.findings import Event, Findings, Graph, Recompile
from tarry._debug.page import page
from tarry._debug.words import short
from tarry._device import first_use
from tarry._device.observers import Observer, Place, everyone, hash_text

# What is kept for the page alone is bounded, so that a long run can be watched.
MAX_EVENTS = 5000
MAX_DRAWN_NODES = 30_000


class Report(Findings):
    """The result of `tarry.explain`."""

    def html(self) -> str:
        """Return one self-contained page, with a timeline, the graphs and their differences."""
        return page(self)

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles do not reach the notebook's."""
        return f'<iframe sandbox srcdoc="{escape(self.html())}" width="100%" height="640"></iframe>'

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class _Watcher(Observer):
    wants_times = True

    def __init__(self, report: Report) -> None:
        self._report = report
        self._start = time.perf_counter()
        self._last_end: float | None = None
        self._drawn_nodes = 0

    def ran(self, run: C.Run) -> None:
        began = time.perf_counter() - (run.compile_ns + run.run_ns) / 1e9
        if self._last_end is None:
            self._last_end = max(began - run.tracing_ns / 1e9, self._start)
            self._report._costs.before_first_program = self._last_end - self._start
        self._note(run, python=max(began - self._last_end, 0))
        # The time that watching takes is no part of the program's.
        self._last_end = time.perf_counter()

    def _graph_of(self, run: C.Run, departure: dict[str, Any] | None) -> Graph:
        report, key = self._report, hash_text(run.hash)
        if graph := report._by_hash.get(key):
            return graph
        if departure and departure["is_of_size"]:
            graph = report._by_hash.get(hash_text(departure["known_hash"]))
        if graph:
            graph.sizes += 1
        else:
            graph = Graph(len(report._graphs) + 1, key, run.name, run.ops, short(run.place))
            report._graphs.append(graph)
            if self._drawn_nodes < MAX_DRAWN_NODES:
                graph.nodes = run.nodes()
                self._drawn_nodes += len(graph.nodes)
        report._by_hash[key] = graph
        return graph

    def _note(self, run: C.Run, python: float) -> None:
        report, place, departure = self._report, short(run.place), run.departure()
        graph = self._graph_of(run, departure)
        graph.add_run(run)
        new_size_at = None
        if departure:
            report._recompiles.append(recompile := Recompile.of(graph, departure))
            new_size_at = recompile.place if recompile.is_of_size else None
        report._costs.add(run, graph.number, new_size_at, python)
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
        self._report._costs.captured.add(function)

    def generated_without_replays(self, function: str, reason: str, can_be_helped: bool) -> None:
        self._report._not_replayed[function, reason] += 1
        if can_be_helped:
            self._report._costs.why_generating_is_slow = reason


@contextlib.contextmanager
def explain() -> Iterator[Report]:
    """Report on the programs that run inside the block, on any thread.

    ``str(report)`` says where the time went and what would save some, and lists each graph,
    recompile, forced sync and op without a lowering. ``report.html()`` is a page of the same, which
    is how a notebook shows it. The block runs nothing by itself.

    Example:
        >>> with tarry.explain() as report:
        ...     total = torch.ones(2, device="xla").sum().item()
        >>> print(report)
        1 graph, 1 run...
    """
    first_use.ask()
    report = Report()
    watcher = _Watcher(report)
    everyone.add(watcher)
    try:
        yield report
    finally:
        everyone.remove(watcher)
