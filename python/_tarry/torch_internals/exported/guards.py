"""What `torch.export.export` assumed of a program's sizes, in Python."""

import re
from typing import Any

import torch
from torch.utils import _pytree as pytree

_SOURCE = re.compile(r"L\[[^\s,]*?\.size\(\)\[\d+\]|L(?:\[[^\]]*\]|\.\w+)+")


def python_text(expression: Any) -> str:
    """Write a SymPy expression of sizes in Python."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))


def size_guards(program: torch.export.ExportedProgram, examples: list[Any]) -> list[str]:
    """Return what tracing assumed of the symbols in the sizes of the flat `examples`, in Python.

    What it assumed of strides is left out: each layout is recorded anew.
    """
    sizes = [size for each in examples for size in getattr(each, "shape", [each])]
    nodes = [size.node for size in sizes if isinstance(size, torch.SymInt)]
    if not nodes:
        return []
    environment = nodes[0].shape_env
    symbols = set().union(*(node.expr.free_symbols for node in nodes))
    guards = dict.fromkeys(environment.replace(guard.expr) for guard in environment.guards)
    traced = [python_text(each) for each in guards if set() < each.free_symbols <= symbols]
    return traced + _stored_guards(program, examples)


def _stored_guards(program: torch.export.ExportedProgram, examples: list[Any]) -> list[str]:
    """After `torch.export.load` they are only text, as in ``L['x'].size()[0] % 3 == 0``."""
    from torch.export.exported_program import _convert_guards_to_code

    traced = _convert_guards_to_code(program.graph_module)
    guards = [each for each in program._guards_code if each not in traced]
    guards = [each for each in guards if ".stride()" not in each and ".storage_off" not in each]
    if not guards:
        return []
    sizes: dict[str, Any] = {}
    for sources, example in zip(_sources(program), examples, strict=True):
        for source in sources:
            sizes[source] = example
            for dim, size in enumerate(getattr(example, "shape", [])):
                sizes[f"{source}.size()[{dim}]"] = size

    def in_symbols(source: re.Match[str]) -> str:
        size = sizes.get(source[0])
        if isinstance(size, torch.SymInt):
            return f"({python_text(size.node.expr)})"
        return str(size) if isinstance(size, int) else source[0]

    return [_SOURCE.sub(in_symbols, guard) for guard in guards]


def _sources(program: torch.export.ExportedProgram) -> list[list[str]]:
    """For each flat argument, the ways in which a guard may name it."""
    call = program.module_call_graph[0].signature
    assert call is not None
    numbered = pytree.tree_unflatten(range(call.in_spec.num_leaves), call.in_spec)
    sources = [[f"L['flat_args'][{i}]"] for i in range(call.in_spec.num_leaves)]
    named = {**dict(zip(call.forward_arg_names or [], numbered[0], strict=False)), **numbered[1]}
    for path, i in pytree.tree_leaves_with_path(named):
        source = "L" + pytree.keystr(path)
        # Export names the items of `*args` as `args_0` and so on.
        sources[i] += [source, re.sub(r"^L\['(\w+)_(\d+)'\]", r"L['\1'][\2]", source)]
    return sources
