"""tarry.export, and bundles."""

import copy
import inspect
import json
import shutil
import sys
from pathlib import Path

import custom_ops
import numpy as np
import pytest
import torch
from custom_ops import calls_of
from support import assert_same, executions, run_python
from torch import nn
from torch.export import Dim

import tarry
from tarry._export import bundle

pytestmark = pytest.mark.every_backend

HERE = Path(__file__).parent
X = torch.arange(12.0).view(3, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64), persistent=False)
        self.register_buffer("gain", torch.full((4,), 1.5, dtype=torch.bfloat16))
        self.offset = torch.arange(4.0)

    def forward(self, x, extras, *, scale):
        self.seen += x.shape[0]
        extras["total"].add_(x.sum())
        with torch.no_grad():
            shift = self.offset * self.gain + self.seen
        y = self.norm(self.second(self.first(x).relu())) * scale + shift
        return {"y": y, "pair": (y.view(-1)[: x.shape[0]] + extras["rows"][1:], None)}


def arguments(rows, device="cpu"):
    x = torch.linspace(-2, 3, rows * 4).view(rows, 4).cos()
    return x.to(device), {
        "total": torch.ones(1).to(device),
        "rows": torch.ones(rows + 1).to(device),
    }


def exported_net(net, decomposed=False):
    rows = Dim("rows", min=3, max=50)
    shapes = {"x": {0: rows}, "extras": {"total": None, "rows": {0: rows + 1}}, "scale": None}
    program = torch.export.export(net, arguments(5), {"scale": 2.5}, dynamic_shapes=shapes)
    return tarry.export(program.run_decompositions() if decomposed else program)


def export(function, *examples, decomposed=False, **options):
    module = type("Function", (nn.Module,), {"forward": staticmethod(function)})()
    program = torch.export.export(module, examples, **options)
    return tarry.export(program.run_decompositions() if decomposed else program)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles") / "net"
    exported_net(Net()).save(folder)
    return folder


@pytest.mark.parametrize("device", ["cpu", "xla"])
@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("reloaded", [False, True])
def test_signature_mutations_and_dynamic_dimensions(device, decomposed, reloaded, tmp_path):
    net = Net()
    exported = exported_net(net, decomposed)
    if reloaded:
        exported.save(tmp_path / "net")
        exported = tarry.load(tmp_path / "net")
    module = exported.module()
    assert list(inspect.signature(module.forward).parameters) == ["x", "extras", "scale"]
    for rows in (5, 9, 5):
        given, wanted = arguments(rows, device), arguments(rows)
        got = module(given[0], scale=2.5, extras=given[1])
        assert_same((got, given), (net(*wanted, scale=2.5), wanted), rtol=1e-4, atol=1e-4)
    assert_same(dict(sorted(module.state_dict().items())), dict(sorted(net.state_dict().items())))
    assert executions() == 3 and module.first.weight is module.second.weight


def test_a_copy_of_the_module_has_state_of_its_own():
    module = exported_net(Net()).module()
    other = copy.deepcopy(module)
    other(*arguments(5), scale=2.5)
    assert (module.seen.item(), other.seen.item()) == (0, 5)


