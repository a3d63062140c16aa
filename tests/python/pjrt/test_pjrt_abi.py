"""Our declarations of the PJRT C API against OpenXLA's header."""

import re
import subprocess
from importlib import resources
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[3] / "src"


def assertions(text):
    for name, body in re.findall(r"struct (\w+) \{(.*?)\n\};", text, re.DOTALL):
        theirs = f"PJRT_{name}_Args" if "kFunction" in body else f"PJRT_{name}"
        for field in re.findall(r"^  (?!static).*?(\w+)(?:\)\([\w*]+\))?;", body, re.MULTILINE):
            if name != "Header" and field != "header":
                yield f"offsetof(ours::{name}, {field}) == offsetof({theirs}, {field})"
                yield f"sizeof(ours::{name}::{field}) == sizeof({theirs}::{field})"
        if name not in ("Header", "Api"):
            yield f"sizeof(tarry::pjrt::Extended<ours::{name}>) >= sizeof({theirs})"
    for name, body in re.findall(r"enum class (\w+) .*?\{(.*?)\};", text, re.DOTALL):
        for member, number in re.findall(r"(\w+) = (\d+)", body):
            if name == "Function":
                yield f"offsetof(PJRT_Api, PJRT_{member}) == sizeof(ours::Api) + 8 * {number}"
            else:
                yield f"PJRT_{name.replace('NamedValue_Type', 'NamedValue')}_{member} == {number}"
    yield "sizeof(ours::NamedValue) == sizeof(PJRT_NamedValue)"


def test_every_offset_size_and_number(tmp_path):
    plugin = pytest.importorskip("xla_plugins.xla_cpu_pjrt")
    checks = list(assertions((SOURCES / "pjrt/abi.h").read_text()))
    assert len(checks) > 200
    source = tmp_path / "check.cpp"
    source.write_text(
        '#include "pjrt/plugin.h"\n#include "pjrt_c_api.h"\nnamespace ours = tarry::pjrt::abi;\n'
        + "".join(f"static_assert({check});\n" for check in checks)
    )
    include = resources.files(plugin) / "include"
    command = ["g++", "-std=c++20", "-fsyntax-only", f"-I{SOURCES}", f"-I{include}", source]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
