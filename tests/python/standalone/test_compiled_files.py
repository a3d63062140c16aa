"""Writing and loading files, whole and damaged, and the two commands."""

import os
import platform
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import custom_ops
import numpy as np
import pytest
import torch
from compiled_models import Call, assert_agrees, exported, outputs_of, to_numpy
from support import run_python
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_unflatten

import tarry
import tarry_runtime
from _tarry.native import C

STORED = Path(__file__).with_name("stored")
BUNDLES = Path(__file__).parents[1] / "export" / "bundles"


def tarry_run(*arguments):
    command = [Path(sys.executable).with_name("tarry-run"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env={}, timeout=60)


@pytest.fixture(scope="module")
def module():
    return Call(
        lambda m, ids, x: (m.linear(m.table(ids)) + x.float(), x, ids[0, 0] > 3),
        table=nn.Embedding(9, 8),
        linear=nn.Linear(8, 3),
    )


@pytest.fixture(scope="module")
def file(module, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.tarry"
    examples = torch.ones(2, 4).long(), torch.ones(3).bfloat16()
    exported(module, *examples, dynamic=[{0: Dim("n", min=1, max=5)}, None]).compile(path)
    return path


def test_a_file_of_version_1_runs():
    """stored/make_version_1.py wrote the files. They must never be written again."""
    name = "version_1_arm.tarry" if platform.machine() == "aarch64" else "version_1.tarry"
    with np.load(STORED / "version_1.npz") as stored:
        model = tarry_runtime.Model(STORED / name)
        model.register("tests::twice", lambda x: 2 * x)
        instance = model.instance(seed=5)
        for step in range(4):
            outputs = instance(stored[f"{step} image"], stored[f"{step} ids"])
            for i, output in enumerate(outputs):
                np.testing.assert_allclose(
                    output, stored[f"{step} output {i}"], atol=1e-4, rtol=1e-4
                )
        assert len(outputs) == 8


@pytest.mark.parametrize("bundle", ["version_1/net", "version_2/views"])
def test_the_bundles_of_earlier_releases_compile(tmp_path, bundle):
    program = tarry.load(BUNDLES / bundle)
    program.compile(tmp_path / "model")
    model = tarry_runtime.Model(tmp_path / "model")
    exportable = program._functions.model
    flat = [
        torch.ones(x.shape, dtype=x.dtype) if torch.is_tensor(x) else x
        for x in exportable.examples()
    ]
    args, kwargs = tree_unflatten(flat, exportable.in_spec)
    for _ in range(2):
        got = outputs_of(model, *(x.clone() for x in flat if torch.is_tensor(x)))
        want = tree_leaves(program.module()(*args, **kwargs))
        torch.testing.assert_close(got, [torch.as_tensor(x) for x in want if x is not None])


def test_every_truncation_and_changed_byte_is_refused(file, tmp_path):
    whole, r, path = file.read_bytes(), random.Random(0), tmp_path / "damaged"
    places = [*range(64), *r.sample(range(len(whole)), 300), *range(len(whole) - 64, len(whole))]
    for place in places:
        changed = whole[:place] + bytes([whole[place] ^ 1 << r.randrange(8)]) + whole[place + 1 :]
        for content, cause in (
            (whole[:place], "truncated"),
            (changed, "damaged|newer|not a compiled"),
        ):
            path.write_bytes(content)
            with pytest.raises(
                tarry_runtime.Error, match=f"cannot be loaded: .*({cause})"
            ) as caught:
                tarry_runtime.Model(path)
            assert caught.value.status == 1


def test_what_is_no_model_is_refused_by_name(file, tmp_path):
    whole = file.read_bytes()
    (tmp_path / "newer").write_bytes(whole[:8] + (2).to_bytes(8, "little") + whole[16:])
    (tmp_path / "longer").write_bytes(whole + b"\n")
    (tmp_path / "text").write_text("x" * 100)
    os.mkfifo(tmp_path / "pipe")
    for name, cause in {
        "newer": "version 2 of the format, which is newer",
        "longer": "damaged",
        "text": "not a compiled model",
        "pipe": "not a regular file",
        "missing": "No such file",
        "": "it is a folder",
    }.items():
        with pytest.raises(tarry_runtime.Error, match=cause):
            tarry_runtime.Model(tmp_path / name)


def test_a_wrong_input_is_refused_by_name(file):
    model, ids, x = tarry_runtime.Model(file), np.ones((2, 4), "int64"), np.zeros(3, "V2")
    for arguments, error, message in [
        ((ids,), TypeError, "Expected the inputs arguments_0, arguments_1"),
        ((ids.astype("int32"), x), tarry_runtime.Error, "has dtype int32, but expected int64"),
        ((ids.astype(">i8"), x), TypeError, "has dtype >i8"),
        ((ids[:, :3], x), tarry_runtime.Error, r"has shape \[2, 3\], but expected \[any, 4\]"),
        ((ids[0], x), tarry_runtime.Error, r"has shape \[4\]"),
        ((ids[:0], x), tarry_runtime.Error, "is 0, but expected at least 1 and at most 5"),
        ((ids * 9, x), tarry_runtime.Error, "aten::(embedding|index_select) at .*out of range"),
    ]:
        with pytest.raises(error, match=message):
            model(*arguments)


def test_compiling_replaces_only_a_model_and_leaves_a_loaded_one_working(file, module, tmp_path):
    shutil.copy(file, path := tmp_path / "model")
    loaded, program = tarry_runtime.Model(path), exported(nn.ReLU(), torch.ones(2))
    program.compile(path)
    assert_agrees(loaded, module, torch.ones(2, 4).long(), torch.ones(3).bfloat16())
    assert tarry_runtime.Model(path).inputs[0].name == "input"
    (tmp_path / "notes").write_text("mine")
    for other in tmp_path / "notes", tmp_path:
        with pytest.raises(FileExistsError, match="replaces only a compiled model"):
            program.compile(other)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model", "notes"]


def test_the_command_compiles_a_bundle_without_a_compiler(tmp_path):
    exported(Call(lambda m, x: custom_ops.twice(x.exp())), torch.ones(2)).save(
        tmp_path / "my bundle"
    )
    command = ["-m", "tarry", "compile", tmp_path / "my bundle", "-o", tmp_path / "new" / "model"]
    refused = run_python(*command)
    assert (
        refused.returncode == 1
        and "tests::twice" in refused.stderr
        and "Traceback" not in refused.stderr
    )
    run = run_python(*command, "--import", "custom_ops", PATH="")
    assert run.returncode == 0, run.stderr
    assert tarry_runtime.Model(tmp_path / "new" / "model").target == C.host_target().name


def test_tarry_run_writes_each_output_and_times_itself(file, module, tmp_path):
    ids, x = torch.randint(9, (4, 5)).T, torch.randn(3).bfloat16()
    np.save(tmp_path / "ids.npy", ids.numpy())
    np.save(tmp_path / "x.npy", to_numpy(x))
    run = tarry_run(
        file, tmp_path / "ids.npy", tmp_path / "x.npy", "-o", tmp_path / "out", "--repeat", " 3"
    )
    assert re.search(r"median of 3 more: [\d.]+ ms", run.stdout), run.stderr
    total, same, flag = (np.load(tmp_path / "out" / f"{i}.npy") for i in range(3))
    np.testing.assert_allclose(total, module(ids, x)[0].detach(), atol=1e-6)
    assert same.tobytes() == to_numpy(x).tobytes() and flag.shape == () and flag == (ids[0, 0] > 3)
    assert "input 0: arguments_0 int64[1..5, 4]\n" in tarry_run(file, "--describe").stdout


def test_tarry_run_names_what_is_wrong(file, tmp_path):
    np.save(ids := tmp_path / "0.npy", np.ones((2, 4), "int64"))
    np.save(x := tmp_path / "x.npy", np.zeros(3, "V2"))
    np.save(other := tmp_path / "other.npy", np.zeros(3, "complex64"))
    (short := tmp_path / "short.npy").write_bytes(ids.read_bytes()[:-1])
    out = ["-o", tmp_path / "out"]
    for arguments, status, message in [
        ([], 2, "give a model"),
        ([file, ids, x], 2, "give -o"),
        ([file, "--threads", "two"], 2, "--threads takes a whole number"),
        ([file, "--threads", "99999", *out], 1, "cannot have 99999 threads"),
        ([file, ids, *out], 1, "Expected 2 inputs"),
        ([file, short, x, *out], 1, "short.npy cannot be read: it is truncated"),
        ([file, ids, other, *out], 1, "no input has its dtype, '<c8'"),
        ([file, ids, file, *out], 1, "not a .npy file"),
        ([ids, *out], 1, "not a compiled model"),
        ([file, ids, x, "-o", tmp_path], 1, "output 0 would overwrite"),
    ]:
        run = tarry_run(*arguments)
        assert run.returncode == status and message in run.stderr, run.stderr
    assert not (tmp_path / "out").exists()
