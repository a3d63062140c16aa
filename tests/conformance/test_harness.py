"""The conformance run rejects planted faults, whatever exception their case has.

These run in a process of their own, since importing PyTorch's test library changes its settings.
"""

import subprocess
from types import SimpleNamespace

import checks
import pytest
import run
import torch
from exceptions import Refusal, Rounding
from worker import outcome

ROUNDING = Rounding("planted")
REFUSAL = Refusal(NotImplementedError, "Refused")
# Float32 loses the 1 on the way, so that eager's sum has an error of 1.
CANCELLING = torch.tensor([2.0**24, 1, -(2.0**24)])


def entry_of(op, inputs, **fields):
    samples = [SimpleNamespace(input=x, args=(), kwargs={}) for x in inputs]
    return SimpleNamespace(
        name="planted",
        op=op,
        decorators=(),
        supported_dtypes=lambda device: {torch.float32},
        sample_inputs=lambda *args, **options: samples,
        **fields,
    )


def status_of(op, inputs=(CANCELLING,), exception=None):
    return outcome("float32", entry_of(op, inputs), exception)["status"]


def total(x):
    return x[0] + x[1] + x[2]


def on_the_device(fault, op=total):
    return lambda x: fault(op(x)) if x.device.type == "xla" else op(x)


def raising(error):
    def fault(_):
        raise error

    return fault


FAULTS = {
    "wrong number": lambda y: y + 10,
    "NaN": lambda y: y * torch.nan,
    "infinity": lambda y: y + torch.inf,
    "shape": lambda y: y[None],
    "dtype": lambda y: y.double(),
    "no result": lambda y: [],
    "exception": raising(RuntimeError("Refused")),
    "other refusal": raising(NotImplementedError("Not refused")),
}


@pytest.mark.parametrize("exception", [None, ROUNDING, REFUSAL])
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_no_exception_excuses_a_fault(fault, exception):
    assert status_of(total, exception=exception) == "passed"
    assert status_of(on_the_device(fault), exception=exception) == "failed"


@pytest.mark.parametrize(
    "difference,its_exception",
    [(lambda y: y + 3, ROUNDING), (raising(NotImplementedError("Refused")), REFUSAL)],
)
def test_an_exception_excuses_its_own_difference(difference, its_exception):
    for exception in (None, ROUNDING, REFUSAL):
        status = status_of(on_the_device(difference), exception=exception)
        assert status == ("excused" if exception is its_exception else "failed")


def test_a_refused_sample_excuses_no_other():
    def fault(y):
        return y + 10 if y.dim() else raising(NotImplementedError("Refused"))(y)

    inputs = [CANCELLING, torch.ones(3, 2)]
    assert status_of(on_the_device(fault), inputs, REFUSAL) == "failed"


def test_a_random_sample_hides_no_other():
    def op(x):
        return torch.rand_like(x) if x.dim() == 1 else x * 2

    inputs = [torch.ones(3), torch.ones(3, 2)]
    assert status_of(op, inputs) == "passed"
    assert status_of(on_the_device(lambda y: y + 1, op), inputs[:1]) == "passed"
    assert status_of(on_the_device(lambda y: y + 1, op), inputs) == "failed"
    assert status_of(on_the_device(FAULTS["NaN"], op), inputs[:1]) == "failed"


def test_a_case_that_compares_nothing_does_not_pass():
    refused = SimpleNamespace(kwargs={"lr": -1})
    optimizer = entry_of(
        None,
        [],
        optim_cls=torch.optim.SGD,
        only_supports_sparse_grads=False,
        supported_impls=(),
        optim_inputs_func=lambda **options: [refused],
    )
    harmless = entry_of(total, [], error_inputs_func=True, error_inputs=lambda device: [])
    no_gradient = entry_of(
        total,
        [CANCELLING],
        supports_autograd=True,
        supported_backward_dtypes=lambda device: {checks.F32},
    )
    cases = {
        "optimizer": optimizer,
        "errors": harmless,
        "gradient": no_gradient,
        "float32": entry_of(total, []),
    }
    outcomes = {("native", check, ""): outcome(check, cases[check], None) for check in cases}
    assert {each["status"] for each in outcomes.values()} == {"not applicable"}
    assert run.failures(outcomes) and run.failures({})


CRASHING_WORKER = """
import json, os, sys
for check, name in json.load(sys.stdin):
    if name == "to_sparse":
        os._exit(139)
    print("@" + json.dumps([check, name, {"status": "passed"}]), flush=True)
os._exit(134 * (name == "last"))
"""


@pytest.mark.parametrize("names", ["add to_sparse mul", "add last"])
def test_a_crash_fails_its_case(names, tmp_path):
    (script := tmp_path / "worker.py").write_text(CRASHING_WORKER)
    cases = [("float32", name) for name in names.split()]
    outcomes = run.run_cases("native", cases, script)
    assert len(outcomes) == len(cases)
    [failure] = run.failures(outcomes)
    assert failure.startswith(f"native float32 {cases[1][1]}: The process ended")


def test_the_seed_follows_the_commit(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    seeds = [run.seed_of_commit(tmp_path)]
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-C", tmp_path]
    subprocess.run([*git, "init", "-q"], check=True)
    for _ in range(2):
        subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Change"], check=True)
        seeds.append(run.seed_of_commit(tmp_path))
    assert seeds[0] == 0 and len(set(seeds)) == 3
    assert run.seed_of_commit(tmp_path) == seeds[-1]
