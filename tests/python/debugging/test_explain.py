import itertools
import re
import time
import warnings
from html.parser import HTMLParser

import advice as advised
import pytest
import torch
from support import executions, line_of, run_python

import tarry
from _tarry.native import C

pytestmark = pytest.mark.usefixtures("empty_caches")


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype).to("xla")


def section(report, title):
    (text,) = (part for part in str(report).split("\n\n") if part.startswith(title))
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()[2:]]


def test_graphs_syncs_and_unlowered_ops_are_counted_by_line(jit):
    def step(x):
        y = x.cummax(0).values
        return (y * 2).sum().item()

    with tarry.explain() as report:
        for _ in range(3):
            step(ones(1000))
        pending = ones(2) + 1
    assert executions() == 3
    pending.cpu()

    first, second = (f"test_explain.py:{line_of(step) + n}" for n in (1, 2))
    assert str(report).startswith(
        "1 graph, 3 runs, 0 recompiles, 3 forced syncs, 3 unlowered calls"
    )
    ((_, _, ops, runs, _, _, memory, _, place),) = section(report, "Graphs")
    assert (ops, runs, place) == ("3", "3", second)
    assert 15 < float(memory.removesuffix(" KB")) < 24
    assert section(report, "Forced syncs")[0][:2] == ["3", second]
    assert section(report, "Ops without") == [["3", first, "aten::_cummax_helper"]]
    slowest = ["aten::_cummax_helper", "[1000] [1000] [1000]", first]
    assert slowest in [row[-3:] for row in section(report, "Slowest")]


@pytest.mark.parametrize(
    "change,what",
    [
        ({"x": lambda: ones(5, 3)}, "operand 0 has shape [5, 3], not [4, 3]"),
        ({"x": lambda: ones(4, 3, dtype=torch.float64)}, "operand 0 has dtype f64, not f32"),
        ({"x": lambda: ones(3, 4).t()}, "operand 0 has strides [1, 4], not [3, 1]"),
        ({"x": lambda: ones(5, 3)[1:]}, "operand 0 is a view of a storage of 60 bytes, not 48"),
        ({"op": torch.cos}, "the op is aten::cos, not aten::sin"),
        ({"op": lambda x: x.sum(1)}, "the op is aten::sum, not aten::sin"),
    ],
)
def test_a_recompile_names_the_op_the_difference_and_the_line(change, what):
    def step(x=lambda: ones(4, 3), op=torch.sin):
        same = ones(2) + 1
        return same.sum() + op(x()).sum()

    with tarry.explain() as report:
        for options in ({}, change):
            step(**options).item()
    ((graph, nearest, line, op, difference),) = section(report, "Recompiles")
    assert graph == ("#1" if "has shape" in what else "#2")
    assert (nearest, op.split()[0], difference) == ("#1", "2", what)
    assert line == f"test_explain.py:{line_of(step) + 2}" or "sum" in what


def test_settings_and_stray_references_are_explained():
    x = ones(4)
    with tarry.explain() as report:
        for exponent, keep in ((2, False), (3, False), (3, True)):
            kept = [x**exponent]
            result = kept[0] + 1
            kept *= keep
            result.cpu()
    assert [row[-1] for row in section(report, "Recompiles")] == [
        "it has exponent=3, not exponent=2",
        "its result is still referenced, and was not before",
    ]


def test_the_nearest_graph_is_chosen_and_unrelated_ones_are_no_recompiles():
    def a(n):
        return ones(n).sin().cos().cpu()

    def b(n):
        return ones(n).exp().sum().neg().item()

    with tarry.explain() as report:
        a(3), b(3), a(4), b(4)
    assert [row[:2] for row in section(report, "Recompiles")] == [["#1", "#1"], ["#2", "#2"]]
    assert [row[1] for row in section(report, "Graphs")] == ["2 sizes"] * 2


def test_recompiles_that_cost_little_of_the_time_get_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for size in range(5, 17):
            assert ones(size).sum().item() == size
            time.sleep(0.05)


def advice(report):
    return str(report).partition("\n\n")[0].splitlines()[3:]


def test_a_report_opens_with_the_time_and_what_would_save_it():
    def step(x):
        for _ in range(40):
            x = x.sin() + 1
        return x.sum().item()

    for size in (8, 300):
        step(ones(size))
    with tarry.explain() as padded:
        for size in range(20, 60):
            step(ones(size))
    with tarry.explain() as captured:
        for _ in range(40):
            step(ones(8))
    assert re.match(
        r"Time: Python .*, planning .*, compiling .*, running", str(padded).splitlines()[1]
    )
    assert re.search(r"Pad the inputs .* had 40 sizes\. Saves up to .* ms", "".join(advice(padded)))
    assert "tarry.capture" in "".join(advice(captured))
    assert len(section(padded, "Graphs")) == len(section(padded, "Recompiles")) == 1


@pytest.mark.parametrize("words", advised.PROGRAMS)
def test_following_advice_removes_what_it_was_given_for(words, monkeypatch):
    """bench/advice.py times the same programs."""
    C.set_jit_mode(C.JitMode.auto)
    monkeypatch.setattr("tarry._debug.advice.LEAST_SHARE", 0)
    monkeypatch.setattr("tarry._debug.advice.MOST_ADVICE", 9)
    given = []
    for follows in (False, True):
        work = advised.PROGRAMS[words](follows)
        work()
        with tarry.explain() as report:
            work()
        given.append(
            [each.seconds for each in report._costs.advice() if each.text.startswith(words)]
        )
    assert len(given[0]) == 1 and given[1] == []


