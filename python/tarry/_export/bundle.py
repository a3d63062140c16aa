"""A saved program: StableHLO, weights, and `tarry.json`, which is all that `load` needs besides."""

import contextlib
import itertools
import json
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from _tarry.graph.nodes import Graph
from tarry._export import arrays, codec, limits, memory, stablehlo_files, staging
from tarry._export.model import Listing, Model, State

VERSION = 2
MANIFEST = "tarry.json"
_FIELDS = ("graph", "inputs", "ranges", "conditions", "names", "in_spec", "out_spec")
_FIELDS_SINCE_2 = ("late_writes",)
_FOLDERS = ("functions", "data", "constants")
_TOO_DEEP = f"the depth of nesting is past the limit of {limits.MAX_NESTING}, or of Python's stack"


def _canonical(body: Any) -> str:
    return arrays.digest(json.dumps(body, sort_keys=True, allow_nan=False).encode())


def _entries(state: list[State]) -> list[dict[str, Any]]:
    """Describe the state for the manifest, all but the checksums."""
    entries: list[dict[str, Any]] = []
    first: dict[int, int] = {}
    constants = itertools.count()
    for entry in state:
        is_tensor = isinstance(entry.value, torch.Tensor)
        if why := arrays.obstacle(entry.value) if is_tensor else "is a script object":
            raise NotImplementedError(f"This program cannot be saved: {entry.name} {why}")
        if entry.kind == "constant":
            file = f"constants/{next(constants)}"
        else:
            file = f"data/{entry.name.replace('%', '%25').replace('/', '%2F')}"
        entries.append(
            {
                "name": entry.name,
                "kind": entry.kind,
                "file": file,
                "dtype": codec.encode(entry.value.dtype),
                "shape": list(entry.value.shape),
                "same_as": first.setdefault(id(entry.value), len(entries)),
            }
        )
    plain = {i: e.value for i, e in enumerate(state) if memory.is_plain(e.value)}
    for i, placement in zip(plain, memory.placements([*plain.values()]), strict=True):
        entries[i]["placement"] = list(placement)
    return entries


def _describe(model: Model) -> dict[str, Any]:
    """Return the manifest's body, less its checksums. Raise if `load` would refuse it."""
    try:
        body = {name: codec.encode(getattr(model, name)) for name in (*_FIELDS, *_FIELDS_SINCE_2)}
        body["state"] = _entries(model.state)
        limits.parse_json(json.dumps({"program": body}).encode())
    except RecursionError:
        raise limits.Exceeded(_TOO_DEEP) from None
    limits.check_program(model)
    _plan_state(body["state"], model.graph)
    return body


def _write_into(
    folder: Path, body: dict[str, Any], model: Model, listing: Listing | None, with_text: bool
) -> None:
    (folder / "data").mkdir()
    (folder / "constants").mkdir()
    entries = body["state"]
    for entry, held in zip(entries, model.state, strict=True):
        entry["sha256"] = arrays.write(folder / entry["file"], held.value)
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
    for name in (MANIFEST, *body["functions"]):
        _size(folder, name, limits.MAX_TEXT_BYTES)


