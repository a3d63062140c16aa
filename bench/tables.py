#!/usr/bin/env python3
"""Measure every table of the docs on this machine, and write them there.

    tables.py               # all, which takes over an hour
    tables.py chat embed    # only these runs

A table lies between `<!-- table: NAME -->` and `<!-- end -->`. Each run's figures are kept in
build/figures, with the machine's description. The page of compiled models is written once all its
runs are from this machine, and so are the others together.
"""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import chart
import race_tables
import torch
from race_tables import Table

BENCH = Path(__file__).parent
FIGURES, DOCS = BENCH.parent / "build" / "figures", BENCH.parent / "docs"
IS_X86 = platform.machine() == "x86_64"
PRECISIONS = ("bf16", "int8", "int4")
NAMES = {
    "lazy": "Tarry",
    "frozen": "Tarry, frozen",
    "eager": "Eager",
    "autotuned": "Inductor, autotuned",
    "openvino": "OpenVINO",
    "onnxruntime": "ONNX Runtime",
    "ctranslate2": "CTranslate2",
}


def beside_llama_cpp(*precisions: str) -> str:
    return " ".join(f"llama.cpp:{each} lazy:{each}" for each in precisions)


BERT = "openvino:bf16 lazy:bf16 frozen:bf16 onnxruntime:int8 lazy:int8 frozen:int8"
FLOATS = f"openvino:f32 autotuned:f32 {'zentorch:f32 ' * IS_X86}lazy:f32 frozen:f32"
COMPILED_PAGE = DOCS / "compiled-models.md"
# By precision: the engines, and the tasks.
SHIPPED = {
    "f32": ("file lazy captured aoti onnxruntime", "minilm bert resnet whisper smollm"),
    "bf16": ("file lazy captured aoti", "minilm resnet smollm"),
    "int8": ("file lazy captured onnxruntime", "minilm smollm"),
}
COMPILED_RACES = {
    f"compiled-{task}-{precision}": f"standalone.py {task} --rounds 9 "
    + " ".join(f"{engine}:{precision}" for engine in engines.split())
    for precision, (engines, tasks) in SHIPPED.items()
    for task in tasks.split()
}
# Those that take --json.
RACES = {
    "chat": f"stock.py chat {beside_llama_cpp(*PRECISIONS)} --rounds 9",
    "long": f"stock.py long {beside_llama_cpp('bf16')}",
    "experts": f"stock.py experts {beside_llama_cpp('bf16')}",
    "quantised experts": f"stock.py experts {beside_llama_cpp('int8', 'int4')} --rounds 3",
    "serve": f"stock.py serve {beside_llama_cpp('bf16')} --rounds 3",
    "embed": "stock.py embed openvino:bf16 lazy:bf16 lazy:f32 onnxruntime:int8 lazy:int8",
    "speech": "stock.py speech ctranslate2:int8 lazy:int8 lazy:bf16",
    "bert1": f"rivals.py bert1 {FLOATS} {BERT}",
    "bert8": f"rivals.py bert8 {BERT} --rounds 3",
    "resnet": f"rivals.py resnet {FLOATS} openvino:bf16 lazy:bf16 frozen:bf16",
    "float32": "race.py -c eager,inductor,lazy,captured,compiled,frozen --rounds 3",
    "libraries": "race.py --module user_workloads",
    "others": "race.py --module more_workloads -c eager,lazy,compiled --rounds 3",
    **COMPILED_RACES,
}
# Those that print lines of `what: figure`.
LISTS = {
    "limits": ["limits.py"],
    "tokens": ["tokens.py"],
    "memory": ["memory.py"],
    "threads": ["threads.py"],
    "predictions": ["threads.py --predict 16 64"],
    "single ops": ["op_cliffs.py"],
    "overheads": ["overheads.py", "detector.py", "scaling.py", "serving.py --seconds 1 --rounds 3"],
    "advice": ["advice.py"],
    "ddp": ["ddp.py --rounds 3"],
}


