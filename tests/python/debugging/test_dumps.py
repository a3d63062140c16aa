import re

import llvmlite.binding as llvm
import pytest
import torch
from support import line_of, run_python

import tarry

SCRIPT = """
import torch, tarry
x = torch.ones(3).to("xla")
@tarry.compile(name="double")
def f(x):
    return x.cummax(0).values * 2
for _ in range(2):
    y = f(x + 1)
print((y - 1).tolist())
"""


def test_text():
    def build(x):
        return torch.add(x, x.t(), alpha=2).max(1).indices

    x = torch.ones(2, 2).to("xla")
    unrelated = x.exp()[torch.tensor([0]).to("xla")]
    where = f"location=test_dumps.py:{line_of(build) + 1}"
    assert tarry.dump([build(x), x]) == (
        "IR {\n"
        "  %0 = f32[2,2]{1,0} xla::device_data(), device=xla:0, ROOT=1\n"
        "  %1 = f32[2,2]{0,1} aten::as_strided(%0), stride=(1, 2), offset=0\n"
        f"  %2 = f32[2,2]{{1,0}} aten::add(%0, %1), alpha=2, {where}\n"
        f"  %3 = (f32[2]{{0}}, s64[2]{{0}}) aten::max(%2), dim=1, keepdim=False, {where}, ROOT=0\n"
        "}\n"
    )
    assert "aten::index" in tarry.dump(unrelated)


def test_an_update_of_a_view_shows_in_its_base():
    x = torch.ones(4).to("xla")
    x[1:3].neg_()
    ops = re.findall(r"(\w+::\w+)\(", tarry.dump(x))
    assert ops == ["xla::device_data", "aten::as_strided", "aten::neg_", "aten::as_strided_scatter"]


def test_dot_labels_choices_and_keeps_file_names_as_text():
    scope = {"x": torch.ones(2, 2).to("xla")}
    exec(compile("y = x.sort().indices * x", 'a"] -> b\\\n&.py', "exec"), scope)
    dot = tarry.dump(scope["y"], "dot")
    assert dot.startswith("digraph G {\n")
    assert 'node1 -> node2 [label="i=0,o=1"]' in dot
    assert "node0 -> node1\n" in dot
    statement = r'  node\d+( -> node\d+)?( \[label="([^"\\]|\\.)*"\])?'
    assert all(re.fullmatch(statement, line) for line in dot.splitlines()[1:-1])


def test_llvm_is_a_valid_module():
    x = torch.ones(8, 8).to("xla")
    text = tarry.dump((x @ x).exp().sum(1), "llvm")
    assert "; matmul\n; fused(exp, reduce_sum): @kernel0" in text
    llvm.parse_assembly(text).verify()


def test_steps_show_their_allocations_and_what_is_fused():
    x, q, k, w = (torch.ones(256, 256).to("xla") for _ in range(4))
    text = tarry.dump([x @ q, x @ k, (w @ w).relu()], "steps")
    assert "$0: 262144 bytes, input" in text
    assert re.search(r"  horizontal fusion\n(    \$\d = matmul \(\$\d, \$\d\)\n){2}", text)
    assert re.search(r"  (\$\d) = matmul .*\n    epilogue: \1 = kernel 0 \[256, 256\] \(\1\)", text)


@pytest.mark.parametrize("format", ["text", "dot", "steps", "llvm"])
def test_a_dump_runs_and_changes_nothing(format):
    x = torch.ones(3).to("xla")
    y = x.add_(1).sort().values
    first, second = ([y, x, torch.empty(2, device="xla")] for _ in range(2))
    before = tarry.metrics.report()
    assert tarry.dump(first, format) == tarry.dump(second, format)
    assert tarry.metrics.report() == before
    assert y.tolist() == x.tolist() == [2, 2, 2]


def test_bad_arguments_are_named():
    with pytest.raises(
        ValueError, match="'json', but must be one of: text, dot, hlo, stablehlo, steps, llvm"
    ):
        tarry.dump([], "json")
    with pytest.raises(ValueError, match="on cpu"):
        tarry.dump(torch.ones(1))
    with pytest.raises(TypeError, match="int"):
        tarry.dump([1])


