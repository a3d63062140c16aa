"""Other libraries, after `import tarry` alone."""

import json
import sys
import time
import types
import warnings

import pytest
import torch
from support import assert_same, count, run_python

import tarry
from tarry._integrations import fitting

TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
FLOATS, HALVES = "xla torch.float32", "xla torch.bfloat16"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    "case,ran",
    [
        ("trainer", FLOATS),
        slow("trainer bf16=True", HALVES),
        slow("trainer use_cpu=True", "cpu torch.float32"),
        slow("trainer torch_compile_backend='tarry'", FLOATS),
        slow("trainer lora=True", FLOATS),
        slow("trainer sft=True lora=True", FLOATS),
        slow("torchrun trainer", FLOATS),
        slow("accelerate", FLOATS),
        slow("accelerate mixed_precision='bf16'", HALVES),
        slow("lightning", FLOATS),
        slow("lightning precision='bf16-mixed'", HALVES),
        slow("lightning devices=2", FLOATS),
        slow("fabric", FLOATS),
        slow("fabric devices=2 strategy='ddp_fork'", FLOATS),
    ],
)
def test_training_reaches_eagers_losses(case, ran, tmp_path):
    def train(case, **environment):
        launcher = TORCHRUN.split() if case.startswith("torchrun") else []
        arguments = [
            "frameworks.py",
            file := tmp_path / "result",
            *case.removeprefix("torchrun").split(),
        ]
        run = run_python(*launcher, *arguments, GLOO_SOCKET_IFNAME="lo", **environment)
        assert run.returncode == 0 and "does not fit" not in run.stderr, run.stderr[-3000:]
        return json.loads(file.read_text())

    ours = train(case)
    eagers = train(case.partition(" torch_compile")[0], WITHOUT_TARRY="1")
    assert ours["ran"] == [ran] and len(ours["losses"]) > 1
    assert ours["losses"] == pytest.approx(eagers["losses"], rel=2e-2 if ran == HALVES else 1e-4)


def test_an_integration_loads_only_with_its_library():
    libraries = {"IPython", "accelerate", "lightning", "transformers"}
    script = f"import sys, tarry; print({libraries} & set(sys.modules))"
    assert run_python("-c", script).stdout == "set()\n"


def test_an_integration_that_no_longer_fits_warns_once_and_changes_nothing(monkeypatch):
    library = types.ModuleType("changed_library")
    library.first = lambda: 1
    monkeypatch.setitem(sys.modules, library.__name__, library)

    def changes(module):
        yield fitting.amended(module, "first", lambda result: result + 1)
        yield fitting.amended(module, "gone", lambda result: result)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            fitting.integrate(library.__name__, changes)
    (warning,) = caught
    assert "changed_library" in str(warning.message) and library.first() == 1


@pytest.mark.patches("default_backend_takes_the_device")
def test_the_default_backend_of_torch_compile():
    x = torch.randn(5)
    assert_same(torch.compile(lambda x: x.sin() * 2)(x.to("xla")), x.sin() * 2)
    assert count("ExecuteComputation") == 1


def test_events_time_the_work_between_them():
    start, end = (torch.Event("xla", enable_timing=True) for _ in range(2))
    start.record()
    pending = torch.ones(3, device="xla") + 1
    time.sleep(0.02)
    end.record()
    assert "aten::add" not in tarry.dump(pending)
    assert start.elapsed_time(end) >= 20


CELLS = [
    "import torch, tarry; x = torch.ones(3).to('xla')",
    "y = x[torch.tensor([2]).to('xla') * 2]",
    "x += 1",
    "with tarry.explain() as report: print(x.tolist())",
    "report",
]


def test_an_error_belongs_to_its_own_cell():
    script = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
print([shell.run_cell(cell).success for cell in {CELLS}])
"""
    printed = run_python("-c", script).stdout
    assert "index 4 is out of bounds" in printed and "[2.0, 2.0, 2.0]" in printed
    assert printed.endswith("[True, False, True, True, True]\n")


@pytest.mark.sweep
def test_a_notebook_shows_the_error_in_its_cell_and_a_report_as_its_page():
    import nbclient
    from nbformat import v4

    notebook = v4.new_notebook(cells=[v4.new_code_cell(cell) for cell in CELLS])
    nbclient.NotebookClient(notebook, allow_errors=True).execute()
    failed = [any(each.output_type == "error" for each in cell.outputs) for cell in notebook.cells]
    assert failed == [False, True, False, False, False]
    assert "<iframe" in notebook.cells[-1].outputs[0].data["text/html"]
