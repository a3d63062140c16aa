"""A saved program: StableHLO, weights, and `tarry.json`, which is all that `load` needs besides."""

import ctypes
import json
import os
import shutil
import stat
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tarry._export import arrays, codec, stablehlo_files
from tarry._export.model import Model, State
from tarry._export.program import Listing

VERSION = 1
MANIFEST = "tarry.json"
_FIELDS = ("graph", "inputs", "ranges", "conditions", "names", "in_spec", "out_spec")
_OWN = {MANIFEST, "functions", "data", "constants"}


def _canonical(body: Any) -> str:
    return arrays.digest(json.dumps(body, sort_keys=True, allow_nan=False).encode())


def _write_into(folder: Path, model: Model, listing: Listing | None, with_text: bool) -> None:
    body = {name: codec.encode(getattr(model, name)) for name in _FIELDS}
    (folder / "data").mkdir()
    (folder / "constants").mkdir()
    entries: list[dict[str, Any]] = []
    first: dict[int, int] = {}
    for entry in model.state:
        if not isinstance(entry.value, torch.Tensor):
            raise NotImplementedError(
                f"This program cannot be saved: {entry.name} is a script object"
            )
        if entry.kind == "constant":
            file = f"constants/{sum(each['kind'] == 'constant' for each in entries)}"
        else:
            file = f"data/{entry.name.replace('%', '%25').replace('/', '%2F')}"
        entries.append(
            {
                "name": entry.name,
                "kind": entry.kind,
                "file": file,
                "dtype": codec.encode(entry.value.dtype),
                "shape": list(entry.value.shape),
                "sha256": arrays.write(folder / file, entry.value),
                "same_as": first.setdefault(id(entry.value), len(entries)),
            }
        )
    body["state"] = entries
    if listing is not None:
        stablehlo_files.write(
            folder / "functions", model, listing, [each["file"] for each in entries]
        )
        if not with_text:
            (folder / "functions" / "forward.mlir").unlink()
        body["further_results"] = [[*model.state, *model.inputs][i].name for i in listing.written]
    body["functions"] = {
        f"functions/{path.name}": arrays.digest(path.read_bytes())
        for path in sorted(folder.glob("functions/*"))
    }
    manifest = {"format": "tarry", "version": VERSION, "sha256": _canonical(body), "program": body}
    (folder / MANIFEST).write_text(json.dumps(manifest, allow_nan=False))


def _flush(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _exchange(new: Path, old: Path) -> None:
    """Swap two folders, in one step where the file system can."""
    here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is not None and rename(here, bytes(new), here, bytes(old), exchange) == 0:
        return
    aside = new.with_name(new.name + "-old")
    old.rename(aside)
    try:
        new.rename(old)
    except BaseException:
        aside.rename(old)
        raise
    aside.rename(new)


def write(
    folder: str | os.PathLike[str],
    model: Model,
    make_listing: Callable[[], Listing],
    with_text: bool,
) -> None:
    target = Path(folder).resolve()
    present = {path.name for path in target.iterdir()} if target.exists() else set()
    if foreign := sorted(present - _OWN if MANIFEST in present else present):
        raise FileExistsError(f"{folder} has {foreign[0]} in it, and saving replaces only a bundle")
    try:
        listing = make_listing()
    except NotImplementedError as error:
        warnings.warn(f"{error}. So {folder} has none, and only Tarry can run it.", stacklevel=4)
        listing = None
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:64]}-{os.urandom(6).hex()}")
    draft.mkdir()
    try:
        _write_into(draft, model, listing, with_text)
        _flush(draft)
        if present:
            _exchange(draft, target)
        else:
            draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _content(folder: Path, name: str, checksum: str | None = None) -> bytes:
    path = (folder / name).resolve()
    if not path.is_relative_to(folder):
        raise ValueError(f"{name} leads outside it")
    if not path.exists() or not stat.S_ISREG(path.stat().st_mode):
        raise ValueError(f"it is incomplete: {name} is missing")
    content = path.read_bytes()
    if checksum is not None and arrays.digest(content) != checksum:
        raise ValueError(f"{name} is damaged: its checksum is wrong")
    return content


def _read(folder: Path) -> Model:
    text = _content(folder, MANIFEST)
    try:
        manifest = json.loads(text)
        version = manifest["version"] if manifest["format"] == "tarry" else None
        is_newer = version > VERSION  # type: ignore[operator]
        is_whole = is_newer or (
            version == VERSION and _canonical(manifest["program"]) == manifest["sha256"]
        )
    except (ValueError, TypeError, KeyError, RecursionError):
        is_newer = is_whole = False
    if is_newer:
        raise ValueError(
            f"{MANIFEST} has version {version}, which is newer than this Tarry reads ({VERSION})"
        )
    if not is_whole:
        raise ValueError(f"{MANIFEST} is damaged")
    body = manifest["program"]
    fields = {name: codec.decode(body[name]) for name in _FIELDS}
    for name, checksum in body["functions"].items():
        _content(folder, name, checksum)
    state: list[State] = []
    for entry in body["state"]:
        content = _content(folder, entry["file"], entry["sha256"])
        if entry["same_as"] < len(state):
            value = state[entry["same_as"]].value
        else:
            value = arrays.parse(content, codec.decode(entry["dtype"]), entry["shape"])
        state.append(State(entry["name"], entry["kind"], value))
    return Model(state=state, **fields)


def read(folder: str | os.PathLike[str]) -> Model:
    if not Path(folder).is_dir():
        raise FileNotFoundError(f"There is no bundle at {folder}: it is not a folder")
    try:
        return _read(Path(folder).resolve())
    except ValueError as error:
        raise ValueError(f"The bundle {folder} cannot be loaded: {error}.") from None
    except (TypeError, KeyError, IndexError, AttributeError) as error:
        raise ValueError(f"The bundle {folder} cannot be loaded: {MANIFEST} is damaged.") from error
