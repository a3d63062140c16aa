"""A report as one page, with no script and nothing to fetch."""

from html import escape
from importlib import resources

from tarry._debug.findings import Event, Excerpt, Findings, Graph, Node, Recompile, Table
from tarry._debug.words import milliseconds

MAX_COMPARISONS = 50
MAX_LANES = 16

# In pixels.
ROW = 20
TRACK = 7
TIMELINE_WIDTH = 1000
TIMELINE_LABELS = 150
MAX_TRACKS = 28


def page(report: Findings) -> str:
    style = resources.files("tarry._debug").joinpath("page.css").read_text()
    graphs, recompiles, *others = map(_table, report._tables())
    folded = [recompile for recompile, _ in report._folded_recompiles()]
    departures = {r.graph: r.position for r in folded}
    advice = "".join(f"<li>{escape(text)}</li>" for text in report._advice())
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>Tarry report</title><style>{style}</style>",
        f"<h1>Tarry report</h1><p>{report._summary()}</p><p>{report._costs.split()}</p>",
        f"<h2>What to do</h2><ol>{advice}</ol>" * bool(advice),
        _timeline(report),
        graphs,
        recompiles,
        *(_comparison(report, r, i < 3) for i, r in enumerate(folded[:MAX_COMPARISONS])),
        *others,
        "<h2>The graphs, op by op</h2>" * bool(report._graphs),
        *(_drawing(graph, departures.get(graph)) for graph in report._graphs),
        "</html>\n",
    ]
    return "\n".join(parts)


def _table(table: Table) -> str:
    if not table.rows:
        return f'<h2>{table.title}</h2><p class="quiet">None.</p>'
    classes = [' class="number"' * heading.startswith(">") for heading in table.headings]

    def row(tag: str, cells: tuple[str, ...]) -> str:
        pairs = zip(classes, cells, strict=True)
        return "<tr>" + "".join(f"<{tag}{c}>{escape(cell)}</{tag}>" for c, cell in pairs) + "</tr>"

    head = row("th", tuple(heading.lstrip(">") for heading in table.headings))
    body = "\n".join(row("td", cells) for cells in table.rows)
    return f'<h2>{table.title}</h2><div class="scroll"><table>{head}\n{body}</table></div>'


def _timeline(report: Findings) -> str:
    events = report._events
    if not events:
        return ""
    first = events[0].start
    span = max(max(e.start + e.compile_seconds + e.run_seconds for e in events) - first, 1e-6)
    lanes = min(max(event.graph.number for event in events), MAX_LANES)
    height = lanes * ROW

    def x(seconds: float) -> float:
        return TIMELINE_LABELS + seconds / span * TIMELINE_WIDTH

    def bar(event: Event, kind: str, start: float, seconds: float) -> str:
        top = (min(event.graph.number, lanes) - 1) * ROW + 3
        tip = escape(
            f"{event.graph.title}: {kind} {milliseconds(seconds)}, flushed at {event.place}"
        )
        style = "forced" if event.forced and kind == "run" else kind
        left, width = x(start - first), max(x(seconds) - x(0), 1)
        return (
            f'<rect class="{style}" x="{left:.1f}" y="{top}" width="{width:.1f}" '
            f'height="{ROW - 6}"><title>{tip}</title></rect>'
        )

    shapes = []
    for tick in range(6):
        at, time = x(span * tick / 5), milliseconds(span * tick / 5)
        shapes.append(f'<path class="rule" d="M{at:.0f} 0v{height}"/>')
        shapes.append(f'<text x="{at:.0f}" y="{height + 14}" text-anchor="middle">{time}</text>')
    for graph in report._graphs[:lanes]:
        shared = graph.number == lanes < len(report._graphs)
        label = f"#{lanes} and later" if shared else graph.title[:18]
        shapes.append(f'<text x="0" y="{graph.number * ROW - 6}">{escape(label)}</text>')
    for event in events:
        shapes.append(bar(event, "run", event.start + event.compile_seconds, event.run_seconds))
        if event.compile_seconds:
            shapes.append(bar(event, "compile", event.start, event.compile_seconds))

    cut = len(events) < sum(graph.runs for graph in report._graphs)
    return (
        '<h2>Timeline</h2><p class="quiet">'
        '<i class="compile"></i>compiling <i class="run"></i>running '
        '<i class="forced"></i>running, forced by a read. The gaps are Python and tracing.'
        f"{f' Only the first {len(events)} runs are shown.' * cut}</p>"
        f'<svg class="timeline" viewBox="0 0 {x(span) + 50:.0f} {height + ROW}">'
        f"{''.join(shapes)}</svg>"
    )


