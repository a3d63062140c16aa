"""The source tree is in layers, and each file uses only its own layer and earlier ones."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MAX_SUBJECTS = 23

# A file belongs to the longest of these paths that holds it.
CPP_LAYERS = """
    ir hlo runtime pjrt
    cpu/support cpu/fusion cpu/codegen cpu/ops cpu/ops/matmul cpu/ops/conv cpu/ops/attention
    cpu/passes cpu
    trace/tape trace/debug trace
    aten/device aten/record aten/fused aten/lowerings aten/distributed aten
    python
"""
PYTHON_LAYERS = """
    _tarry _tarry/graph/nodes.py _tarry/torch_internals _tarry/jit.py _tarry/engine.py
    _tarry/graph _tarry/backend.py
    tarry/_errors.py tarry/metrics.py tarry/_device tarry/_distributed tarry/_debug tarry/_export
    tarry/_integrations tarry
"""


def layer(path, layers):
    holders = [each for each in layers.split() if path.is_relative_to(each)]
    return layers.split().index(max(holders, key=len))


def cpp_files():
    return [file for file in (ROOT / "src").rglob("*") if file.suffix in (".h", ".cpp")]


def includes():
    for file in cpp_files():
        for header in re.findall(r'#include "(.+)"', file.read_text()):
            yield file.relative_to(ROOT / "src"), Path(header)


def imported_modules(file):
    """Those inside functions too. `from a import b` names `a.b`, which may or may not be one."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def file_of(module):
    """The innermost file of ours on a dotted path, if there is one."""
    path = Path(*module.split("."))
    for part in (path, *path.parents[:-1]):
        for file in (part.with_suffix(".py"), part.with_suffix(".pyi"), part / "__init__.py"):
            if (ROOT / "python" / file).exists():
                return file
    return None


def imports():
    for file in (ROOT / "python").rglob("*.py"):
        for used in filter(None, map(file_of, imported_modules(file))):
            yield file.relative_to(ROOT / "python"), used


@pytest.mark.parametrize("uses,layers", [(includes, CPP_LAYERS), (imports, PYTHON_LAYERS)])
def test_uses_go_in_one_direction(uses, layers):
    pairs = list(uses())
    assert pairs
    assert not [f"{a} uses {b}" for a, b in pairs if layer(b, layers) > layer(a, layers)]


def test_the_core_does_not_include_pytorch():
    framework = re.compile(r"#include <(ATen|c10|torch|pybind11)/")
    users = {file for file in cpp_files() if framework.search(file.read_text())}
    assert {file.relative_to(ROOT / "src").parts[0] for file in users} == {"aten", "python"}


def test_no_folder_is_a_heap():
    """A header and its source file are one subject."""
    files = [*cpp_files(), *(ROOT / "python").rglob("*.py")]
    subjects = Counter(folder for folder, _ in {(file.parent, file.stem) for file in files})
    assert not {folder: count for folder, count in subjects.items() if count > MAX_SUBJECTS}
