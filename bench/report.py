"""Turn the figures that `race.py --json` wrote into the tables of the docs."""

import argparse
import importlib
import json
import statistics
from pathlib import Path
from typing import Any

import limits

Rows = dict[str, dict[str, Any]]
TITLES = {"inductor": "Inductor", "torch_xla": "PyTorch/XLA", "onnxruntime": "ONNX Runtime"}
# These are not bound by products.
NOT_MODELS = ("mlp_train", "nbody", "stencil")


def ratio(rows: Rows, fast: str, slow: str) -> float | None:
    """The median over the rounds, in each of which both ran under the same conditions."""
    times = [rows.get(name, {}).get("rounds_s") for name in (slow, fast)]
    return statistics.median(a / b for a, b in zip(*times, strict=True)) if all(times) else None


def number(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def print_table(titles: list[str], rows: list[list[str]]) -> None:
    for row in [titles, ["---"] * len(titles), *rows]:
        print("| " + " | ".join(row) + " |")
    print()


def print_speeds(table: dict[str, Rows]) -> None:
    peers = [p for p in ("eager", *TITLES) if any(p in rows for rows in table.values())]
    pairs = [("lazy", p) for p in peers] + [("captured", "lazy")]
    pairs += [("compiled", p) for p in peers[:2]] + [("frozen", "inductor"), ("lazy", "one_thread")]
    ratios = {name: [ratio(rows, *pair) for pair in pairs] for name, rows in table.items()}
    models = [values for name, values in ratios.items() if name not in NOT_MODELS]
    means = [statistics.geometric_mean(c) if all(c) else None for c in zip(*models, strict=True)]
    lines = [
        [f"`{name}`", number(table[name]["eager"]["step_s"] * 1e3, 1), *map(number, values)]
        for name, values in ratios.items()
    ]
    titles = [f"`{ours}` / {TITLES.get(p, p.replace('_', ' '))}" for ours, p in pairs]
    lines.append(["Geometric mean of the models", "", *map(number, means)])
    print_table(["Workload", "Eager, ms", *titles], lines)


def print_costs(table: dict[str, Rows], module: str) -> None:
    flops, bandwidth = limits.peak_flops(), limits.peak_bandwidth()
    print(f"The peaks are {flops / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s.\n")
    lines = []
    for name, rows in table.items():
        if name in NOT_MODELS:
            continue
        step = importlib.import_module(module).WORKLOADS[name]("cpu", lambda f: f)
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
    print("Each cell has eager, Inductor, `lazy` and `compiled`, of those that ran.\n")
    print_table(["Workload", "Share of the peak", "First four steps, s", "Peak memory, MB"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("--module", default="workloads", help="the one that was raced")
    args = parser.parse_args()
    table = json.loads(args.figures.read_text())
    print_speeds(table)
    print_costs(table, args.module)


if __name__ == "__main__":
    main()
