"""C and C++ programs that use libtarry, with an empty environment. `make test-libtarry` runs these.

build/asan has the library and the programs of this folder, under ASan and UBSan.
"""

import re
import subprocess
import sys
from pathlib import Path

import custom_ops
import pytest
import tokenizers
import torch
import transformers
from compiled_models import Call, exported
from language_models import small_model
from torch import nn
from torch.export import Dim

import tarry_runtime

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE, SANITIZED = (
    ROOT / "examples" / "standalone",
    ROOT / "build" / "asan" / "tests" / "libtarry",
)


def output_of(*command, **options):
    run = subprocess.run([*map(str, command)], capture_output=True, timeout=900, **options)
    assert run.returncode == 0, run.stderr.decode(errors="replace")
    return run.stdout


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    output_of(
        "cmake", "-S", EXAMPLE, "-B", folder, f"-DCMAKE_PREFIX_PATH={tarry_runtime.CMAKE_PREFIX}"
    )
    output_of("cmake", "--build", folder)
    return folder / "generate"


def test_the_example_gives_the_tokens_that_python_does(generate, tmp_path):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(
        ["user assistant, is it so"] * 2, special_tokens=["<|im_start|>", "<|im_end|>"]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer)
    tokenizer.save_pretrained(tmp_path)
    small_model("llama", vocab_size=len(tokenizer), intermediate_size=96).save_pretrained(tmp_path)
    output_of(sys.executable, EXAMPLE / "export.py", tmp_path, "--model", tmp_path, "--context", 40)

    tokens = tokenizer.encode("<|im_start|>user\nso, is it?<|im_end|>\n<|im_start|>assistant\n")
    model, answer = tarry_runtime.Model(tmp_path / "model.tarry"), []
    while (
        len(tokens + answer) < 40
        and (token := model(answer[-1:] or tokens)[0].argmax().item()) != 1
    ):
        answer.append(token)
    vocabulary = (tmp_path / "vocabulary.txt").read_text().split()
    wanted = bytes.fromhex("".join(vocabulary[each] for each in answer)) + b"\n"
    assert len(answer) > 3
    for program in generate, SANITIZED / "generate":
        assert output_of(program, tmp_path, "so, is it?", env={}) == wanted


@pytest.mark.sweep
def test_the_example_answers_with_smollm2(generate, tmp_path):
    output_of(sys.executable, EXAMPLE / "export.py", tmp_path, "--context", 64)
    assert b"Paris" in output_of(generate, tmp_path, "What is the capital of France?", env={})


def test_the_c_api(tmp_path):
    module = Call(
        lambda m, x: custom_ops.twice(x) @ m.eye + m.runs.add_(1),
        eye=torch.eye(5),
        runs=torch.zeros(()),
    )
    exported(module, torch.ones(2, 5), dynamic=[{0: Dim("n", min=1, max=40)}]).compile(
        tmp_path / "model"
    )
    output_of(SANITIZED / "api_test", tmp_path / "model", env={})


def test_the_loader_survives_changes_whose_checksums_are_right(tmp_path):
    def forward(m, ids):
        m.total[1:] += m.total[:-1].clone()
        return custom_ops.twice(m.layers(ids)).softmax(-1) + torch.rand(())

    module = Call(
        forward, layers=nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 3)), total=torch.ones(4)
    )
    exported(module, torch.ones(2).long(), dynamic=[{0: Dim("n", min=1)}]).compile(
        tmp_path / "model"
    )
    loaded = int(output_of(SANITIZED / "fuzz_loader", tmp_path / "model", 1500, env={}))
    assert 100 < loaded < 1400


def test_the_library_is_small_and_needs_only_the_systems_own(tmp_path):
    library = Path(tarry_runtime.CMAKE_PREFIX) / "lib" / "libtarry.so"
    output_of("strip", library, "-o", tmp_path / "stripped")
    assert (tmp_path / "stripped").stat().st_size < 5e6
    needed = re.findall(r"NEEDED +(\S+?)[.-]", output_of("objdump", "-p", library).decode())
    assert set(needed) <= {"libc", "libm", "libstdc++", "libgcc_s", "libdl", "libpthread", "ld"}
    exported_names = output_of("nm", "-D", "--defined-only", "-j", library).decode().split()
    header = (Path(tarry_runtime.CMAKE_PREFIX) / "include" / "tarry" / "tarry.h").read_text()
    assert set(exported_names) == set(re.findall(r"TARRY_API [^(]*\b(tarry_\w+)\(", header))
