"""What an export could get silently wrong: guards on sizes, shared memory, and others' files."""

import copy
import io
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same, significant_strides
from torch import nn
from torch.export import Dim

import tarry
from tarry._export import conditions

X = torch.arange(12.0).view(3, 4)
pytestmark = pytest.mark.filterwarnings("ignore:This program is not one StableHLO")


class Branch(nn.Module):
    def __init__(self, test):
        super().__init__()
        self.test = test

    def forward(self, x):
        return x + 1 if self.test(x.shape[0]) else x - 1


def reloaded(exported, folder):
    exported.save(folder / "bundle")
    return tarry.load(folder / "bundle")


def accepted_sizes(module, model, sizes):
    accepted = []
    for size in sizes:
        try:
            got = module(torch.zeros(size))
        except ValueError:
            continue
        assert_same(got, model(torch.zeros(size)))
        accepted.append(size)
    return accepted


GUARDS = {
    "ceil": lambda n: math.ceil(n / 4) % 2 == 0,
    "remainder": lambda n: n % 3 == 0,
    "float": lambda n: math.trunc(n * 0.7) % 2 == 0,
    "root": lambda n: torch.sym_sqrt(n) < 3.1,
    "round": lambda n: round(n / 5) == 1,
    "bits": lambda n: n & 2 == 2,
    "power": lambda n: 2**n % 7 == 1,
}


@pytest.mark.parametrize("name", GUARDS)
def test_exactly_the_sizes_that_take_the_examples_branch_are_accepted(name, tmp_path):
    model, sizes = Branch(GUARDS[name]), range(1, 14)
    program = torch.export.export(model, (torch.zeros(6),), dynamic_shapes=[{0: Dim.AUTO}])
    module = reloaded(tarry.export(program), tmp_path).module()
    assert accepted_sizes(module, model, sizes) == [n for n in sizes if model.test(n)]


@pytest.mark.parametrize("strict", [False, True])
def test_guards_survive_pytorchs_own_file(strict):
    model, file = Branch(GUARDS["remainder"]), io.BytesIO()
    shapes = [{0: Dim.AUTO}]
    program = torch.export.export(model, (torch.zeros(6),), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file)
    module = tarry.export(torch.export.load(io.BytesIO(file.getvalue()))).module()
    assert accepted_sizes(module, model, range(1, 10)) == [3, 6, 9]


def test_a_guard_that_cannot_be_encoded_admits_only_the_example(monkeypatch, tmp_path):
    monkeypatch.delitem(conditions._CALLS, "math.ceil")
    model = Branch(GUARDS["ceil"])
    program = torch.export.export(model, (torch.zeros(6),), dynamic_shapes=[{0: Dim.AUTO}])
    module = reloaded(tarry.export(program), tmp_path).module()
    assert accepted_sizes(module, model, range(1, 10)) == [6]
    with pytest.raises(ValueError, match=r"== 6, as in its example, since Tarry cannot check"):
        module(torch.zeros(7))


def test_a_size_that_is_a_product_of_others_is_checked():
    class Product(nn.Module):
        def forward(self, x, y):
            return y * (2 if y.shape[0] == x.numel() else 3)

    shapes = [{0: Dim.AUTO, 1: Dim.AUTO}, {0: Dim.AUTO}]
    program = torch.export.export(Product(), (X, torch.ones(12)), dynamic_shapes=shapes)
    module = tarry.export(program).module()
    assert_same(module(torch.ones(2, 5), torch.ones(10)), torch.full((10,), 2.0))
    with pytest.raises(ValueError, match="is 11 by dimension 0 of the argument 'y'"):
        module(torch.ones(2, 5), torch.ones(11))


class Views(nn.Module):
    def __init__(self):
        super().__init__()
        array = np.zeros(6, dtype=np.float32)
        self.weight = nn.Parameter(torch.arange(8.0).view(4, 2).t())
        self.register_buffer("column", self.weight.detach()[:, 1])
        self.register_buffer("head", torch.from_numpy(array[:4]))
        self.register_buffer("tail", torch.from_numpy(array[2:]), persistent=False)
        self.register_buffer("bits", self.head.view(torch.int16)[1:])
        self.register_buffer("repeated", torch.arange(4.0).expand(3, 4))
        self.spaced = torch.arange(8.0)[1::2]

    def forward(self, x):
        self.column.add_(1)
        self.head.add_(x[1])
        return x @ self.weight.t().view(-1).view(4, 2), self.tail * self.spaced, self.bits + 0


