"""Run clang-tidy on every source file that the given build folders compile."""

import argparse
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def flags_by_file(folders: list[Path]) -> dict[Path, list[str]]:
    """Keep the include paths and definitions, since clang cannot use GCC's precompiled header."""
    found: dict[Path, list[str]] = {}
    for folder in folders:
        for entry in json.loads((folder / "compile_commands.json").read_text()):
            file = Path(entry["file"])
            is_ours = any(file.is_relative_to(ROOT / part) for part in ("src", "tests", "examples"))
            if not is_ours and file.parent.name != "Unity":
                continue
            words = shlex.split(entry["command"])
            flags = [
                word
                for before, word in zip(["", *words], words, strict=False)
                if word.startswith(("-I", "-D", "-std", "-isystem")) or before == "-isystem"
            ]
            found.setdefault(file, flags)
    return found


def passes(file: Path, flags: list[str]) -> bool:
    command = ["clang-tidy", "--quiet", str(file), "--", *flags]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode != 0:
        print(run.stdout or run.stderr, flush=True)
    return run.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    found = flags_by_file(args.folders)
    # Those that join many files take longest, so they go first.
    files = dict(sorted(found.items(), key=lambda entry: entry[0].parent.name != "Unity"))
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(passes, files, files.values()))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