def test_a_backward_kernel_has_its_forward_line_and_its_shapes():
    x, first, second = (
        torch.ones(shape, device="xla", requires_grad=True)
        for shape in ((300, 400), (400, 500), (500, 600))
    )

    def loss():
        y = x @ first
        return (y @ second).sum()

    with tarry.explain() as report:
        value = loss()
        tarry.sync()
        value.backward()
        tarry.sync()
    rows = [row[-2:] for row in section(report, "Slowest")]
    lines = [f"backward of test_explain.py:{line_of(loss) + n}" for n in (1, 2)]
    assert ["[400,300] [300,500]", lines[0]] in rows and ["[500,300] [300,600]", lines[1]] in rows


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}])
@pytest.mark.parametrize("ordinary", [False, True])
def test_generating_gets_a_short_report_that_names_the_users_line(options, ordinary):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = (
        GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=99)).eval().to("xla")
    )

    def generate(length=5):
        return model.generate(
            ones(1, length).long(), max_new_tokens=12, disable_compile=ordinary, **options
        )

    generate(18)
    with tarry.explain() as report:
        generate()
    assert (
        len(str(report).splitlines()) < (80 if "num_beams" in options else 60)
        and len(advice(report)) <= 3
    )
    assert not re.search("Pad the|Wrap the|static cache", "".join(advice(report)))
    assert ("`disable_compile` is set" in str(report)) == ordinary
    assert re.search(rf"transformers/\S+ from test_explain.py:{line_of(generate) + 1}", str(report))
    assert "num_beams" in options or "strides" not in str(report)


def test_a_loop_that_keeps_recompiling_gets_one_warning():
    def step(size):
        first = ones(size).sum().item()
        return (ones(size) * first).cpu()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in [2, 3, 4] * 20:
            step(size)
        assert not caught
        # Until planning has outweighed the warm-up, however slow that was.
        for size in itertools.takewhile(lambda _: not caught, range(5, 20_000)):
            step(size)
        for size in range(20_000, 20_020):
            step(size)
    (warning,) = caught
    assert warning.filename == __file__ and warning.lineno - line_of(step) in (1, 2)
    assert re.search(rf"py:{warning.lineno} \(aten::\w+: operand 0 has shape", str(warning.message))


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_keeps_names_as_text():
    name = '<script src="x">alert(1)<'
    f = tarry.compile(
        eval(compile("lambda x: x.cummax(0).values + 1", "<img src=x>.py", "eval")), name=name
    )
    with tarry.explain() as report:
        f(ones(2)), f(ones(3))
    page = Tags(report.html())
    assert {"svg", "table", "details"} <= page.tags
    assert not page.tags & {"script", "img", "link"} and not page.attributes & {"src", "href"}
    assert name in page.text and "<img src=x>.py:1" in page.text
    assert "shape [3], not [2]" in page.text


def test_an_empty_report():
    with tarry.explain() as report:
        pass
    assert "Graphs: none" in str(report)
    assert "0 graphs" in report.html()


def test_the_command_passes_arguments_and_reports_even_on_failure(tmp_path):
    (tmp_path / "helper.py").write_text("SIZES = (2, 3)")
    (tmp_path / "job.py").write_text(
        "import sys, torch, helper\n"
        "for size in helper.SIZES:\n"
        "    torch.ones(size, device='xla').sum().item()\n"
        "print(sys.argv[1:])\n"
        "sys.exit(3)\n"
    )
    page = tmp_path / "report.html"
    run = run_python("-m", "tarry", "explain", "--html", page, tmp_path / "job.py", "--fast", "1")
    assert run.returncode == 3
    assert "['--fast', '1']" in run.stdout
    assert re.search(r"#1 +#1 +job.py:3 ", run.stdout)
    assert "job.py:3" in page.read_text()
    assert (
        "there is no file nothing.py" in run_python("-m", "tarry", "explain", "nothing.py").stderr
    )


def test_programs_and_kernels_appear_in_the_profiler():
    f = tarry.compile(lambda x: (x @ x).exp(), name="f")
    x = ones(4, 4)
    with torch.profiler.profile() as profile:
        f(x)
    parents = {e.name: e.cpu_parent and e.cpu_parent.name for e in profile.events()}
    assert (
        parents["tarry::kernel matmul"] == parents["tarry::kernel fused(exp)"] == "tarry::program f"
    )
    assert "tarry::compile" in parents


def test_the_walkthrough_of_the_manual():
    script = "../../examples/recompile.py"
    slow, refused = run_python("-m", "tarry", "explain", script), run_python(script, "--limit")
    fixed = run_python("-m", "tarry", "explain", script, "--pad", "--limit")
    loss, _, summary = slow.stdout.splitlines()[:3]
    assert summary.startswith("10 graphs, 12 runs, 9 recompiles")
    assert "This call differs: operand 1 has shape [144], not [512]." in refused.stderr
    assert fixed.stdout.startswith(f"{loss}\n\n1 graph, 12 runs, 0 recompiles")
