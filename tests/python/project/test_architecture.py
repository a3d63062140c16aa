"""The worked example in docs/architecture.md shows what Tarry really prints."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from support import on_x86

PAGE = (Path(__file__).resolve().parents[3] / "docs" / "architecture.md").read_text()
PRINT_DUMPS = """
import json
from _tarry.native import C
print(json.dumps({format: C.dump([y], format) for format in ("text", "ir", "llvm", "steps")}))
"""


def as_expression(ir):
    """The order of independent nodes depends on which C++ compiler built the lowerings."""
    nodes = dict(re.findall(r"(%\d+): (.*)", ir))

    def expanded(text):
        return re.sub(r"%\d+", lambda name: expanded(nodes[name[0]]), text)

    return len(nodes), expanded(ir.splitlines()[-1])


@on_x86
def test_the_listings_are_real(tmp_path):
    script = tmp_path / "example.py"
    script.write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1] + PRINT_DUMPS)
    environment = {**os.environ, "_TARRY_CPU": "x86-64-v2"}
    dumps = json.loads(subprocess.check_output([sys.executable, script], env=environment))
    listings = re.findall(r"<!-- listing: (\w+) -->\n```\w*\n(.*?)```", PAGE, re.DOTALL)
    assert [format for format, _ in listings] == ["text", "ir", "llvm", "llvm", "steps"]
    for format, listing in listings:
        if format == "ir":
            assert as_expression(listing) == as_expression(dumps[format])
            continue
        pattern = ".*".join(map(re.escape, listing.split("...\n")))
        assert re.search(pattern, dumps[format], re.DOTALL), dumps[format]
