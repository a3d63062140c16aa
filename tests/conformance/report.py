"""The tables of docs/conformance.md."""

import textwrap
from collections import Counter
from pathlib import Path

import checks
import torch

PAGE = Path(__file__).parents[2] / "docs/conformance.md"
MARKER = "<!-- `make conformance` writes the rest of this page. -->"
READS = {"aten::_local_scalar_dense"}
SIX_DTYPES = [name for name in checks.DTYPES if name != "complex64"]


def _cell(counts, backend, names):
    passed, excused, failed = (
        sum(counts[backend, name, status] for name in names)
        for status in ("passed", "excused", "failed")
    )
    total = passed + excused + failed
    return f"{passed:,} of {total:,} ({passed / total:.1%})" if total else ""


def _ops(outcomes):
    """An op and its in-place form count as one."""
    counters = {name for outcome in outcomes.values() for name in outcome["counters"]} - READS
    lowered, on_host = (
        {
            name.removeprefix(prefix).removesuffix("_")
            for name in counters
            if name.startswith(prefix)
        }
        for prefix in ("xla::", "aten::")
    )
    return lowered, on_host - lowered


def _composites(outcomes):
    """The ATen ops with entries of their own that reach the recorder only as other ops."""
    has_host_call = {}
    for (backend, check, entry), outcome in outcomes.items():
        name = entry.removeprefix("nn.functional.")
        name = name.replace(".", "_") if name.startswith(("linalg.", "special.", "fft.")) else name
        own = {f"xla::{name}", f"aten::{name}"}
        counters = set(outcome["counters"]) - READS
        if (backend, check, outcome["status"]) != ("native", "float32", "passed") or own & counters:
            continue
        if counters and name.isidentifier() and _is_composite(name):
            has_host_call[name] = any(counter.startswith("aten::") for counter in counters)
    return Counter(has_host_call.values())


def _is_composite(name):
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    known = [f"aten::{name}.{schema.overload_name}".rstrip(".") for schema in schemas]
    known = [each for each in known if torch._C._dispatch_has_kernel(each)]
    implicit = torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(known) and all(implicit(each, "CompositeImplicitAutograd") for each in known)


def tables(outcomes):
    counts = Counter(
        (backend, check, outcome["status"]) for (backend, check, _), outcome in outcomes.items()
    )
    rows = {"**Forward, the six dtypes**": SIX_DTYPES, **{name: [name] for name in checks.CHECKS}}
    lines = ["| Check | CPU engine | PJRT, on XLA's CPU plugin |", "|---|---|---|"]
    for title, names in rows.items():
        on_xla = _cell(counts, "pjrt", names) if len(names) == 1 else ""
        lines.append(f"| {title} | {_cell(counts, 'native', names)} | {on_xla} |")
    lowered, on_host = _ops(outcomes)
    entries = [
        any(name.startswith("aten::") and name not in READS for name in outcome["counters"])
        for case, outcome in outcomes.items()
        if case[:2] == ("native", "float32") and outcome["status"] == "passed"
    ]
    lines += ["", "| | Lowered | Host calls |", "|---|---|---|"]
    lines.append(f"| Op entries, in float32 | {entries.count(False)} | {entries.count(True)} |")
    lines.append(f"| ATen ops that reach the recorder | {len(lowered)} | {len(on_host)} |")
    composites = _composites(outcomes)
    lines.append(f"| ATen ops that PyTorch decomposes | {composites[False]} | {composites[True]} |")
    return "\n".join(lines)


def write(outcomes):
    names = textwrap.fill(", ".join(f"`{name}`" for name in sorted(_ops(outcomes)[1])), 100)
    head = PAGE.read_text().partition(MARKER)[0]
    PAGE.write_text(f"{head}{MARKER}\n\n{tables(outcomes)}\n\nThe host calls are:\n\n{names}.\n")