@pytest.mark.parametrize("device", ["cpu", "xla"])
@pytest.mark.parametrize("how", ["in memory", "copied", "reloaded"])
def test_state_keeps_its_aliasing_and_strides(how, device, tmp_path):
    original, reference = Views(), Views()
    exported = tarry.export(torch.export.export(original, (X,)))
    module = (reloaded(exported, tmp_path) if how == "reloaded" else exported).module()
    for step in range(3):
        if how == "copied" and step == 1:
            module = copy.deepcopy(module)
        assert_same(module(X.to(device)), reference(X))
    for name in ("weight", "column", "repeated", "spaced"):
        strides = [significant_strides(getattr(each, name)) for each in (module, reference)]
        assert strides[0] == strides[1], name
    assert_same(original.state_dict(), Views().state_dict())


def test_shared_state_that_is_written_has_no_stablehlo():
    with pytest.raises(NotImplementedError, match="writes 'column', whose memory is shared"):
        tarry.export(torch.export.export(Views(), (X,))).stablehlo()


def test_a_bundle_of_format_2_opens():
    module, reference = (
        tarry.load(Path(__file__).parent / "bundles/version_2/views").module(),
        Views(),
    )
    for _ in range(2):
        assert_same(module(X), reference(X))


@pytest.mark.parametrize("decomposed", [False, True])
def test_channels_last_weights_and_inputs(decomposed, tmp_path):
    class Head(nn.Conv2d):
        def forward(self, x):
            x.permute(0, 2, 3, 1).view(-1).add_(1)
            return super().forward(x).permute(0, 2, 3, 1).view(-1, 4)

    model = Head(3, 4, 3).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 5, 5).to(memory_format=torch.channels_last)
    program = torch.export.export(model, (x.clone(),))
    exported = reloaded(
        tarry.export(program.run_decompositions() if decomposed else program), tmp_path
    )
    assert_same(exported.module()(x.clone()), model(x.clone()))
    # As in their files, the parameters are row-major. The last result is the argument's new value.
    header = next(line for line in exported.stablehlo().splitlines() if "@main" in line)
    assert "tensor<4x3x3x3xf32>" in header and header.count("tensor<2x3x5x5xf32>") == 2


WRITES = {
    "in place": lambda w: w.mul_(2),
    "through a view": lambda w: w.detach()[0].add_(1),
    "through an op that returns it": lambda w: F.dropout(w, training=False).type_as(w).add_(1),
    "max_norm": lambda w: F.embedding(torch.tensor([1]), w, max_norm=1.0),
    "as statistics": lambda w: F.batch_norm(X, w[0], w[1], training=True),
}


@pytest.mark.parametrize("name", WRITES)
def test_running_never_changes_the_original(name):
    class Writes(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                WRITES[name](self.weight)
            return super().forward(x)

    model = Writes(4, 4).requires_grad_(False)
    program = torch.export.export(model, (X,))
    before, reference = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    module = tarry.export(program).module()
    assert_same([module(X), module(X)], [reference(X), reference(X)])
    assert_same(model.state_dict(), before)
    assert module.bias.data_ptr() == model.bias.data_ptr()


@pytest.fixture
def exported():
    return tarry.export(torch.export.export(nn.Linear(4, 2), (X,)))


def test_a_bundle_of_links_opens_and_saving_leaves_their_targets(exported, tmp_path):
    folder, blobs = tmp_path / "snapshots/main", tmp_path / "blobs"
    exported.save(folder)
    blobs.mkdir()
    for i, file in enumerate([each for each in folder.rglob("*") if each.is_file()]):
        file.symlink_to(os.path.relpath(file.rename(blobs / str(i)), file.parent))
    assert_same(tarry.load(folder).module()(X), exported.module()(X))
    (folder / "data/bias").write_bytes(b"changed")
    with pytest.raises(ValueError, match="data/bias is damaged"):
        tarry.load(folder)
    exported.save(folder)
    assert len(list(blobs.iterdir())) == i + 1 and not (folder / "data/bias").is_symlink()


@pytest.mark.parametrize("name", ["data/notes", "functions/old/forward.mlir", "tarry.json", ".git"])
def test_saving_deletes_no_file_of_anothers(exported, name, tmp_path):
    exported.save(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": true}')
    files = sorted(tmp_path.rglob("*"))
    with pytest.raises(FileExistsError, match="saving replaces only a bundle"):
        exported.save(tmp_path)
    assert sorted(tmp_path.rglob("*")) == files


def test_as_strided_on_a_slice_of_the_state_has_no_stablehlo():
    class Strided(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("every_other", torch.arange(8.0)[::2])

        def forward(self, x):
            return x + self.every_other.as_strided((2,), (2,))

    exported = tarry.export(torch.export.export(Strided(), (torch.zeros(2),)))
    assert exported.module()(torch.zeros(2)).tolist() == [0, 2]
    with pytest.raises(NotImplementedError, match="memory around 'every_other'"):
        exported.stablehlo()