def _comparison(report: Findings, recompile: Recompile, is_open: bool) -> str:
    def side(title: str, ops: Excerpt) -> str:
        if all(i < recompile.position for i, _, _ in ops):
            ops = [*ops, (recompile.position, "(the graph ends)", "")]
        rows = "".join(
            f'<tr{" class=departs" * (i == recompile.position)}><td class="number">{i}</td>'
            f"<td>{escape(op)}</td><td>{escape(place)}</td></tr>"
            for i, op, place in ops
        )
        return f"<div><h3>{escape(title)}</h3><table>{rows}</table></div>"

    summary = escape(f"{recompile.graph.title} at {recompile.place}: {recompile.what}")
    known = side(report._title_of(recompile.known_hash), recompile.known_ops)
    return (
        f"<details{' open' * is_open}><summary>{summary}</summary>"
        f'<div class="sides">{known}{side(recompile.graph.title, recompile.ops)}</div></details>'
    )


def _tracks(nodes: list[Node]) -> dict[int, tuple[int, int]]:
    """Give each used value its last user and a track beside the rows, the shortest-lived nearest.

    A value with no track left gets none: a step of training keeps hundreds alive for backward.
    """
    last_use = {operand: n for n, node in enumerate(nodes) for operand in node[2]}
    taken = [0] * MAX_TRACKS  # a bit for each gap between rows
    tracks = {}
    for value, last in sorted(last_use.items(), key=lambda item: item[1] - item[0]):
        gaps = (1 << last) - (1 << value)
        track = next((t for t, busy in enumerate(taken) if not busy & gaps), None)
        if track is not None:
            taken[track] |= gaps
            tracks[value] = last, track
    return tracks


def _drawing(graph: Graph, departs_at: int | None) -> str:
    """One row an op, in program order, with the flow of values drawn beside them."""
    summary = escape(f"{graph.title}: {graph.ops} ops, flushed at {graph.place}")
    if graph.nodes is None:
        return f'<p class="quiet">{summary} (not drawn, to keep the page small)</p>'
    tracks = _tracks(graph.nodes)
    right = (max((track for _, track in tracks.values()), default=0) + 2) * TRACK
    edges, dots, rows = [], [], []
    for n, (op, shape, operands, attributes, place, entry) in enumerate(graph.nodes):
        y = n * ROW + ROW // 2
        for operand in set(operands) & tracks.keys():
            left = right - (tracks[operand][1] + 1) * TRACK
            start = operand * ROW + ROW // 2
            path = f"M{right} {start}L{left} {start + 7}V{y - 7}L{right} {y}"
            edges.append(f'<path class="t{tracks[operand][1] % 5}" d="{path}"/>')
        kind = "departs" if entry == departs_at else "quiet" if entry < 0 else "op"
        dots.append(f'<circle class="{kind}" cx="{right}" cy="{y}" r="3"/>')
        call = escape(f"{op}({', '.join(f'%{operand}' for operand in operands)})")
        rows.append(
            f'<div class="{kind}"><span>%{n}</span><span>{call}</span><span>{escape(shape)}</span>'
            f"<span>{escape(place)}</span><span>{escape(attributes)}</span></div>"
        )
    flow = f'<svg width="{right + TRACK}" height="{len(rows) * ROW}">{"".join(edges + dots)}</svg>'
    return (
        f"<details{' open' * (graph.number == 1)}><summary>{summary}</summary>"
        f'<div class="scroll drawing">{flow}<div class="rows">{"".join(rows)}</div></div></details>'
    )