@pytest.mark.parametrize(
    "change,error,words",
    [
        (
            lambda x, e: (x[:, :3], e),
            ValueError,
            r"'x' has shape \[5, 3\], but expected \[any, 4\]",
        ),
        (
            lambda x, e: (x.double(), e),
            TypeError,
            "'x' has dtype torch.float64, but expected torch.float32",
        ),
        (lambda x, e: (x,), TypeError, "'extras' is missing: expected 3"),
        (lambda x, e: (x, e, 1, 2), TypeError, "Expected 3 arguments .* but got 4"),
        (lambda x, e: (1.0, e), TypeError, "'x' is of type float, but expected a tensor"),
        (lambda x, e: (x, [*e.values()]), TypeError, "'extras' is not nested"),
        (
            lambda x, e: (x[:4], e),
            ValueError,
            "'extras_rows' is 6, but expected 5 to go with dimension 0 of the argument 'x'",
        ),
        (
            lambda x, e: arguments(51),
            ValueError,
            "'x' is 51, but expected at least 3 and at most 50",
        ),
    ],
)
def test_a_wrong_argument_is_named(saved, change, error, words):
    module = tarry.load(saved).module()
    with pytest.raises(error, match=words):
        module(*change(*arguments(5)), scale=2.5)
    with pytest.raises(ValueError, match=r"'scale' is 3, but expected 2\.5"):
        module(*arguments(5), scale=3)
    assert module.seen.item() == 0


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_effects_survive_export_and_a_bundle(device, tmp_path):
    want, calls = calls_of(custom_ops.effectful, X)
    del calls[1]  # which is pure, and unused

    def prepare():
        exported = export(custom_ops.effectful, X)
        exported.save(tmp_path / "bundle")
        return exported, tarry.load(tmp_path / "bundle")

    both, early_calls = calls_of(prepare)
    assert not early_calls
    for exported in both * 2:
        got, got_calls = calls_of(exported.module(), X.to(device))
        assert_same(got, want)
        assert got_calls == calls
    lines = [line for line in both[1].stablehlo().splitlines() if "custom_call" in line]
    assert [
        line.split('"')[1].removeprefix("tests::")
        for line in lines
        if "has_side_effect = true" in line
    ] == ["note", "bump", "logged", "note", "note", "bump"]
    assert len(lines) == 7


def test_what_is_still_in_a_decomposed_program_is_kept(tmp_path, capfd):
    def function(x):
        torch.ops.aten._print("one")
        y = x * 3
        custom_ops.bump(y[1:])
        custom_ops.logged(y)
        torch.ops.aten._print("two")
        return y

    export(function, X, decomposed=True).save(tmp_path / "bundle")
    assert not capfd.readouterr().out
    got, calls = calls_of(tarry.load(tmp_path / "bundle").module(), X)
    assert capfd.readouterr().out.split() == ["one", "two"]
    assert calls == calls_of(function, X)[1] and torch.equal(got, function(X))


def test_methods_of_script_objects(stack, tmp_path):
    class Pushes(nn.Module):
        def forward(self, x):
            self.stack.push(x + 1)
            self.stack.push(x * 2)
            return self.stack.pop()

    module = Pushes()
    module.stack = stack
    exported = tarry.export(torch.export.export(module, (X,)))
    assert exported.stablehlo().count("has_side_effect = true") == 3
    assert_same(exported.module()(X), X * 2)
    assert_same(exported.module().stack.pop(), X + 1)
    with pytest.raises(NotImplementedError, match="cannot be saved"):
        exported.save(tmp_path / "bundle")
    assert not any(tmp_path.iterdir())


def test_values_that_decide_shapes_or_branches(tmp_path):
    def function(x):
        y = torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x * -2, (x,))
        return y[y > 3].sum() * torch.ones(2)

    with pytest.warns(UserWarning, match="not one StableHLO function"):
        export(function, X).save(tmp_path / "bundle")
    module = tarry.load(tmp_path / "bundle").module()
    for x in (X, -X, X.to("xla")):
        assert_same(module(x), function(x.cpu()))


def test_a_size_that_would_take_another_branch_is_refused(tmp_path):
    def function(x):
        return x + 1 if x.shape[0] % 3 == 0 else x - 1

    export(function, X, dynamic_shapes=[{0: Dim.DYNAMIC}]).save(tmp_path / "bundle")
    module = tarry.load(tmp_path / "bundle").module()
    assert_same(module(X.repeat(2, 1)), X.repeat(2, 1) + 1)
    with pytest.raises(ValueError, match="is 2 by dimension 0 of the argument 'x'"):
        module(X[:2])


def test_stablehlo_is_for_the_given_shapes(saved):
    exported = tarry.load(saved)
    assert "tensor<5x4xf32>" in exported.stablehlo()
    assert "tensor<7x4xf32>" in exported.stablehlo(*arguments(7), scale=2.5)
    assert executions() == 0