@pytest.mark.parametrize("format,start", [("", "IR {"), ("dot", "digraph G {"), ("llvm", "; ")])
def test_every_graph_that_runs_is_logged(tmp_path, format, start):
    settings = {"XLA_SAVE_TENSORS_FILE": tmp_path / "log", "XLA_SAVE_TENSORS_FMT": format}
    run_python("-c", SCRIPT, may_fork=False, **settings)
    record = (
        r"\[ScheduleSyncTensorsGraph\]\n(?:Graph Name: (\w+)\n)?TensorsGraphInfo:\n"
        r"  <module> \(<string>:\d\)\n\nRoot Hashes: \(\w+\)\n\n## BEGIN_GRAPH\n"
        rf"{re.escape(start)}.*?\n\nGraph Hash: (\w+)\n\n## END_GRAPH\n\n"
    )
    names, hashes = zip(
        *re.findall(record, (tmp_path / "log.0").read_text(), re.DOTALL), strict=True
    )
    assert names == ("double_clear_pending", "double") * 2 + ("",)
    assert hashes[:2] == hashes[2:4] and len(set(hashes)) == 3


def test_an_unwritable_path_warns_once_and_stops_nothing(tmp_path):
    run = run_python(
        "-W", "error::UserWarning", "-c", SCRIPT, XLA_SAVE_TENSORS_FILE=str(tmp_path / "no" / "log")
    )
    assert (run.returncode, run.stdout) == (0, "[3.0, 3.0, 3.0]\n")
    assert run.stderr.count("cannot write to") == 1


@pytest.mark.parametrize(
    "name,allowed",
    [
        ("XLA_SAVE_TENSORS_FMT", "text, dot, hlo, stablehlo, steps, llvm"),
        ("PT_XLA_DEBUG", "1, true, 0, false"),
        ("PT_XLA_DEBUG_LEVEL", "0, 1, 2"),
    ],
)
def test_a_misspelt_variable_names_the_allowed_values(name, allowed):
    error = run_python("-c", "import tarry", **{name: "txet"}).stderr
    assert f"{name} is 'txet'" in error and allowed in error


def test_level_one_explains_compilations_and_metrics_are_logged_each_step(tmp_path):
    files = {"PT_XLA_DEBUG_FILE": tmp_path / "debug", "XLA_METRICS_FILE": tmp_path / "metrics"}
    run = run_python("-c", SCRIPT, PT_XLA_DEBUG_LEVEL="1", **{k: str(v) for k, v in files.items()})
    assert run.stderr == ""
    debug, metrics = (file.read_text() for file in files.values())
    assert re.findall(r"Compilation Cause\nCompilation Analysis:   (.*)", debug) == [
        "torch_xla.compile clear the pending graph prior calling the target function",
        "torch_xla.compile",
        "most likely user code trying to access tensor value before torch_xla.sync",
    ]
    # Each takes a tensor and a number.
    assert re.findall(r"Compilation Analysis:   Number of Graph Inputs: (.*)", debug) == ["2"] * 3
    assert "Post Compilation Analysis: Graph input size: 0.000000 GB\n" in debug
    assert "Execution Analysis" not in debug and "pt-xla-profiler" not in debug
    assert re.findall(r"\[MetricsData; step=(\d)\]\nMetric: ", metrics) == ["0", "1"]


def test_full_debugging_adds_executions_and_advice():
    loop = "for n in range(1, 14): torch.ones(n, device='xla').cpu(); tarry.sync()"
    run = run_python("-c", SCRIPT + loop, PT_XLA_DEBUG="1")
    assert run.stderr.count("Execution Analysis: Execution Cause") == 5 + 13
    assert "keeps recompiling" not in run.stderr
    for advice in (
        "CompileTime too frequent: 16 counts during 15 steps",
        "Op(s) not lowered: aten::_cummax_helper",
        "Unlowered Op usage summary",
    ):
        assert f"pt-xla-profiler: {advice}" in run.stdout
