"""Spreads tensors over devices, which then run each program together."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch

from _tarry.native import C
from tarry._device import first_use, plugins, tiling
from tarry._distributed import devices as ranks_devices
from tarry._distributed import process_group, replicas, shards

Axis = str | int
# For each dimension of a tensor: no axis, one, or several with the slowest first.
Spec = Sequence[Axis | Sequence[Axis] | None]
_Tensor = TypeVar("_Tensor", bound=torch.Tensor)


def axes_by_dimension(spec: Spec, axes: Sequence[Axis]) -> list[list[int]]:
    """An axis goes by its name or by its number."""
    if not isinstance(spec, tuple | list):
        raise TypeError(
            f"A partition spec is a tuple with an entry for each dimension, not {spec!r}"
        )
    found: list[list[int]] = []
    for entry in spec:
        found.append([])
        for axis in entry if isinstance(entry, tuple | list) else [] if entry is None else [entry]:
            index = list(axes).index(axis) if axis in axes else axis
            is_axis = type(index) is int and 0 <= index < len(axes)
            if not is_axis or any([index in each for each in found]):
                raise ValueError(
                    f"In {spec}, {axis!r} is repeated or is not an axis of the mesh, "
                    f"which has {tuple(axes)}"
                )
            found[-1].append(int(index))
    return found


def tiling_of(
    spec: Spec, axes: Sequence[Axis], sizes: Sequence[int], devices: Sequence[int]
) -> tiling.Tiling:
    named = axes_by_dimension(spec, axes)
    tiles = [math.prod([sizes[axis] for axis in each]) for each in named]
    order = [axis for each in named for axis in each]
    order += [axis for axis in range(len(sizes)) if axis not in order]
    steps = [[i * math.prod(sizes[axis + 1 :]) for i in range(sizes[axis])] for axis in order]
    return tiling.Tiling(tiles, [devices[sum(place)] for place in itertools.product(*steps)])


def global_device_count() -> int:
    return replicas.world_size() if replicas.world_size() > 1 else C.device_count()


def prepare_to_shard() -> None:
    if replicas.world_size() == 1:
        return plugins.prepare_to_shard()
    process_group.join_devices()
    if not ranks_devices.are_joined():
        why = ranks_devices.obstacle() or "ranks share a card, or another has run a program already"
        raise RuntimeError(f"A mesh cannot span these processes: {why}.")
    shards.save_and_load_only_these()


class Mesh:
    """All of the devices, as a grid with named axes.

    In a job of several ranks, those are the ranks' GPUs. Every rank then makes the mesh, before it
    runs any program.

    Args:
        axes: Each axis's name and size, such as ``{"data": 2, "model": 2}``.
        devices: The devices' indices or ranks, in the grid's row-major order. By default they
            count up.

    Example:
        >>> mesh = tarry.Mesh({"data": torch.xla.device_count()})
    """

    def __init__(self, axes: Mapping[str, int], devices: Sequence[int] | None = None) -> None:
        if not isinstance(axes, Mapping) or not all(
            isinstance(name, str) and type(size) is int and size > 0 for name, size in axes.items()
        ):
            raise ValueError(
                f"A mesh takes a positive size for the name of each axis, not {axes!r}"
            )
        first_use.ask()
        count = global_device_count()
        if math.prod(axes.values()) != count:
            raise ValueError(
                f"The mesh {dict(axes)} has {math.prod(axes.values())} places for {count} "
                f"device{'s' * (count != 1)}. On the CPU, CPU_NUM_DEVICES says how many there are."
            )
        self._axes = dict(axes)
        self._devices = [int(each) for each in (range(count) if devices is None else devices)]
        if sorted(self._devices) != list(range(count)):
            raise ValueError(f"devices must have each of 0 to {count - 1} once, but is {devices}")
        prepare_to_shard()

    def __repr__(self) -> str:
        return f"Mesh({self._axes}, {self._devices})"

    def _tiling(self, spec: Spec) -> tiling.Tiling:
        return tiling_of(spec, list(self._axes), list(self._axes.values()), self._devices)


def check_fit(tensor: torch.Tensor, spec: Spec) -> None:
    if len(spec) != tensor.dim():
        raise ValueError(
            f"{spec} needs an entry for each of {tensor.dim()} dimensions, "
            f"as in {tuple(tensor.shape)}"
        )


def shard(tensor: _Tensor, mesh: Mesh, spec: Spec) -> _Tensor:
    """Cut a tensor into tiles over a mesh, and return it.

    The tensor keeps its shape and its values, and stays sharded through updates in place. A
    parameter's gradient and optimizer state follow it. XLA shards the rest of a program, and adds
    the collectives.

    Args:
        tensor: A tensor on the device.
        mesh: The devices.
        spec: For each dimension, the axis or axes of the mesh to cut it along, or None.

    Example:
        >>> mesh = tarry.Mesh({"data": torch.xla.device_count()})
        >>> tarry.shard(torch.ones(8, 3).to("xla"), mesh, ("data", None)).shape
        torch.Size([8, 3])
    """
    chosen = mesh._tiling(spec)
    check_fit(tensor, spec)
    if tensor.device.type != "xla" or tensor.layout != torch.strided:
        raise ValueError(
            f"Only a dense tensor on the xla device can be sharded, and this is a {tensor.layout} "
            f"one on {tensor.device}"
        )
    if torch.compiler.is_compiling():
        tiling.apply_in_graph(tensor, list(chosen.tiles), list(chosen.devices))
    elif tensor.numel() == 0 or tiling.covers_its_storage(tensor):
        tiling.apply(tensor, chosen)
    else:
        raise ValueError(
            "This tensor is a slice or an expansion of another, with which it shares its sharding. "
            "Shard that one, or a copy such as tensor.clone()."
        )
    return tensor


def joined(part: torch.Tensor, cuts: tiling.Tiling) -> torch.Tensor:
    """Return the sharded tensor of which this process's devices hold `part`."""
    part = part.detach().cpu().contiguous()
    if ranks_devices.are_joined() and math.prod(cuts.tiles) > 1:
        shape = [size * count for size, count in zip(part.shape, cuts.tiles, strict=True)]
        whole = torch.empty(shape, dtype=part.dtype, device="xla")
        if whole.numel() > 0:
            shards.write(whole, cuts, part)
    else:
        tiling.apply(whole := part.to("xla"), cuts)
    return whole


def from_local(tensor: torch.Tensor, mesh: Mesh, spec: Spec) -> torch.Tensor:
    """Return a sharded tensor, given only the part that this process's devices hold.

    Every rank calls it, with tensors of one shape. Ranks that hold copies of one shard give the
    same values, or its first use raises. In a single process, the part is the whole.

    Args:
        tensor: This rank's shard, on any device. The result is a copy, with no gradient.
        mesh: The devices.
        spec: As for `shard`.

    Example:
        >>> mesh = tarry.Mesh({"data": torch.xla.device_count()})
        >>> tarry.from_local(torch.ones(8, 3), mesh, ("data", None)).shape
        torch.Size([8, 3])
    """
    check_fit(tensor, spec)
    return joined(tensor, mesh._tiling(spec))
