"""The source tree's rules: layers, no cycles, and one door each to PyTorch's insides and ours."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
MAX_SUBJECTS = 22
INTERNALS = ROOT / "python" / "_tarry" / "torch_internals"
# These look private, but Python documents them.
PYTHONS_OWN = {"_asdict", "_fields", "_getframe", "_make", "_replace"}

# A file belongs to the longest of these paths that holds it.
CPP_LAYERS = """
    ir hlo runtime pjrt
    cpu/support cpu/fusion cpu/codegen cpu/ops
    cpu/ops/gemm cpu/ops/conv cpu/ops/attention cpu/passes cpu/steps cpu
    compiled libtarry
    trace/tape trace/debug trace aot
    aten/device aten/record aten/replay aten/fused aten/lowerings aten/distributed aten
    python
"""
PYTHON_LAYERS = """
    tarry_runtime
    _tarry _tarry/torch_internals _tarry/jit.py _tarry/engine.py _tarry/graph _tarry/backend.py
    tarry/_errors.py tarry/metrics.py tarry/_device tarry/_distributed tarry/_debug tarry/_export
    tarry/_regions.py tarry/_capture tarry/_integrations tarry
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


def nodes(file):
    return list(ast.walk(ast.parse(file.read_text())))


def python_files(*folders):
    return [file for folder in folders for file in (ROOT / folder).rglob("*.py")]


def imported_modules(file):
    """Those inside functions too. `from a import b` names `a.b`, which may or may not be one."""
    for node in nodes(file):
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


@pytest.mark.parametrize("uses", [includes, imports])
def test_no_files_use_each_other_in_a_cycle(uses):
    order = graphlib.TopologicalSorter()
    for user, used in uses():
        if user != used:
            order.add(user, used)
    order.prepare()


def test_the_core_does_not_include_pytorch():
    framework = re.compile(r"#include <(ATen|c10|torch|pybind11)/")
    users = {file for file in cpp_files() if framework.search(file.read_text())}
    assert {file.relative_to(ROOT / "src").parts[0] for file in users} == {"aten", "python"}


def test_no_folder_is_a_heap():
    """A header and its source file are one subject."""
    files = [*cpp_files(), *(ROOT / "python").rglob("*.py")]
    subjects = Counter(folder for folder, _ in {(file.parent, file.stem) for file in files})
    assert not {folder: count for folder, count in subjects.items() if count > MAX_SUBJECTS}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_defined_in(files):
    for node in (node for file in files for node in nodes(file)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            # An exception of ours may carry a note.
            yield from [node.attr] * (ast.unparse(node.value) in ("self", "cls", "error"))


def attributes_used_in(file):
    for node in nodes(file):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            yield from (each.value for each in node.args[1:2] if isinstance(each, ast.Constant))


def foreign_private_attributes(files):
    ours = {*names_defined_in(files), *PYTHONS_OWN}
    return [
        f"{file.relative_to(ROOT)} uses .{name}"
        for file in files
        for name in attributes_used_in(file)
        if is_private(name) and name not in ours
    ]


def outside_the_internals(*folders):
    return [file for file in python_files(*folders) if not file.is_relative_to(INTERNALS)]


def test_only_the_internals_import_what_pytorch_keeps_private():
    assert not [
        f"{file.relative_to(ROOT)} imports {module}"
        for file in outside_the_internals("python", "compat")
        for module in imported_modules(file)
        if module.startswith("torch.") and any(map(is_private, module.split(".")))
    ]


@pytest.mark.parametrize("distribution", ["python", "compat/torch_xla"])
def test_a_distribution_uses_no_private_attributes_but_its_own(distribution):
    """The integrations' are those of other libraries, and `compat` may not use Tarry's either."""
    files = outside_the_internals(distribution)
    assert not [use for use in foreign_private_attributes(files) if "_integrations" not in use]


def test_only_the_internals_patch_pytorch():
    for file in outside_the_internals("python", "compat"):
        assert not [name for name in imported_modules(file) if ".patching" in name], file
        assert not [
            ast.unparse(node)
            for node in nodes(file)
            if isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node).startswith(("torch.", "dist.", "nn.", "sys.modules["))
        ], file


def test_each_patch_says_why_and_has_a_test():
    patches = {
        node.name: ast.get_docstring(node)
        for file in INTERNALS.rglob("*.py")
        for node in nodes(file)
        if isinstance(node, ast.FunctionDef)
        and any(
            ast.unparse(each).startswith(("patch(", "rewrite(")) for each in node.decorator_list
        )
    }
    tests = "".join(file.read_text() for file in python_files("tests"))
    claims = re.findall(r"@pytest\.mark\.patches\(([^)]*)\)", tests)
    assert patches and set(patches) == set(re.findall(r'"(\w+)"', "".join(claims)))
    assert not [name for name, why in patches.items() if not why]


def test_compat_uses_the_public_names_and_one_private_module():
    used = {
        name
        for file in python_files("compat")
        for name in imported_modules(file)
        if name.startswith(("tarry.", "_tarry"))
    }
    assert "tarry._compat.C" in used
    assert not [
        name
        for name in used
        if not name.startswith("tarry._compat") and any(map(is_private, name.split(".")))
    ]
