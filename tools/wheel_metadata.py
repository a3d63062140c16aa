"""The package's version, and what it requires of PyTorch as it is built and installed."""

import os
import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_torch = runpy.run_path(str(Path(__file__).with_name("installed_torch.py")))


def get_requires_for_dynamic_metadata(settings: Mapping[str, Any]) -> list[str]:
    return [] if _torch["in_target"]() else [f"torch=={_torch['DEFAULT']}"]


def _requirement() -> str:
    """Installers keep the wheels that they build, and offer them to other environments.

    One that named its release could then replace another. Its import refuses a wrong one instead.
    """
    if _torch["in_target"]() and "TARRY_PIN_TORCH" not in os.environ:
        return f"torch>={_torch['OLDEST']}"
    return f"torch=={_torch['to_build_for']().release}"


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    source = Path("python/_tarry/version.py").read_text()
    (version,) = re.findall(r'^VERSION = "(.+)"$', source, re.MULTILINE)
    return {"version": version, "dependencies": [_requirement(), "llvmlite>=0.50,<0.51", "numpy"]}