def machine() -> Table:
    facts = defaultdict(str, re.findall(r"(?m)^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
    known = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_tile", "asimddp", "bf16", "i8mm")
    features = f"{facts['flags']} {facts['Features']}".split()
    name = (
        "{model name}, family {cpu family}, model {model}"
        if IS_X86
        else "aarch64, implementer {CPU implementer}, part {CPU part}"
    )
    return [
        ["Processor", name.format_map(facts)],
        ["Threads", str(torch.get_num_threads())],
        ["Extensions", ", ".join(each for each in known if each in features)],
        ["Software", f"PyTorch {torch.__version__}, Python {platform.python_version()}"],
    ]


def measure(name: str) -> None:
    def output_of(command: str, *more: object) -> str:
        script, *arguments = command.split()
        print(f"{name}: {command}", flush=True)
        given = [sys.executable, BENCH / script, *arguments, *more]
        text = subprocess.run(given, stdout=subprocess.PIPE, text=True, check=True).stdout
        print(text, flush=True)
        return text

    if name in RACES:
        output_of(RACES[name], "--json", raw := FIGURES / "race.json")
        figures = json.loads(raw.read_text())
    else:
        lines = "".join(map(output_of, LISTS[name])).splitlines()
        figures = [line.split(": ", 1) for line in lines if ": " in line]
    (FIGURES / f"{name}.json").write_text(json.dumps({"machine": machine(), "figures": figures}))


def figures_of(name: str) -> Any:
    return json.loads((FIGURES / f"{name}.json").read_text())["figures"]


def is_measured_here(name: str) -> bool:
    file = FIGURES / f"{name}.json"
    return file.exists() and json.loads(file.read_text())["machine"] == machine()


def median(row: dict[str, Any], column: str) -> float:
    return statistics.median(each[column] for each in row["rounds"])


def milliseconds(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def error_of(row: dict[str, Any]) -> str:
    error = row["error"]
    return "" if error != error else f"{error:.2g}" if error >= 1e-4 else "0"


def generating() -> Table:
    table = [
        [
            "Task",
            "Precision",
            "Token",
            "llama.cpp",
            "Ratio",
            "Prompt",
            "llama.cpp",
            "Ratio",
            "Error",
            "llama.cpp",
        ]
    ]
    for run in ("chat", "long", "experts", "quantised experts", "serve"):
        rows = figures_of(run)
        for precision in (each for each in PRECISIONS if f"lazy:{each}" in rows):
            ours, theirs = rows[f"lazy:{precision}"], rows[f"llama.cpp:{precision}"]
            cells = [f"`{run.split()[-1]}`", precision]
            for column in ("step ms", "ms") if run == "serve" else ("token ms", "prompt ms"):
                a, b = median(ours, column), median(theirs, column)
                cells += milliseconds(a), milliseconds(b), f"{b / a:.2f}"
            table.append([*cells, error_of(ours), error_of(theirs)])
    return table


def by_precision(*runs: str) -> Table:
    table = [["Task", "Precision", "Milliseconds, and the error"]]
    for run in runs:
        cells: dict[str, list[str]] = {}
        for contender, row in figures_of(run).items():
            engine, precision = contender.split(":")
            error = f" ({error_of(row)})" if error_of(row) else ""
            cells.setdefault(precision, []).append(
                f"{NAMES.get(engine, engine)} {milliseconds(median(row, 'ms'))}{error}"
            )
        table += [[f"`{run}`", precision, "; ".join(each)] for precision, each in cells.items()]
    return table


def compiled_speeds() -> Table:
    engines = SHIPPED["f32"][0].split()
    table = [["Model", "Precision", "File", "Device", "Captured", "AOTInductor", "ONNX Runtime"]]
    for run in COMPILED_RACES:
        _, task, precision = run.split("-")
        rows = [figures_of(run).get(f"{engine}:{precision}") for engine in engines]
        own = median(rows[0], "ms")
        cells = [f"{median(row, 'ms') / own:.2f}" if row else "" for row in rows]
        cells[0] = f"{milliseconds(own)} ms"
        for i, (engine, row) in enumerate(zip(engines, rows, strict=True)):
            if row and precision != "f32" and engine not in ("lazy", "captured"):
                cells[i] += f" ({error_of(row)})"
        table.append([f"`{task}`", precision, *cells])
    return table


def compiled_costs() -> Table:
    table = [["Model", "Compiling", "First answer", "ONNX Runtime", "Weights", "File", "Peak"]]
    for task in SHIPPED["f32"][1].split():
        rows = figures_of(f"compiled-{task}-f32")
        ours, theirs = rows["file:f32"], rows["onnxruntime:f32"]
        starts = (f"{row['start s']:.3f} s" for row in (ours, theirs))
        sizes = (f"{ours[f'{what} MB']:.0f} MB" for what in ("weights", "file", "peak"))
        table.append([f"`{task}`", f"{ours['build s']:.0f} s", *starts, *sizes])
    return table


def listed(name: str) -> Callable[[], Table]:
    return lambda: [["What", "Measured"], *figures_of(name)]


def speeds(run: str, *pairs: str) -> Callable[[], Table]:
    return lambda: race_tables.speeds(figures_of(run), [tuple(each.split("/")) for each in pairs])


TABLES: dict[str, Callable[[], Table]] = {name: listed(name) for name in LISTS} | {
    "limits": lambda: [
        ["What", "Is"],
        *machine(),
        *([f"Limit of {a}", b] for a, b in figures_of("limits")),
    ],
    "machine": lambda: [["What", "Is"], *machine()],
    "compiled speeds": compiled_speeds,
    "compiled costs": compiled_costs,
    "generating": generating,
    "stock calls": lambda: by_precision("embed", "speech"),
    "rivals": lambda: by_precision("bert1", "bert8", "resnet"),
    "float32": speeds(
        "float32",
        "lazy/eager",
        "lazy/inductor",
        "captured/lazy",
        "compiled/eager",
        "compiled/inductor",
        "frozen/inductor",
    ),
    "costs": lambda: race_tables.costs(figures_of("float32")),
    "libraries": speeds("libraries", "lazy/eager"),
    "others": speeds("others", "lazy/eager", "compiled/eager"),
}


def markdown(table: Table) -> str:
    titles, *rows = (f"| {' | '.join(row)} |\n" for row in table)
    return "".join([titles, "|---" * len(table[0]) + "|\n", *rows])


def write(pages: Iterable[Path]) -> None:
    def filled(match: re.Match[str]) -> str:
        return f"<!-- table: {match[1]} -->\n{markdown(TABLES[match[1]]())}<!-- end -->"

    for page in pages:
        page.write_text(
            re.sub(r"(?s)<!-- table: (.+?) -->.*?<!-- end -->", filled, page.read_text())
        )


def main() -> None:
    runs = [*RACES, *LISTS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", nargs="*", help=f"of: {', '.join(runs)}")
    asked = parser.parse_args().runs
    if unknown := set(asked) - set(runs):
        parser.error(f"there is no run {unknown.pop()!r}")
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
    FIGURES.mkdir(parents=True, exist_ok=True)
    for name in asked or runs:
        measure(name)
    missing = [name for name in runs if not is_measured_here(name)]
    if COMPILED_RACES.keys().isdisjoint(missing):
        write([COMPILED_PAGE])
    if COMPILED_RACES.keys() >= set(missing):
        write(set(DOCS.glob("*.md")) - {COMPILED_PAGE})
        (DOCS / "speed.svg").write_text(chart.chart(figures_of("chat")))
    if missing:
        sys.exit(f"Some pages are unchanged. Yet to run on this machine: {', '.join(missing)}")


if __name__ == "__main__":
    main()
