"""Runs Python programs in forks of a process that has imported PyTorch, which saves seconds each.

`run` is the client. Run as a script, this file is the server, which takes a request a line.
"""

import functools
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

# Python, PyTorch and their libraries read other variables as they start.
READ_LATER = ("TARRY_", "_TARRY_", "XLA_", "PT_XLA_", "PJRT_", "CPU_NUM_", "PYTEST_CURRENT_TEST")
_lock = threading.Lock()


def _read_early(environment):
    return {name: value for name, value in environment.items() if not name.startswith(READ_LATER)}


@functools.cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, __file__], **pipes), _read_early(os.environ)


def can_run(arguments, environment):
    has_no_options = arguments[0] in ("-c", "-m") or not arguments[0].startswith("-")
    return has_no_options and _read_early(environment) == _server()[1]


def run(arguments, cwd, environment, given, timeout):
    server, _ = _server()
    with _lock, tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("stdin", "stdout", "stderr")]
        for stream, text in zip(streams, (given or "", "", ""), strict=True):
            stream.write_text(text)
        request = [arguments, str(cwd), environment, [*map(str, streams)], timeout]
        print(json.dumps(request), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        return subprocess.CompletedProcess(arguments, status, *map(Path.read_text, streams[1:]))


def _serve():
    """Returns only in a fork, with its request."""
    for line in sys.stdin:
        *request, timeout = json.loads(line)
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            return request
        signal.signal(signal.SIGALRM, lambda *_, child=child: os.kill(child, signal.SIGKILL))
        signal.alarm(timeout)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        signal.alarm(0)
        print(status, flush=True)
    sys.exit()


def _become(arguments, cwd, environment, streams):
    for number, path in enumerate(streams):
        os.dup2(opened := os.open(path, os.O_RDWR | os.O_APPEND), number)
        os.close(opened)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    first, *rest = arguments
    if first == "-m":
        sys.argv[:], sys.path[0] = rest, cwd
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv[:], sys.path[0] = [first, *rest[1:]], ""
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        main.__file__ = os.path.abspath(first)
        sys.argv[:], sys.path[0] = arguments, os.path.dirname(main.__file__)
        exec(compile(Path(first).read_text(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    import torch  # noqa: F401

    _become(*_serve())
