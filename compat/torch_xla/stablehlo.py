"""`tarry.export` and its bundles, under PyTorch/XLA's names."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

import tarry
from tarry._compat import bytecode, pytree, save_bundle, stablehlo_text
from torch_xla._unsupported import absent_names

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from tarry._compat import Exported

Folder = str | os.PathLike[str]

__getattr__ = absent_names(
    __name__,
    """InputLocation StableHLOFunc StableHLOFunctionMeta StableHLOModelBundle VariableSignature
    VariableType""",
)


@dataclass
class StableHLOExportOptions:
    include_human_readable_text: bool = True
    override_tracing_arguments: tuple[Any, ...] | None = None
    override_tracing_kwargs: dict[str, Any] | None = None
    save_weights: bool = True
    export_weights: bool = True
    # These change nothing: constants are files, ops have their source lines, custom ops are calls.
    inline_all_constant: bool = True
    export_node_metadata: bool = False
    custom_ops_allowed_in_graph: set[str] = field(default_factory=set)


def serialised(text: str) -> bytes:
    if (result := bytecode(text)) is None:
        raise ImportError("StableHLO's bytecode needs jaxlib: run `pip install jaxlib`")
    return result


def _check_method(name: str | None) -> None:
    if name not in (None, "forward"):
        raise KeyError(f"The only method is 'forward', and there is no {name!r}")


class StableHLOGraphModule:
    """An exported program. It runs on the device, wherever its arguments are."""

    def __init__(self, exported: "Exported", options: StableHLOExportOptions | None = None) -> None:
        self._exported, self._options = exported, options or StableHLOExportOptions()
        self._example = (
            tuple(self._options.override_tracing_arguments or ()),
            self._options.override_tracing_kwargs or {},
        )
        # A program that StableHLO cannot express is refused here.
        self._text = stablehlo_text(exported, self._example)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device = tarry.device()
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), (args, kwargs))
        return self._exported.module()(*args, **kwargs)

    def evaluate(self, method_name: str, args: tuple[Any, ...]) -> Any:
        _check_method(method_name)
        return self(*args)

    def get_stablehlo_text(self, method_name: str | None = None) -> str:
        _check_method(method_name)
        return self._text

    def get_stablehlo_bytecode(self, method_name: str | None = None) -> bytes:
        return serialised(self.get_stablehlo_text(method_name))

    def save(self, directory_path: Folder, options: StableHLOExportOptions | None = None) -> None:
        options = options or self._options
        if not options.include_human_readable_text:
            # Without jaxlib there would be no function at all.
            self.get_stablehlo_bytecode()
        save_bundle(
            self._exported, directory_path, self._example, options.include_human_readable_text
        )
        if not (options.save_weights and self._options.export_weights):
            for file in Path(directory_path, "data").iterdir():
                file.unlink()

    @classmethod
    def load(cls, directory_path: Folder) -> Self:
        return cls(tarry.load(directory_path))


def exported_program_to_stablehlo(
    exported_model: "ExportedProgram", options: StableHLOExportOptions | None = None
) -> StableHLOGraphModule:
    return StableHLOGraphModule(tarry.export(exported_model), options)


def save_as_stablehlo(
    exported_model: "ExportedProgram",
    stablehlo_dir: Folder,
    options: StableHLOExportOptions | None = None,
) -> None:
    exported_program_to_stablehlo(exported_model, options).save(stablehlo_dir)


def save_torch_model_as_stablehlo(
    torchmodel: torch.nn.Module,
    args: tuple[Any, ...],
    path: Folder,
    options: StableHLOExportOptions | None = None,
) -> None:
    save_as_stablehlo(torch.export.export(torchmodel, args), path, options)
