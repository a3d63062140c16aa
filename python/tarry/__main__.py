"""``python -m tarry explain script.py [args]`` and ``python -m tarry info``"""

import argparse
import os
import runpy
import sys
from pathlib import Path

import tarry
from tarry._debug.info import info


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tarry")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print the versions, hardware and settings, for a bug report")
    command = commands.add_parser(
        "explain", help="run a script, and say where its time went and what would save some"
    )
    command.add_argument(
        "--html", metavar="FILE", type=Path, help="also write the report as a page"
    )
    command.add_argument("script", type=Path)
    command.add_argument("args", nargs=argparse.REMAINDER, help="the script's own arguments")
    options = parser.parse_args()
    if options.command == "info":
        print(info())
    else:
        _explain(command, options)


def _explain(command: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if not options.script.is_file():
        command.error(f"there is no file {options.script}")
    # Found out now, and not after the run. The script may also change the directory.
    page = options.html and options.html.absolute()
    if page and (page.is_dir() or not page.parent.is_dir() or not os.access(page.parent, os.W_OK)):
        command.error(f"cannot write {options.html}")
    if page and page.exists() and page.samefile(options.script):
        command.error("--html would overwrite the script")

    sys.argv = [str(options.script), *options.args]
    sys.path[0] = str(options.script.resolve().parent)
    with tarry.explain() as report:
        try:
            runpy.run_path(str(options.script), run_name="__main__")
        finally:
            print(f"\n{report}", end="")
            if page:
                page.write_text(report.html(), encoding="utf-8", errors="backslashreplace")


if __name__ == "__main__":
    main()
