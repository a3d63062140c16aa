"""A saved program: StableHLO, weights, and `tarry.json`, which is all that `load` needs besides."""

import ctypes
import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from tarry._export import arrays, codec, memory, stablehlo_files
from tarry._export.model import Listing, Model, State

VERSION = 2
MANIFEST = "tarry.json"
_FIELDS = ("graph", "inputs", "ranges", "conditions", "names", "in_spec", "out_spec")
_FIELDS_SINCE_2 = ("late_writes",)
_FOLDERS = ("functions", "data", "constants")


def _canonical(body: Any) -> str:
    return arrays.digest(json.dumps(body, sort_keys=True, allow_nan=False).encode())


def _write_into(folder: Path, model: Model, listing: Listing | None, with_text: bool) -> None:
    body = {name: codec.encode(getattr(model, name)) for name in (*_FIELDS, *_FIELDS_SINCE_2)}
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
    plain = {i: e.value for i, e in enumerate(model.state) if memory.is_plain(e.value)}
    for i, placement in zip(plain, memory.placements([*plain.values()]), strict=True):
        entries[i]["placement"] = list(placement)
    body["state"] = entries
    if listing is not None:
        stablehlo_files.write(
            folder / "functions", model, listing, [each["file"] for each in entries]
        )
        if not with_text:
            (folder / "functions" / "forward.mlir").unlink()
        body["further_results"] = [*map(model.name_of, listing.written)]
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


def _own_files(folder: Path) -> set[str]:
    """Those that the folder's manifest lists, or none if that cannot be read."""
    try:
        manifest = json.loads(_content(folder, MANIFEST))
        body = manifest["program"]
        listed = {*body["functions"], *(entry["file"] for entry in body["state"])}
        return {MANIFEST, *listed} if manifest["format"] == "tarry" else set()
    except (ValueError, TypeError, KeyError, RecursionError):
        return set()


def _refuse_other_files(folder: Path, shown_as: object) -> None:
    own = _own_files(folder)

    def others(within: Path) -> Iterator[str]:
        for path in sorted(within.iterdir()):
            name = path.relative_to(folder).as_posix()
            is_folder = path.is_dir() and not path.is_symlink()
            if is_folder and own and name in _FOLDERS:
                yield from others(path)
            elif is_folder or name not in own:
                yield name

    if folder.exists() and (other := next(others(folder), None)):
        raise FileExistsError(f"{shown_as} has {other} in it, and saving replaces only a bundle")


def write(
    folder: str | os.PathLike[str],
    model: Model,
    make_listing: Callable[[], Listing],
    with_text: bool,
) -> None:
    target = Path(folder).resolve()
    _refuse_other_files(target, folder)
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
        # Writing may have taken minutes, in which another program could add a file.
        _refuse_other_files(target, folder)
        if (target / MANIFEST).exists():
            _exchange(draft, target)
        else:
            draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _content(folder: Path, name: str, checksum: str | None = None) -> bytes:
    """A file may be a link to anywhere, as in Hugging Face's cache. Its checksum vouches for it."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{name} leads outside it")
    path = folder / name
    if not path.is_file():
        raise ValueError(f"it is incomplete: {name} is missing")
    with path.open("rb") as file:
        # With a size, since some of the system's files claim to be empty and never end.
        content = file.read(path.stat().st_size)
    if checksum is not None and arrays.digest(content) != checksum:
        raise ValueError(f"{name} is damaged: its checksum is wrong")
    return content


def _read_state(folder: Path, entries: list[dict[str, Any]]) -> list[State]:
    def placement(i: int) -> memory.Placement:
        if "placement" in entries[i]:
            return memory.Placement(*entries[i]["placement"])
        # Without one, as in version 1, a tensor is contiguous and has a block to itself.
        return memory.Placement(-1 - i, 0, torch.empty(entries[i]["shape"], device="meta").stride())

    def parse(entry: dict[str, Any]) -> torch.Tensor:
        content = _content(folder, entry["file"], entry["sha256"])
        return arrays.parse(content, codec.decode(entry["dtype"]), entry["shape"])

    places = [*map(placement, range(len(entries)))]
    values: dict[int, torch.Tensor] = {}
    for block in memory.by_block(places):
        parsed, cpu = [parse(entries[i]) for i in block], torch.device("cpu")
        made = memory.in_one_block(parsed, [places[i] for i in block], cpu)
        for i, value in zip(block, made, strict=True):
            is_parameter = entries[i]["kind"] == "parameter"
            values[i] = torch.nn.Parameter(value, requires_grad=False) if is_parameter else value
    return [State(each["name"], each["kind"], values[each["same_as"]]) for each in entries]


def _read(folder: Path) -> Model:
    text = _content(folder, MANIFEST)
    try:
        manifest = json.loads(text)
        version = manifest["version"] if manifest["format"] == "tarry" else 0
        is_newer = version > VERSION
        is_whole = is_newer or (
            version >= 1 and _canonical(manifest["program"]) == manifest["sha256"]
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
    names = _FIELDS if version == 1 else (*_FIELDS, *_FIELDS_SINCE_2)
    fields = {name: codec.decode(body[name]) for name in names}
    for name, checksum in body["functions"].items():
        _content(folder, name, checksum)
    return Model(state=_read_state(folder, body["state"]), **fields)


def read(folder: str | os.PathLike[str]) -> Model:
    if not Path(folder).is_dir():
        raise FileNotFoundError(f"There is no bundle at {folder}: it is not a folder")
    try:
        return _read(Path(folder).resolve())
    except ValueError as error:
        raise ValueError(f"The bundle {folder} cannot be loaded: {error}.") from None
    except (TypeError, KeyError, IndexError, AttributeError) as error:
        raise ValueError(f"The bundle {folder} cannot be loaded: {MANIFEST} is damaged.") from error
