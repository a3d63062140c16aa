"""What `explain` found, and its tables."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from _tarry.native import C
from tarry._device.observers import Place, hash_text

SLOWEST_KERNELS = 5
LINES_OF_A_KERNEL = 3

# An op, its shapes, its operands' numbers, its attributes, its line, and its place on the tape.
Node = tuple[str, str, list[int], str, str, int]
# An op's place on the tape, its description and its line.
Excerpt = list[tuple[int, str, str]]


def short(place: Place) -> str:
    return f"{os.path.basename(place[0])}:{place[1]}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms" if seconds < 0.01 else f"{seconds * 1e3:,.1f} ms"


def size(count: float) -> str:
    for unit in ("B", "KB", "MB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GB"


@dataclass(eq=False)
class Graph:
    number: int
    hash: str
    name: str
    ops: int
    place: str
    nodes: list[Node] | None = None
    runs: int = 0
    compile_seconds: float = 0
    run_seconds: float = 0
    peak_bytes: int = 0
    compiled: bool = False
    # Nanoseconds by name and sites, over the runs of the tier that it has reached.
    kernels: dict[tuple[str, tuple[int, ...]], float] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"#{self.number} {self.name}".strip()

    def add_run(self, run: C.Run) -> None:
        self.runs += 1
        self.compile_seconds += run.compile_ns / 1e9
        self.run_seconds += run.run_ns / 1e9
        if run.compiled and not self.compiled:
            self.compiled, self.kernels, self.peak_bytes = True, {}, 0
        if run.compiled == self.compiled:
            inputs, outputs, aliased, temporaries = run.memory()
            self.peak_bytes = max(self.peak_bytes, inputs + outputs - aliased + temporaries)
            for name, sites, nanoseconds in run.steps():
                self.kernels[name, sites] = self.kernels.get((name, sites), 0) + nanoseconds

    def slowest(self) -> list[tuple[str, str, str]]:
        rows = []
        total = sum(self.kernels.values()) or 1
        ranked = sorted(self.kernels.items(), key=lambda item: -item[1])
        for (name, sites), time in ranked[:SLOWEST_KERNELS]:
            lines = [short(C.place_of(site)) for site in sites[:LINES_OF_A_KERNEL]]
            lines += ["..."] * (len(sites) > LINES_OF_A_KERNEL)
            rows.append((f"{time / total:.0%}", name, ", ".join(lines)))
        return rows


class Recompile(NamedTuple):
    graph: Graph
    known_hash: str
    position: int
    op: str
    place: str
    what: str
    known_ops: Excerpt
    ops: Excerpt

    @classmethod
    def of(cls, graph: Graph, found: dict[str, Any]) -> Self:
        excerpts = (
            [(i, op, short(place)) for i, op, place in found[key]] for key in ("known_ops", "ops")
        )
        known = hash_text(found["known_hash"])
        return cls(
            graph,
            known,
            found["index"],
            found["op"],
            short(found["place"]),
            found["what"],
            *excerpts,
        )


class Event(NamedTuple):
    graph: Graph
    start: float
    compile_seconds: float
    run_seconds: float
    forced: bool
    place: str


class Table(NamedTuple):
    title: str
    # A column is aligned to the right if its heading starts with ">".
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]

    def __str__(self) -> str:
        if not self.rows:
            return f"{self.title}: none\n"
        rows = [tuple(heading.lstrip(">") for heading in self.headings), *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [
            f"{'>' if h[0] == '>' else '<'}{w}" for h, w in zip(self.headings, widths, strict=True)
        ]
        lines = ("  " + "  ".join(map(format, row, formats)).rstrip() for row in rows)
        return "".join(f"{line}\n" for line in (self.title, *lines))


class Findings:
    """What `explain` has seen so far."""

    def __init__(self) -> None:
        self._graphs: dict[str, Graph] = {}
        self._recompiles: list[Recompile] = []
        self._syncs: Counter[tuple[str, str]] = Counter()
        self._unlowered: Counter[tuple[str, str]] = Counter()
        self._not_replayed: Counter[tuple[str, str]] = Counter()
        self._events: list[Event] = []

    def __str__(self) -> str:
        return "\n".join([f"{self._summary()}\n", *map(str, self._tables())])

    def _summary(self) -> str:
        graphs = self._graphs.values()
        counts = {
            "graph": len(graphs),
            "run": sum(graph.runs for graph in graphs),
            "recompile": len(self._recompiles),
            "forced sync": self._syncs.total(),
            "unlowered call": self._unlowered.total(),
        }
        return ", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())

    def _title_of(self, key: str) -> str:
        return self._graphs[key].title if key in self._graphs else f"an earlier graph ({key[:8]})"

    def _tables(self) -> list[Table]:
        graphs = self._graphs.values()
        overview: list[tuple[str, ...]] = [
            (
                g.title,
                g.hash[:8],
                str(g.ops),
                str(g.runs),
                milliseconds(g.compile_seconds),
                milliseconds(g.run_seconds),
                size(g.peak_bytes),
                "compiled" if g.compiled else "op by op",
                g.place,
            )
            for g in graphs
        ]
        recompiles: list[tuple[str, ...]] = [
            (r.graph.title, self._title_of(r.known_hash), r.place, f"{r.position} {r.op}", r.what)
            for r in self._recompiles
        ]
        headings = (
            "graph",
            "hash",
            ">ops",
            ">runs",
            ">compile time",
            ">run time",
            ">peak memory",
            "ran",
            "flushed at",
        )
        not_replayed = Table(
            "Captured calls that ran their Python",
            (">count", "function", "because"),
            _by_count(self._not_replayed),
        )
        return [
            Table("Graphs", headings, overview),
            Table(
                "Recompiles",
                ("graph", "nearest", "line", "departs at op", "what differs"),
                recompiles,
            ),
            Table("Forced syncs", (">count", "line", "by"), _by_count(self._syncs)),
            Table("Ops without a lowering", (">count", "line", "op"), _by_count(self._unlowered)),
            *([not_replayed] if not_replayed.rows else []),
            Table(
                "Slowest kernels",
                ("graph", ">share", "kernel", "lines"),
                list(_kernel_rows(graphs)),
            ),
        ]


def _by_count(counts: Counter[tuple[str, str]]) -> list[tuple[str, ...]]:
    return [(str(count), *key) for key, count in counts.most_common()]


def _kernel_rows(graphs: Iterable[Graph]) -> Iterable[tuple[str, ...]]:
    for graph in graphs:
        for i, row in enumerate(graph.slowest()):
            yield (graph.title if i == 0 else "", *row)
