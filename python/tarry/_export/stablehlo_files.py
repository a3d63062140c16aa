"""The `functions` folder of a bundle, in the layout that PyTorch/XLA wrote and reads."""

import json
import re
from pathlib import Path
from typing import Any

import torch

from _tarry.torch_internals.aliases import pytree
from tarry._export.model import Listing, Model

_DTYPES = {"i1": "bool", "ui8": "uint8", "bf16": "bfloat16"}


def _signature(text: str) -> dict[str, Any]:
    *shape, element = text.split("x")
    dtype = _DTYPES.get(element) or {"i": "int", "f": "float"}[element[0]] + element[1:]
    return {"shape": [*map(int, shape)], "dtype": dtype, "dynamic_dims": []}


def _dumps(spec: pytree.TreeSpec) -> str | None:
    try:
        return pytree.treespec_dumps(spec)
    except (NotImplementedError, TypeError):
        return None


def bytecode(text: str) -> bytes | None:
    try:
        from jaxlib.mlir.dialects import stablehlo
    except ImportError:
        return None
    # The newest that every consumer of the last three months reads.
    requirement = stablehlo.StablehloCompatibilityRequirement.WEEK_12
    version = stablehlo.get_version_from_compatibility_requirement(requirement)
    serialised: bytes = stablehlo.serialize_portable_artifact_str(text, version)
    return serialised


def write(folder: Path, model: Model, listing: Listing, files: list[str]) -> None:
    """`files` says where each entry of the state is."""

    def location(place: int) -> dict[str, Any]:
        if place >= len(files):
            return {"type_": "input_arg", "position": place - len(files), "name": ""}
        kind, _, name = files[place].partition("/")
        if kind == "constants":
            return {"type_": "constant", "position": int(name), "name": ""}
        return {"type_": "parameter", "position": -1, "name": name}

    def described(tensor: torch.Tensor) -> dict[str, Any]:
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"shape": list(tensor.shape), "dtype": dtype, "dynamic_dims": []}

    locations = [*map(location, listing.parameters)]
    if listing.takes_seed:
        locations.append({**location(len(listing.inputs)), "name": "seed"})
    header = next(line for line in listing.text.splitlines() if "@main" in line)
    inputs, outputs = (re.findall(r"tensor<(\w+)>", part) for part in header.split("->"))
    meta = {
        "name": "forward",
        "stablehlo_version": "0.0.0",
        "input_signature": [*map(_signature, inputs)],
        "output_signature": [*map(_signature, outputs)],
        "input_locations": locations,
        "unused_inputs": [
            [location(place), described(value)]
            for place, value in enumerate(listing.inputs)
            if place >= len(files)
            and place not in listing.parameters
            and isinstance(value, torch.Tensor)
        ],
        "input_pytree_spec": _dumps(model.in_spec),
        "output_pytree_spec": _dumps(model.out_spec),
    }
    folder.mkdir()
    (folder / "forward.mlir").write_text(listing.text)
    (folder / "forward.meta").write_text(json.dumps(meta, indent=1))
    # PyTorch/XLA needs this file, and StableHLO's reader takes text as well.
    (folder / "forward.bytecode").write_bytes(bytecode(listing.text) or listing.text.encode())