def test_jax_runs_the_folder_without_pytorch(saved, tmp_path):
    pytest.importorskip("jax")
    x, extras = arguments(5)
    files = [tmp_path / f"{i}.npy" for i in range(3)]
    for file, tensor in zip(files, (x, *extras.values()), strict=True):
        np.save(file, tensor.numpy())
    (tmp_path / "torch.py").write_text("raise ImportError")
    result = run_python(
        HERE.parents[2] / "examples/run_with_jax.py", saved, *files, PYTHONPATH=str(tmp_path)
    )
    assert result.returncode == 0, result.stderr
    want = tarry.load(saved).module()(x, extras, scale=2.5)
    got = [torch.tensor(json.loads(line)) for line in result.stdout.splitlines()]
    assert_same(got[:2], [want["y"], want["pair"][0]], rtol=1e-4, atol=1e-4)
    assert (saved / "functions/forward.bytecode").read_bytes().startswith(b"ML\xefR")


def test_a_bundle_saved_without_jaxlib_has_a_program_that_its_reader_takes(tmp_path, monkeypatch):
    stablehlo = pytest.importorskip("jaxlib.mlir.dialects.stablehlo")
    monkeypatch.setitem(sys.modules, "jaxlib.mlir.dialects", None)
    tarry.export(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))).save(
        tmp_path / "net"
    )
    program = (tmp_path / "net/functions/forward.bytecode").read_bytes()
    assert program.startswith(b"module") and stablehlo.deserialize_portable_artifact_str(program)


def edit(folder, change, sign=True):
    manifest = json.loads((folder / "tarry.json").read_text())
    change(manifest)
    if sign:
        manifest["sha256"] = bundle._canonical(manifest["program"])
    (folder / "tarry.json").write_text(json.dumps(manifest))


def call(target):
    return lambda manifest: manifest["program"]["graph"]["graph"]["nodes"][0]["node"].update(
        target=target
    )


def pickled(folder):
    with open(folder / "data/gain", "wb") as file:
        np.save(file, np.array([print], dtype=object))
    checksum = bundle.arrays.digest((folder / "data/gain").read_bytes())
    edit(
        folder,
        lambda m: [e.update(sha256=checksum) for e in m["program"]["state"] if e["name"] == "gain"],
    )


DAMAGE = {
    "data/gain is missing": lambda f: (f / "data/gain").unlink(),
    "tarry.json is missing": lambda f: (f / "tarry.json").unlink(),
    "data/first.bias is damaged": lambda f: (f / "data/first.bias").write_bytes(b"\x93NUMPY"),
    "functions/forward.mlir is damaged": lambda f: (f / "functions/forward.mlir").write_text(""),
    "tarry.json is damaged": lambda f: edit(f, lambda m: m["program"].update(names=[]), sign=False),
    "version 3, which is newer": lambda f: edit(f, lambda m: m.update(version=3)),
    "custom call absent::op has no target": lambda f: edit(f, call({"op": "absent::op"})),
    "unknown op, 'aten::from_file'": lambda f: edit(f, call({"op": "aten::from_file"})),
    "../x leads outside": lambda f: edit(f, lambda m: m["program"]["state"][0].update(file="../x")),
    "allow_pickle": pickled,
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_bad_bundle_is_refused_by_name(saved, words, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "copy")
    DAMAGE[words](folder)
    with pytest.raises(ValueError, match=f"{folder} cannot be loaded.*{words}"):
        tarry.load(folder)


def test_saving_replaces_a_whole_bundle_or_nothing(tmp_path, monkeypatch):
    folder = tmp_path / "bundle"
    export(lambda x: x + 1, X).save(folder)
    export(lambda x: x + 2, X).save(folder)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(bundle, "_flush", lambda _: (_ for _ in ()).throw(OSError("full")))
        export(lambda x: x + 3, X).save(folder)
    assert_same(tarry.load(folder).module()(X), X + 2)
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]
    (folder / "notes.txt").touch()
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        export(lambda x: x + 3, X).save(folder)


def test_a_bundle_of_format_1_opens():
    folder = HERE / "bundles/version_1"
    got = tarry.load(folder / "net").module()(*arguments(7), scale=2.5)
    assert_same(got["y"], torch.from_numpy(np.load(folder / "y.npy")), rtol=1e-4, atol=1e-4)