def _flush(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        staging.sync(path)


def _own_files(folder: Path) -> set[str]:
    """Those that the folder's manifest lists, or none if that cannot be read."""
    try:
        manifest = limits.parse_json(_content(folder, MANIFEST, limits.MAX_TEXT_BYTES))
        body = manifest["program"]
        listed = {*body["functions"], *(entry["file"] for entry in body["state"])}
        return {MANIFEST, *listed} if manifest["format"] == "tarry" else set()
    except (ValueError, TypeError, KeyError):
        return set()


def _other_file(folder: Path) -> str | None:
    own = _own_files(folder)

    def others(within: Path) -> Iterator[str]:
        for path in sorted(within.iterdir()):
            name = path.relative_to(folder).as_posix()
            is_folder = path.is_dir() and not path.is_symlink()
            if is_folder and own and name in _FOLDERS:
                yield from others(path)
            elif is_folder or name not in own:
                yield name

    return next(others(folder), None)


def _refuse_other_files(folder: Path, shown_as: object) -> None:
    # A concurrent `save` may replace the bundle between the reading of its manifest and its files.
    while folder.exists():
        with contextlib.suppress(FileNotFoundError):
            before = folder.stat()
            if (other := _other_file(folder)) is None:
                return
            after = folder.stat()
            if (before.st_ino, before.st_ctime_ns) == (after.st_ino, after.st_ctime_ns):
                raise FileExistsError(
                    f"{shown_as} has {other} in it, and saving replaces only a bundle"
                )


def write(
    folder: str | os.PathLike[str],
    model: Model,
    make_listing: Callable[[], Listing],
    with_text: bool,
) -> None:
    target = Path(folder).resolve()
    _refuse_other_files(target, folder)
    try:
        body = _describe(model)
        try:
            listing = make_listing()
        except NotImplementedError as error:
            message = f"{error}. So {folder} has none, and only Tarry can run it."
            warnings.warn(message, stacklevel=4)
            listing = None
        with staging.staged(target) as draft:
            _write_into(draft, body, model, listing, with_text)
            _flush(draft)
            # Writing may have taken minutes, in which another program could add a file.
            _refuse_other_files(target, folder)
            staging.commit(draft, target)
    except limits.Exceeded as error:
        raise ValueError(f"This program cannot be saved: {error}.") from None


def _stat(folder: Path, name: str) -> os.stat_result:
    """A file may be a link to anywhere, as in Hugging Face's cache. Its checksum vouches for it."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{name} leads outside it")
    if not (folder / name).is_file():
        raise ValueError(f"it is incomplete: {name} is missing")
    return (folder / name).stat()


def _size(folder: Path, name: str, limit: int) -> int:
    size = _stat(folder, name).st_size
    limits.check(f"the number of bytes in {name}", size, limit)
    return size


def _content(folder: Path, name: str, limit: int, checksum: str | None = None) -> bytes:
    # With a size, since some of the system's files claim to be empty and never end.
    size = _size(folder, name, limit)
    with (folder / name).open("rb") as file:
        content = file.read(size)
    if checksum is not None and arrays.digest(content) != checksum:
        raise ValueError(f"{name} is damaged: its checksum is wrong")
    return content


def _check_rereads(folder: Path, names: list[str]) -> None:
    files = [_stat(folder, name) for name in names]
    distinct = {(file.st_dev, file.st_ino, file.st_size) for file in files}
    limits.check(
        "the number of bytes to read, with each file counted for every name that it has,",
        sum(file.st_size for file in files),
        limits.MAX_REREADS * sum(size for _, _, size in distinct),
    )


def _plan_state(
    entries: list[dict[str, Any]], graph: Graph
) -> tuple[list[torch.Tensor], dict[int, memory.Placement]]:
    """Return each entry as a meta tensor, and the place of each that is not the same as another."""
    metas, saved = [], {}
    for i, entry in enumerate(entries):
        limits.check_name(entry["name"])
        limits.check_shape(entry["name"], entry["shape"])
        metas.append(torch.empty(entry["shape"], dtype=codec.decode(entry["dtype"]), device="meta"))
        if entry["same_as"] == i:
            # Without a placement, as in version 1, a tensor is contiguous and alone in its block.
            saved[i] = memory.Placement(*entry.get("placement", (-1 - i, 0, metas[i].stride())))
    places = limits.affordable_placements(
        [entries[i]["name"] for i in saved], [metas[i] for i in saved], [*saved.values()], graph
    )
    return metas, dict(zip(saved, places, strict=True))


def _read_state(folder: Path, entries: list[dict[str, Any]], graph: Graph) -> list[State]:
    metas, places = _plan_state(entries, graph)

    def parse(i: int) -> torch.Tensor:
        file, most = entries[i]["file"], metas[i].nbytes + arrays.MAX_HEADER_BYTES
        content = _content(folder, file, most, entries[i]["sha256"])
        try:
            return arrays.parse(content, metas[i].dtype, entries[i]["shape"])
        except ValueError as error:
            raise ValueError(f"{file} is damaged: {error}") from None

    for i in range(len(entries)):
        if i not in places:
            parse(i)  # Tarry has no use for a tied weight's second file, but other readers do.
    values: dict[int, torch.Tensor] = {}
    numbers, cpu = list(places), torch.device("cpu")
    for positions in memory.by_block([*places.values()]):
        block = [numbers[position] for position in positions]
        made = memory.in_one_block([*map(parse, block)], [places[i] for i in block], cpu)
        for i, value in zip(block, made, strict=True):
            is_parameter = entries[i]["kind"] == "parameter"
            values[i] = torch.nn.Parameter(value, requires_grad=False) if is_parameter else value
    return [State(each["name"], each["kind"], values[each["same_as"]]) for each in entries]


def _read(folder: Path) -> Model:
    text = _content(folder, MANIFEST, limits.MAX_TEXT_BYTES)
    try:
        manifest = limits.parse_json(text)
        version = manifest["version"] if manifest["format"] == "tarry" else 0
        is_newer = version > VERSION
        is_whole = is_newer or (
            version >= 1 and _canonical(manifest["program"]) == manifest["sha256"]
        )
    except limits.Exceeded:
        raise
    except (ValueError, TypeError, KeyError):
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
    entries = body["state"]
    model = Model(state=[State(each["name"], each["kind"], None) for each in entries], **fields)
    limits.check_program(model)
    _check_rereads(folder, [MANIFEST, *body["functions"], *(each["file"] for each in entries)])
    for name, checksum in body["functions"].items():
        _content(folder, name, limits.MAX_TEXT_BYTES, checksum)
    model.state = _read_state(folder, entries, model.graph)
    return model


def read(folder: str | os.PathLike[str]) -> Model:
    source = staging.current(Path(folder).resolve())
    if not source.is_dir():
        raise FileNotFoundError(f"There is no bundle at {folder}: it is not a folder")
    try:
        return _read(source)
    except RecursionError:
        raise ValueError(f"The bundle {folder} cannot be loaded: {_TOO_DEEP}.") from None
    except ValueError as error:
        raise ValueError(f"The bundle {folder} cannot be loaded: {error}.") from None
    except (TypeError, KeyError, IndexError, AttributeError, OverflowError) as error:
        raise ValueError(f"The bundle {folder} cannot be loaded: {MANIFEST} is damaged.") from error
