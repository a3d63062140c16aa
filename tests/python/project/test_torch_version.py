"""All that depends on PyTorch's release, in C++, is in one header."""

import re
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[3] / "src"
# The version's macros and header, and names that some supported release lacks.
DEPENDS = re.compile(
    r"TORCH_VERSION|torch/version\.h|PreMulSumSupplement|_ptr<[\w:]*autograd::Node>"
)


def test_only_one_header_depends_on_the_release():
    files = [file for file in SOURCE.rglob("*") if file.suffix in (".h", ".cpp")]
    users = {file for file in files if DEPENDS.search(file.read_text())}
    assert users == {SOURCE / "aten/device/torch_version.h"}
