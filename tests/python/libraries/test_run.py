"""The device from outside: `python -m tarry run`, pipelines and sentence-transformers."""

import os

import pytest
import torch
import transformers as hf
from language_models import small_model
from support import assert_same, replays, run_python

import tarry

PROGRAM = """
import multiprocessing, subprocess, sys
import torch

def device():
    return torch.ones(1, device="xla").add(1).device.type

if __name__ == "__main__":
    print(sys.argv[1:], device())
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(device))
    without_torch = "import sys; print('tarry' in sys.modules, sys.was_customized)"
    subprocess.run([sys.executable, "-c", without_torch])
    sys.exit(3)
"""


@pytest.mark.parametrize(
    "form", [["program.py"], pytest.param(["-m", "program"], marks=pytest.mark.sweep)]
)
def test_a_program_and_its_children_get_the_device(form, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.was_customized = True")
    run = run_python(
        "-m",
        "tarry",
        "run",
        *form,
        "-m",
        "a b",
        "--",
        "--help",
        cwd=tmp_path,
        PYTHONPATH=tmp_path,
        may_fork=False,
    )
    assert run.stdout == "['-m', 'a b', '--', '--help'] xla\nxla\nFalse True\n", run.stderr
    assert run.returncode == 3


def test_an_installed_command(tmp_path):
    (command := tmp_path / "greet").write_text(
        "#!/usr/bin/env python\nimport sys; print(sys.argv[1:], __name__)"
    )
    command.chmod(0o755)
    run = run_python("-m", "tarry", "run", "greet", "you", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert run.stdout == "['you'] __main__\n", run.stderr


@pytest.mark.parametrize(
    "arguments,error",
    [
        ([], "give a script"),
        (["absent.py"], "there is no file"),
        (["ls"], "not a Python program"),
        (["-m", "absent"], "No module named absent"),
    ],
)
def test_what_cannot_be_run_is_named(arguments, error):
    run = run_python("-m", "tarry", "run", *arguments)
    assert run.returncode != 0 and error in run.stderr


def test_a_pipeline_picks_the_device():
    tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    texts = {}
    for asked, where in (("cpu", "cpu"), (-1, "cpu"), (None, "xla"), (0, "xla")):
        model = small_model("llama", vocab_size=len(tokenizer))
        pipeline = hf.pipeline("text-generation", model, tokenizer=tokenizer, device=asked)
        assert pipeline.device.type == model.device.type == where
        texts[asked] = pipeline("A stone bridge", max_new_tokens=12, do_sample=False)
    assert all(each == texts["cpu"] for each in texts.values()) and replays() > 20
    assert hf.pipeline("text-generation", model, tokenizer=tokenizer).device == tarry.device()


@pytest.mark.sweep
def test_sentence_transformers_pick_the_device():
    from sentence_transformers import SentenceTransformer

    name, texts = (
        "sentence-transformers/all-MiniLM-L6-v2",
        ["A stone bridge.", "The river rises in the hills."],
    )
    ours, eagers = SentenceTransformer(name), SentenceTransformer(name, device="cpu")
    assert (ours.device.type, eagers.device.type) == ("xla", "cpu")
    assert_same(
        *(torch.from_numpy(each.encode(texts)) for each in (ours, eagers)), rtol=1e-4, atol=1e-5
    )
