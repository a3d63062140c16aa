"""A bundle's limits, and saves that are killed or run at once."""

import errno
import fcntl
import functools
import io
import itertools
import json
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same
from test_export import X, edit, export
from torch import nn
from torch.export import Dim

import tarry
from tarry._export import arrays, bundle, conditions, limits, memory, staging

pytestmark = pytest.mark.filterwarnings("ignore:This program is not one StableHLO")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles") / "linear"
    program = torch.export.export(nn.Linear(4, 4), (X,), dynamic_shapes=[{0: Dim.DYNAMIC}])
    tarry.export(program).save(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def change(function):
    return lambda folder: edit(folder, lambda manifest: function(manifest["program"]))


def fields(**values):
    return change(lambda body: body.update(values))


def weight(**values):
    return change(lambda body: body["state"][0].update(values))


def example(*shape):
    return change(lambda body: body["inputs"][0]["tensor input"].update(shape={"tuple": shape}))


def condition(tree):
    return fields(conditions=[{"tuple": ["text", tree]}])


def nested(wrap, inner, depth):
    return functools.reduce(lambda value, _: wrap(value), range(depth), inner)


def graph(inputs=0, *args):
    node = {"target": {"function": "control.cond"}, "args": {"tuple": args}, "kwargs": {"dict": {}}}
    return {"graph": {"input_count": inputs, "nodes": [{"node": node}], "outputs": []}}


def header(text):
    def damage(folder):
        content = b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode()
        (folder / "data/weight").write_bytes(content)
        weight(sha256=arrays.digest(content))(folder)

    return damage


def claiming(shape):
    return header(f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}")


def spread_out(body):
    body["state"][0]["placement"] = [0, 0, [2**28, 1]]
    body["state"][1]["placement"] = [0, 4, [1]]


def one_file_many_times(folder):
    file = io.BytesIO()
    np.save(file, np.zeros(2**18, np.float32))
    (folder / "data/weight").write_bytes(file.getvalue())
    entries = []
    for i in range(1000):
        (folder / f"data/{i}").symlink_to("weight")
        entries.append({"name": f"w{i}", "kind": "buffer", "file": f"data/{i}", "same_as": i + 1})
    common = {"dtype": {"torch": "float32"}, "shape": [2**18]}
    common["sha256"] = arrays.digest(file.getvalue())
    change(lambda b: b.update(state=b["state"][1:] + [each | common for each in entries]))(folder)


def size(**values):
    return {"size": {"symbol": "s", "scale": 1, "offset": 0, "example": 3, **values}}


def tuples(depth):
    wrap = lambda child: {"type": "tuple", "keys": None, "children": [child]}  # noqa: E731
    return {"tree": nested(wrap, None, depth)}


EXCESSES = {
    "offset": (weight(placement=[0, 550_000_000, [4, 1]]), "offset of weight"),
    "strides": (weight(placement=[0, 0, [2**40, 1]]), "strides of weight span"),
    "stride": (weight(placement=[0, 0, [2**70, 1]]), "a stride of weight"),
    "shared block": (change(spread_out), "weight and the other state take"),
    "shape": (weight(shape=[0, 2**62, 4]), "elements of weight"),
    "dimensions": (weight(shape=[1] * 1000), "dimensions of weight"),
    "name": (weight(name="a." * 5000 + "b"), "nesting of the name"),
    "header's shape": (claiming((2**40,)), "data/weight is damaged: its header claims"),
    "header's overflow": (claiming((0, 2**70)), "its header claims"),
    "header's nesting": (header("(" * 900), "no header"),
    "long tensor": (lambda f: os.truncate(f / "data/weight", 2**33), "bytes in data/weight"),
    "long manifest": (lambda f: os.truncate(f / "tarry.json", 2**33), "bytes in tarry.json"),
    "long text": (lambda f: os.truncate(f / "functions/forward.mlir", 2**33), "forward.mlir"),
    "links": (one_file_many_times, "bytes to read"),
    "example": (example(2**40, 2**40), "elements of input"),
    "dynamic example": (example(size(example=2**60), 4), "elements of input"),
    "dynamic scale": (example(size(scale=2**90), 4), "dynamic size of input"),
    "integer": (condition(["Equality", 10**1000, 1]), "digits in an integer"),
    "powers": (condition(nested(lambda x: ["Pow", x, 64], 3, 8)), "condition on sizes"),
    "product": (condition(["Mul", *[["Pow", "s", 64]] * 1000]), "condition on sizes"),
    "rounding": (condition(["round", 5, -(10**9)]), "condition on sizes"),
    "computed rounding": (condition(["round", 5, ["neg", 10**9]]), "condition on sizes"),
    "graph's inputs": (fields(graph=graph(10**10)), "graph's inputs"),
    "subgraph's inputs": (fields(graph=graph(3, graph(10**10))), "graph's inputs"),
    "JSON": (lambda f: (f / "tarry.json").write_text("[" * 10**6), "depth of nesting"),
    "lists": (fields(names=nested(lambda x: [x], 0, 600)), "depth of nesting"),
    "pytree": (fields(out_spec=tuples(350)), "depth of nesting"),
    "subgraphs": (fields(graph=nested(lambda x: graph(0, x), 0, 100)), "depth of nesting"),
    "expression": (condition(nested(lambda x: ["neg", x], 1, 600)), "depth of nesting"),
}


@pytest.mark.parametrize("name", EXCESSES)
def test_a_bundle_past_a_limit_is_refused_by_name(name, folder):
    damage, words = EXCESSES[name]
    damage(folder)
    with pytest.raises(ValueError, match=f"cannot be loaded: .*{words}.* limit"):
        tarry.load(folder)


NONSENSE = {
    "negative offset": weight(placement=[0, -1, [4, 1]]),
    "negative stride": weight(placement=[0, 12, [-4, 1]]),
    "a list for a stride": weight(placement=[0, 0, [[0], 1]]),
    "a tuple to repeat": condition(["Mul", {"tuple": [0]}, 10**10]),
    "a float out of range": fields(names=[{"float": 10**390}]),
    "a write to no input": fields(late_writes=[10**9]),
    "a scale of zero": example(size(scale=0), 4),
}


@pytest.mark.parametrize("name", NONSENSE)
def test_numbers_of_the_wrong_kind_are_damage(name, folder):
    NONSENSE[name](folder)
    with pytest.raises(ValueError, match=r"tarry\.json is damaged"):
        tarry.load(folder)


def test_brackets_in_strings_are_no_nesting():
    value = ["\\", '"' + "[" * 1000, '\\"{' * 1000]
    assert limits.parse_json(json.dumps(value).encode()) == value


def test_nesting_up_to_the_limit_runs(folder):
    condition(nested(lambda x: ["neg", x], 1, limits.MAX_NESTING - 5))(folder)
    fields(out_spec=tuples(limits.MAX_NESTING // 2 - 2))(folder)
    assert isinstance(tarry.load(folder).module()(X), tuple)


def test_a_long_sum_of_sizes_is_not_deep():
    symbols = {f"s{i}": 2 for i in range(500)}
    ((_, tree),) = conditions.encode([" + ".join(symbols) + " == 1000"], symbols)
    assert conditions.holds(limits.parse_json(json.dumps(tree).encode()), symbols)


class Holds(nn.Module):
    def __init__(self, *tensors, use=torch.sum):
        super().__init__()
        self.use = use
        for i, tensor in enumerate(tensors):
            self.register_buffer(f"held{i}", tensor)

    def forward(self, x):
        return x + sum(self.use(each) for each in self.buffers())


def columns(count, row_bytes):
    """Of a matrix that has memory only where they lie."""
    table = torch.empty(8, row_bytes // 4)
    return [table[:, i].copy_(torch.arange(8.0) + i) for i in range(count)]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def saved_and_loaded(model, folder):
    tarry.export(torch.export.export(model, (X,))).save(folder)
    before = resident_bytes()
    module = tarry.load(folder).module()
    assert resident_bytes() - before < 2**26
    assert_same(module(X), model(X))
    return module


def test_a_slice_of_a_large_storage_loads_in_little_memory(tmp_path):
    module = saved_and_loaded(Holds(*columns(1, 2**28)), tmp_path)
    assert module.held0.untyped_storage().nbytes() < 100 and not module.held0.is_contiguous()


@pytest.mark.parametrize(
    "count,use", [(2, torch.sum), (1, lambda each: each.as_strided((4,), (0,)))]
)
def test_slices_keep_their_strides_where_those_matter(count, use, tmp_path):
    module = saved_and_loaded(Holds(*columns(count, 2**26), use=use), tmp_path)
    assert module.held0.stride() == (2**24,)


def test_narrow_gaps_allow_the_same_views():
    def views(tensor):
        pairs = itertools.combinations(range(tensor.dim()), 2)
        merged = [tensor.flatten(*pair).data_ptr() == tensor.data_ptr() for pair in pairs]
        return tensor.is_contiguous(), merged

    base = torch.arange(720.0).view(4, 5, 6, 6)
    parts = [slice(None), slice(2), slice(None, None, 2), slice(1)]
    for index in itertools.product(parts, repeat=4):
        for wide in (base[index], base[index].permute(2, 0, 1, 3), base[index].unfold(0, 1, 1)):
            place = memory.with_narrow_gaps(wide, memory.Placement(0, 0, wide.stride()))
            (narrow,) = memory.in_one_block([wide], [place], wide.device)
            assert torch.equal(narrow, wide) and views(narrow) == views(wide)
            assert narrow.untyped_storage().nbytes() <= 4 * wide.nbytes


def deep_module():
    return nested(nn.Sequential, nn.Linear(4, 4), limits.MAX_NAME_PARTS)


UNLOADABLE = {
    "other state take": lambda: tarry.export(torch.export.export(Holds(*columns(2, 2**28)), (X,))),
    "depth of nesting": lambda: export(lambda x: nested(lambda y: [y], x + 1, 130), X),
    "nesting of the name": lambda: tarry.export(torch.export.export(deep_module(), (X,))),
    "digits": lambda: export(lambda x, n: x + 1, X, 10**500),
}


@pytest.mark.parametrize("words", UNLOADABLE)
def test_save_refuses_what_load_would(words, tmp_path):
    exported = UNLOADABLE[words]()
    with pytest.raises(ValueError, match=f"cannot be saved: .*{words}.* limit"):
        exported.save(tmp_path / "bundle")
    assert not any(tmp_path.iterdir())


@pytest.fixture(params=["exchange", "two renames"])
def file_system(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(staging, "_exchange", lambda new, old: False)


@pytest.fixture(scope="module")
def adders():
    """Saving these runs no kernel, so a forked process can. They list different files."""

    def adder(amount):
        held = Holds(*(torch.ones(1) for _ in range(amount)))
        exported = tarry.export(torch.export.export(held, (X,)))
        model, listing = exported._functions.model, exported._listing()
        return lambda folder: bundle.write(folder, model, lambda: listing, with_text=True)

    return {amount: adder(amount) for amount in (1, 2, 3)}


def added_by(folder):
    return len(tarry.load(folder).module().state_dict())


def is_killed(call, step):
    """Make the call in a child that is killed before its `step`th operation on a file."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def hook(event, _):
            is_on_file = event == "open" or event.startswith(("os.", "fcntl.", "ctypes.dl"))
            if is_on_file and event != "os.kill" and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(hook)
            call()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_save_killed_at_any_point_loses_and_leaves_nothing(adders, file_system, tmp_path):
    folder, seen = tmp_path / "bundle", []
    adders[1](folder)
    for step in itertools.count():
        if not is_killed(lambda: adders[2](folder), step):
            break
        seen.append(added_by(folder))
        # The next may be killed too, while it clears up.
        is_killed(lambda: adders[2](folder), step // 2)
        assert added_by(folder) in (seen[-1], 2)
        adders[1](folder)
        assert os.listdir(tmp_path) == ["bundle"]
    assert seen == sorted(seen) and set(seen) == {1, 2}


def test_a_save_spares_another_that_is_under_way(adders, file_system, tmp_path, monkeypatch):
    folder, flush = tmp_path / "bundle", bundle._flush

    def save_meanwhile(draft):
        monkeypatch.setattr(bundle, "_flush", flush)
        adders[2](folder)
        assert added_by(folder) == 2

    monkeypatch.setattr(bundle, "_flush", save_meanwhile)
    adders[1](folder)
    assert added_by(folder) == 1 and os.listdir(tmp_path) == ["bundle"]


def test_saves_at_once_all_succeed(adders, file_system, tmp_path):
    barrier = threading.Barrier(len(adders))

    def save(amount):
        barrier.wait()
        for _ in range(30):
            adders[amount](tmp_path / "bundle")

    with ThreadPoolExecutor(len(adders)) as pool:
        list(pool.map(save, adders))
    assert added_by(tmp_path / "bundle") in adders and os.listdir(tmp_path) == ["bundle"]


def test_a_save_clears_no_folder_of_the_users(adders, tmp_path):
    prefix = staging._prefix(tmp_path / "bundle")
    files = [".bundle-0123456789ab/tarry.json", f"{prefix}mine/lock", "elsewhere/lock"]
    files += [f"{prefix}{'0' * 12}/lock", f"{prefix}{'0' * 12}/notes", f"{prefix}{'1' * 12}/new/a"]
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    (tmp_path / f"{prefix}{'2' * 12}").symlink_to("elsewhere")
    adders[1](tmp_path / "bundle")
    assert all((tmp_path / file).exists() for file in files)


def test_a_file_system_without_locks_takes_a_save(adders, tmp_path, monkeypatch):
    def refuse(file, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    adders[1](tmp_path / "bundle")
    assert added_by(tmp_path / "bundle") == 1 and os.listdir(tmp_path) == ["bundle"]
