"""Compiles an exported model to one file, which libtarry runs. src/aot does the work."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from _tarry import engine
from _tarry.graph.function import CPU, Function, sees_storage
from _tarry.graph.nodes import Node
from _tarry.native import DEVICE, C
from _tarry.refusal import Refused
from _tarry.torch_internals import operators
from _tarry.torch_internals.aliases import pytree
from _tarry.torch_internals.exported import fields_of
from tarry._export import memory, staging
from tarry._export.model import Model, TensorInput
from tarry._export.sizes import DynamicSizes

if TYPE_CHECKING:
    from _tarry.jit import Compiler

_MAGIC = b"\x89TARRY\r\n"
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def _targets(given: str | Iterable[str]) -> list[str]:
    known = {each.name: each.name for each in C.targets()} | {"native": C.host_target().name}
    text = given if isinstance(given, str) else ",".join(given)
    names = [*filter(None, re.split(r"[,\s]+", re.sub(r"\s*\+\s*", "+", text)))]
    chosen = []
    for name in names or [""]:
        spelling = name.lower().replace("_", "-").replace("arm64", "aarch64")
        if (target := known.get(spelling)) is None:
            raise ValueError(f"There is no target {name!r}. The targets are {', '.join(known)}")
        chosen.append(target)
    return [*dict.fromkeys(chosen)]


def _load_compiler(name: str) -> "Compiler":
    """No name stands for the JIT of this process, which packs the weights."""
    from _tarry.jit import Compiler

    if not name:
        return engine.load_compiler()
    (target,) = (each for each in C.targets() if each.name == name)
    return Compiler(target, tunes_for_host=name == C.host_target().name)


def _own_memory(model: Model, state: list[Any]) -> list[torch.Tensor]:
    """The state on the CPU, in storages that hold nothing else, since they go into the file."""
    for entry, value in zip(model.state, state, strict=True):
        if not memory.is_plain(value):
            raise Refused(f"{entry.name!r} is not a plain tensor")
    tensors = [each.detach() for each in state]
    for block in memory.by_block(memory.placements(tensors)):
        first = tensors[block[0]]
        is_whole = (
            first.nbytes == first.untyped_storage().nbytes()
            and not memory.has_gaps_or_repeats(first)
        )
        is_alone = all(tensors[i].untyped_storage() is first.untyped_storage() for i in block)
        if not (first.is_cpu and is_whole and is_alone):
            for i, copy in zip(block, memory.copies([tensors[i] for i in block], CPU), strict=True):
                tensors[i] = copy
    return tensors


def _output_names(spec: pytree.TreeSpec, prefix: str = "") -> Iterator[str]:
    """Like `logits`, or `hidden_states.0`."""
    if spec.is_leaf():
        yield prefix or "0"
        return
    children, keys = spec.children(), spec.context
    if isinstance(keys, type) and issubclass(keys, tuple):
        keys = fields_of(keys)
    if not isinstance(keys, list) or len(keys) != len(children):
        keys = range(len(children))
    for key, child in zip(keys, children, strict=True):
        yield from _output_names(child, f"{prefix}.{key}" if prefix else str(key))


def _described(node: Node) -> str:
    _, file, line = node.place
    return f"{operators.name(node.target)} at {file}:{line}"


class _Recorder:
    def __init__(self, model: Model, state: list[torch.Tensor], sizes: DynamicSizes) -> None:
        self._model, self._state, self._sizes = model, state, sizes
        self.description = C.ModelDescription(state, sees_storage(model.graph))
        names = _output_names(model.out_spec)
        for name, output in zip(names, model.graph.outputs, strict=True):
            if output is not None and not isinstance(output, str):
                self.description.add_result(name)
        inputs = enumerate(model.inputs, len(state))
        orders = {
            i: each.order for i, each in inputs if isinstance(each, TensorInput) and each.order
        }
        self._record = Function(model.graph, CPU, moves=True).recorder(orders)

    def __call__(self, sizes: list[int]) -> C.RecordedModel | tuple[str, bool]:
        """Return a recording, or else why there is none and whether eager raises there too."""
        try:
            arguments = self._sizes.arguments(sizes, "meta")
            tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
            return self.description.record(tensors, lambda given: self._trace(given, arguments))
        except Refused as refusal:
            if refusal.position < 0:
                return str(refusal), False
            return f"in {_described(self._model.graph.nodes[refusal.position])}, {refusal}", False
        except (ArithmeticError, AssertionError, IndexError, RuntimeError, ValueError) as error:
            return str(error).partition("\n")[0], True

    def _trace(self, stand_ins: list[torch.Tensor], arguments: list[Any]) -> list[torch.Tensor]:
        held = len(self._state)
        rest = iter(stand_ins[held:])
        given = [next(rest) if isinstance(each, torch.Tensor) else each for each in arguments]
        return [
            each.clone(memory_format=torch.contiguous_format)
            if isinstance(each, torch.Tensor)
            else torch.full((), each, dtype=_NUMBER_DTYPES[type(each)], device=DEVICE)
            for each in self._record([*stand_ins[:held], *given])
            if each is not None and not isinstance(each, str)
        ]


def _refuse_ops_that_need_values(model: Model) -> None:
    for node in model.graph.all_nodes():
        if node.is_eager:
            raise Refused(f"{_described(node)} needs values while the model runs")


def _check_replaceable(path: Path, shown_as: object) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) in (b"", _MAGIC):
                return
    if path.exists():
        raise FileExistsError(
            f"{shown_as} is there already, and compiling replaces only a compiled model"
        )


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[int]:
    """Yield a new file that then takes the path's place, so that one in use is never changed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name[:32]}.{os.urandom(6).hex()}")
    try:
        with draft.open("x+b") as file:
            yield file.fileno()
            os.fsync(file.fileno())
        draft.replace(path)
        staging.sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def write(
    path: str | os.PathLike[str], model: Model, state: list[Any], target: str | Iterable[str]
) -> None:
    targets, file = _targets(target), Path(path).resolve()
    _check_replaceable(file, path)
    try:
        _refuse_ops_that_need_values(model)
        tensors, sizes = _own_memory(model, state), DynamicSizes(model)
        model.check_late_writes([*tensors, *(None for _ in model.inputs)])
        record = _Recorder(model, tensors, sizes)
        sizes.add_to(record.description, tensors)
        with _replacing(file) as descriptor:
            lacking = record.description.compile(
                record, sizes.describe, targets, _load_compiler, descriptor
            )
    except Refused as refusal:
        raise NotImplementedError(f"This program cannot be compiled: {refusal}") from None
    for why in lacking:
        warnings.warn(f"{path} has no program for some sizes: {why}", stacklevel=3)
