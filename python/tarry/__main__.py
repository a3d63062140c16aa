"""``python -m tarry run``, ``explain``, ``compile`` and ``info``"""

import argparse
import importlib
import os
import runpy
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import _tarry
import tarry
from tarry._debug.info import info


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tarry")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print the versions, hardware and settings, for a bug report")
    run = commands.add_parser(
        "run", help="run a program as if it, and each of its child processes, imported tarry"
    )
    explain = commands.add_parser(
        "explain", help="run a program, and say where its time went and what would save some"
    )
    explain.add_argument(
        "--html", metavar="FILE", type=Path, help="also write the report as a page"
    )
    for command in (run, explain):
        command.add_argument(
            "-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments"
        )
        command.add_argument(
            "script",
            nargs=argparse.REMAINDER,
            help="a file or an installed Python command, and its arguments",
        )
    compile = commands.add_parser(
        "compile", help="compile a bundle to one file, which runs without Python"
    )
    compile.add_argument("bundle", help="a folder that `save` wrote")
    compile.add_argument("-o", "--output", metavar="FILE", required=True)
    compile.add_argument(
        "--target",
        action="extend",
        nargs="+",
        help="processors, such as x86-64-v3 aarch64+i8mm, of which the loader picks the best; "
        "by default, this one",
    )
    compile.add_argument(
        "--import",
        dest="modules",
        metavar="MODULE",
        action="append",
        default=[],
        help="a module that defines the bundle's custom ops",
    )
    options = parser.parse_args()
    if options.command == "info":
        print(info())
    elif options.command == "compile":
        _compile(options)
    elif options.command == "run":
        program = _program(run, options)
        _pass_on_to_children()
        program()
    else:
        _explain(explain, options)


def _compile(options: argparse.Namespace) -> None:
    try:
        for module in options.modules:
            importlib.import_module(module)
        tarry.load(options.bundle).compile(options.output, options.target or "native")
    except (ModuleNotFoundError, NotImplementedError, OSError, ValueError) as error:
        sys.exit(f"python -m tarry compile: {error}")


def _program(command: argparse.ArgumentParser, options: argparse.Namespace) -> Callable[[], object]:
    """Set `sys.argv` and `sys.path` as Python would for it, and return what runs it."""
    # A `--` ends the module's arguments for argparse, which gives the rest to the script.
    sys.argv = [*(options.module or []), *options.script]
    if not sys.argv:
        command.error("give a script, or -m and a module")
    name = sys.argv[0]
    if options.module:
        return lambda: runpy.run_module(name, run_name="__main__", alter_sys=True)
    script = name if os.path.isfile(name) else shutil.which(name)
    if script is None:
        command.error(f"there is no file {name}")
    if script != name and not _is_python(Path(script)):
        command.error(f"{script} is not a Python program")
    sys.argv[0], sys.path[0] = script, str(Path(script).resolve().parent)
    return lambda: runpy.run_path(script, run_name="__main__")


def _is_python(command: Path) -> bool:
    """An installed command starts with its interpreter's path, on the second line if it is long."""
    with command.open("rb") as file:
        start = file.readline(4096) + file.readline(4096)
    return start.startswith(b"#!") and b"python" in start


def _pass_on_to_children() -> None:
    folders = [str(Path(_tarry.__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def _explain(command: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    program = _program(command, options)
    # Found out now, and not after the run. The script may also change the directory.
    page = options.html and options.html.absolute()
    if page and (page.is_dir() or not page.parent.is_dir() or not os.access(page.parent, os.W_OK)):
        command.error(f"cannot write {options.html}")
    if page and page.exists() and not options.module and page.samefile(sys.argv[0]):
        command.error("--html would overwrite the script")

    with tarry.explain() as report:
        try:
            program()
        finally:
            print(f"\n{report}", end="")
            if page:
                page.write_text(report.html(), encoding="utf-8", errors="backslashreplace")


if __name__ == "__main__":
    main()
