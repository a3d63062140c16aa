"""Draw the figures that `stock.py chat --json` wrote as the README's chart."""

import statistics
from html import escape
from typing import Any

ENGINES = {
    "llama.cpp": ("llama.cpp", "#80868b"),
    "lazy": ("Tarry", "#1967b3"),
}
PRECISIONS = ("bf16", "int8", "int4")
# Each panel's title, its column of the figures, and the tokens that such a time is for.
PANELS = [("Generating, tokens a second", "token ms", 1), ("Reading a prompt", "prompt ms", 256)]
WIDTH, LEFT, PANEL_WIDTH, LONGEST_BAR, TOP, LINE = 720, 50, 335, 270, 58, 16


def text(x: float, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}"{style}>{escape(words)}</text>'


def bar(x: float, y: int, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{LINE - 3}" fill="{colour}"/>'


def chart(rows: dict[str, Any]) -> str:
    parts = []
    for i, (label, colour) in enumerate(ENGINES.values()):
        parts += bar(LEFT + 100 * i, 10, LINE - 3, colour), text(LEFT + 100 * i + 18, 21, label)
    for i, (title, column, tokens) in enumerate(PANELS):
        speeds = {
            name: 1e3 * tokens / statistics.median(each[column] for each in row["rounds"])
            for name, row in rows.items()
            if name.split(":")[0] in ENGINES
        }
        left, unit, y = LEFT + PANEL_WIDTH * i, LONGEST_BAR / max(speeds.values()), TOP
        parts.append(text(left, TOP - 10, title, ' font-weight="bold"'))
        for precision in PRECISIONS:
            parts += [text(10, y + 11, precision)] * (i == 0)
            for engine, (_, colour) in ENGINES.items():
                if speed := speeds.get(f"{engine}:{precision}"):
                    parts.append(bar(left, y, speed * unit, colour))
                    parts.append(text(left + speed * unit + 5, y + 11, f"{speed:.0f}"))
                    y += LINE
            y += LINE // 2
    size = f'viewBox="0 0 {WIDTH} {y}" width="{WIDTH}" font-family="sans-serif" font-size="12"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size}>'
    return "\n".join(
        [start, f'<rect width="{WIDTH}" height="{y}" fill="white"/>', *parts, "</svg>\n"]
    )
