"""Runs a module's cases on two ranks at once, so that a file of tests starts processes once."""

import datetime
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch.distributed as dist
from support import run_python


class Cases(dict):
    def add(self, function):
        self[function.__name__] = function
        return function

    def run(self, rank, after_each):
        """A rank that fails leaves the other waiting, so the first failure ends the run."""
        outcomes, folder = {}, Path(sys.argv[1])
        for name in sys.argv[2:] or self:
            try:
                self[name](rank)
                after_each()
                outcomes[name] = "passed"
            except BaseException:
                outcomes[name] = traceback.format_exc()
                raise
            finally:
                (folder / f"{rank}.json").write_text(json.dumps(outcomes))

    def run_in_a_process_group(self, rank):
        dist.init_process_group(timeout=datetime.timedelta(seconds=120))
        self.run(rank, dist.barrier)
        dist.destroy_process_group()


def together(*commands, **environment):
    """Run Python once for each command, with nobody to end one when another fails."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **environment}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, *c], env=environment, **pipes) for c in commands]
    try:
        return [(*process.communicate(timeout=300), process.returncode) for process in processes]
    finally:
        for process in processes:
            process.terminate()


def outcomes_of(script, folder, *names, **environment):
    run = run_python(script, str(folder), *names, **environment)
    files = [folder / f"{rank}.json" for rank in range(2)]
    return [json.loads(file.read_text()) if file.exists() else {} for file in files], run


def assert_passed(name, outcomes, run):
    for outcome in outcomes:
        if outcome.get(name) != "passed":
            pytest.fail(outcome.get(name) or f"It did not run:\n{run.stderr[-3000:]}", False)
