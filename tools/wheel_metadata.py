"""The package's version and dependencies. A wheel requires the PyTorch that it was built with."""

import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    source = Path("python/_tarry/version.py").read_text()
    (version,) = re.findall(r'^VERSION = "(.+)"$', source, re.MULTILINE)
    torch = metadata.version("torch").split("+")[0]
    return {
        "version": version,
        "dependencies": [f"torch=={torch}", "llvmlite>=0.50,<0.51", "numpy"],
    }
