"""Installs Tarry beside each release of PyTorch, as a user would, and runs a quick suite there.

    releases.py [RELEASE ...]

The installers and the Pythons take turns. PyPI's builds are CUDA's, and take some 6 GB each while
they are tested.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RELEASES = {
    "2.11.0": ("3.12", "pip"),
    "2.12.1": ("3.13", "uv"),
    "2.13.0": ("3.12", "uv"),
    "2.14.1": ("3.11", "pip"),
    "2.15.0": ("3.11", "uv"),
    "2.16.0": ("3.13", "uv"),
}
QUICK = """
    capture/test_capture capture/test_capture_fidelity capture/test_capture_guards
    device/test_device device/test_errors device/test_import_breaks_nothing dynamo/test_dynamo
    export/test_export ops/test_stock_layers processes/test_distributed
"""
SUITE = [
    *(f"tests/python/{name}.py" for name in QUICK.split()),
    "tests/python/ops/test_ops.py::test_float32",
    "tests/python/stress/test_stress_cases.py::test_first_compiled_and_cached_runs_match_eager",
]


def run(*command: object) -> None:
    # Threads that spin would take the cores from the other workers.
    environment = {**os.environ, "OMP_WAIT_POLICY": "PASSIVE"}
    subprocess.run(list(map(str, command)), cwd=ROOT, env=environment, check=True)


def passes(release: str) -> bool:
    """An environment that fails is kept, to be looked into."""
    version, installer = RELEASES[release]
    folder = ROOT / "build" / "releases" / release
    python = folder / "bin" / "python"
    uv = ["uv", "pip", "install", "--quiet", "--python", python]
    try:
        run("uv", "venv", "--quiet", "--clear", "--seed", "--python", version, folder)
        run(*uv, f"torch=={release}", "expecttest", "pytest", "pytest-xdist", "transformers")
        run(*(uv if installer == "uv" else [python, "-m", "pip", "install", "--quiet"]), ROOT)
        run(python, "-c", f"import torch, tarry; assert torch.__version__.startswith({release!r})")
        run(python, "-m", "pytest", "-q", "--tb=short", "-n", "auto", "--dist", "loadfile", *SUITE)
    except subprocess.CalledProcessError as error:
        print(error, file=sys.stderr)
        return False
    shutil.rmtree(folder)
    return True


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(RELEASES):
        sys.exit(f"{', '.join(sorted(unknown))}: the releases are {', '.join(RELEASES)}")
    outcomes = {release: passes(release) for release in sys.argv[1:] or RELEASES}
    for release, passed in outcomes.items():
        version, installer = RELEASES[release]
        print(
            f"PyTorch {release}, Python {version}, {installer}:", "passed" if passed else "FAILED"
        )
    sys.exit(not all(outcomes.values()))


if __name__ == "__main__":
    main()
