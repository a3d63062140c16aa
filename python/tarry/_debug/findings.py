"""What `explain` found, and its tables."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from _tarry.native import C
from tarry._debug.advice import Costs
from tarry._debug.words import counted, milliseconds, short, size
from tarry._device.observers import hash_text

SLOWEST_KERNELS = 5
LINES_OF_A_KERNEL = 3
# The kernels of a graph with a smaller share of the running time are not listed.
LEAST_SHARE = 0.1

# An op, its shapes, its operands' numbers, its attributes, its line, and its place on the tape.
Node = tuple[str, str, list[int], str, str, int]
# An op's place on the tape, its description and its line.
Excerpt = list[tuple[int, str, str]]


@dataclass(eq=False)
class Graph:
    """Stands for all the graphs that differ from the first only in sizes."""

    number: int
    hash: str
    name: str
    ops: int
    place: str
    nodes: list[Node] | None = None
    sizes: int = 1
    runs: int = 0
    compile_seconds: float = 0
    run_seconds: float = 0
    peak_bytes: int = 0
    compiled: bool = False
    shardings: Counter[tuple[str, str]] = field(default_factory=Counter)
    # The bytes of each, by its kind and its line.
    collectives: dict[tuple[str, str], list[int]] = field(default_factory=dict)
    # Nanoseconds by name, sites and shapes, over the runs of the tier that it has reached.
    kernels: dict[tuple[str, tuple[int, ...], str], float] = field(default_factory=dict)
    _shapes: dict[tuple[str, tuple[int, ...]], str] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"#{self.number} {self.name}".strip()

    def add_run(self, run: C.Run) -> None:
        self.runs += 1
        self.compile_seconds += run.compile_ns / 1e9
        self.run_seconds += run.run_ns / 1e9
        if run.compiled and not self.compiled:
            self.compiled, self.kernels, self.peak_bytes = True, {}, 0
            self.shardings.update(run.shardings())
            for kind, _, count, place in run.collectives():
                self.collectives.setdefault((kind, short(place)), []).append(count)
        if run.compiled == self.compiled:
            inputs, outputs, aliased, temporaries = run.memory()
            self.peak_bytes = max(self.peak_bytes, inputs + outputs - aliased + temporaries)
            for name, sites, nanoseconds, shapes in run.steps():
                # Other sizes count towards the first that was seen.
                if self.sizes > 1:
                    shapes = self._shapes.get((name, sites), shapes)
                self._shapes.setdefault((name, sites), shapes)
                key = name, sites, shapes
                self.kernels[key] = self.kernels.get(key, 0) + nanoseconds

    def slowest(self) -> list[tuple[str, str, str, str]]:
        rows = []
        total = sum(self.kernels.values()) or 1
        ranked = sorted(self.kernels.items(), key=lambda item: -item[1])
        for (name, sites, shapes), time in ranked[:SLOWEST_KERNELS]:
            lines = [short(C.place_of(site)) for site in sites[:LINES_OF_A_KERNEL]]
            lines += ["..."] * (len(sites) > LINES_OF_A_KERNEL)
            rows.append((f"{time / total:.0%}", name, shapes, ", ".join(lines)))
        return rows


class Recompile(NamedTuple):
    graph: Graph
    is_of_size: bool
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
            found["is_of_size"],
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
        self._graphs: list[Graph] = []
        self._by_hash: dict[str, Graph] = {}
        self._costs = Costs()
        self._recompiles: list[Recompile] = []
        self._syncs: Counter[tuple[str, str]] = Counter()
        self._unlowered: Counter[tuple[str, str]] = Counter()
        self._not_replayed: Counter[tuple[str, str]] = Counter()
        self._events: list[Event] = []

    def __str__(self) -> str:
        advice = [f"  {n}. {text}" for n, text in enumerate(self._advice(), 1)]
        opening = [self._summary(), self._costs.split(), *["What to do"] * bool(advice), *advice]
        return "\n".join(["".join(f"{line}\n" for line in opening), *map(str, self._tables())])

    def _summary(self) -> str:
        counts = {
            "graph": len(self._by_hash),
            "run": sum(graph.runs for graph in self._graphs),
            "recompile": len(self._recompiles),
            "forced sync": self._syncs.total(),
            "unlowered call": self._unlowered.total(),
        }
        return ", ".join(counted(count, noun) for noun, count in counts.items())

    def _advice(self) -> list[str]:
        return [f"{text} Saves up to {milliseconds(s)}." for s, text in self._costs.advice()]

    def _title_of(self, key: str) -> str:
        known = self._by_hash.get(key)
        return known.title if known else f"an earlier graph ({key[:8]})"

    def _folded_recompiles(self) -> list[tuple[Recompile, int]]:
        """Of a graph's new sizes, only the first is kept, with their number."""
        folded: dict[object, list[Recompile]] = {}
        for n, each in enumerate(self._recompiles):
            folded.setdefault(each.graph if each.is_of_size else n, []).append(each)
        return [(alike[0], len(alike)) for alike in folded.values()]

    def _tables(self) -> list[Table]:
        graphs = self._graphs
        overview: list[tuple[str, ...]] = [
            (
                g.title,
                g.hash[:8] if g.sizes == 1 else f"{g.sizes} sizes",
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
            (
                r.graph.title,
                self._title_of(r.known_hash),
                r.place,
                f"{r.position} {r.op}",
                r.what + f", and {counted(count - 1, 'more size')}" * (count > 1),
            )
            for r, count in self._folded_recompiles()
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
            *(table for table in (not_replayed, *_spmd_tables(graphs)) if table.rows),
            Table(
                "Slowest kernels",
                ("graph", ">share", "kernel", "shapes", "lines"),
                list(_kernel_rows(graphs)),
            ),
        ]


def _by_count(counts: Counter[tuple[str, str]]) -> list[tuple[str, ...]]:
    return [(str(count), *key) for key, count in counts.most_common()]


def _spmd_tables(graphs: list[Graph]) -> Iterable[Table]:
    yield Table(
        "Shardings",
        ("graph", ">tensors", "type", "sharding"),
        [(g.title, str(count), *key) for g in graphs for key, count in g.shardings.most_common()],
    )
    yield Table(
        "Collectives that XLA added",
        ("graph", ">count", "collective", ">each device gets", "line"),
        [
            (g.title, str(len(sizes)), kind, size(sum(sizes)), place)
            for g in graphs
            for (kind, place), sizes in sorted(g.collectives.items(), key=lambda row: -sum(row[1]))
        ],
    )


def _kernel_rows(graphs: list[Graph]) -> Iterable[tuple[str, ...]]:
    longest = max((graph.run_seconds for graph in graphs), default=0)
    for graph in (each for each in graphs if each.run_seconds >= LEAST_SHARE * longest):
        for i, row in enumerate(graph.slowest()):
            yield (graph.title if i == 0 else "", *row)
