"""Turns the figures that `race.py --json` wrote into tables, as lists of rows."""

import statistics
from typing import Any

import limits
from workloads import WORKLOADS

Rows = dict[str, dict[str, Any]]
Table = list[list[str]]
TITLES = {"inductor": "Inductor", "torch_xla": "PyTorch/XLA", "onnxruntime": "ONNX Runtime"}
# These are not bound by products.
NOT_MODELS = ("mlp_train", "nbody", "stencil")


def ratio(rows: Rows, fast: str, slow: str) -> float | None:
    """The median over the rounds, in each of which both ran under the same conditions."""
    times = [rows.get(name, {}).get("rounds_s") for name in (slow, fast)]
    return statistics.median(a / b for a, b in zip(*times, strict=True)) if all(times) else None


def number(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def speeds(table: dict[str, Rows], pairs: list[tuple[str, str]]) -> Table:
    """Each pair is one of our contenders and one that it is compared with."""
    ratios = {name: [ratio(rows, *pair) for pair in pairs] for name, rows in table.items()}
    models = [values for name, values in ratios.items() if name not in NOT_MODELS]
    means = [statistics.geometric_mean(c) if all(c) else None for c in zip(*models, strict=True)]
    lines = [
        [f"`{name}`", number(table[name]["eager"]["step_s"] * 1e3, 1), *map(number, values)]
        for name, values in sorted(ratios.items(), key=lambda row: row[0] in NOT_MODELS)
    ]
    titles = [f"`{ours}` / {TITLES.get(p, p.replace('_', ' '))}" for ours, p in pairs]
    lines.insert(
        len(models), ["**Geometric mean**", "", *(f"**{number(x)}**" if x else "" for x in means)]
    )
    return [["Workload", "Eager, ms", *titles], *lines]


def costs(table: dict[str, Rows]) -> Table:
    flops, bandwidth = limits.peak_flops(), limits.peak_bandwidth()
    lines = []
    for name, rows in table.items():
        if name in NOT_MODELS:
            continue
        step = WORKLOADS[name]("cpu", lambda f: f)
        # Only one workload's steps differ, and it comes round again after 120.
        count = 120 if name == "embed_varlen" else 1
        with limits.Work() as work:
            for i in range(count):
                step(i)
        least = work.seconds(flops, bandwidth) / count
        ran = [
            rows[c]
            for c in ("eager", "inductor", "lazy", "compiled")
            if "step_s" in rows.get(c, {})
        ]
        cells = (
            [f"{least / row['step_s']:.0%}" for row in ran],
            [number(row["warm_up_s"], 1) for row in ran],
            [number(row["peak_mb"], 0) for row in ran],
        )
        lines.append([f"`{name}`", *(" / ".join(cell) for cell in cells)])
    return [["Workload", "Share of the peak", "First four steps, s", "Peak memory, MB"], *lines]
