"""Runs a workload's function in ONNX Runtime, with all of its optimisations."""

from collections.abc import Callable
from typing import Any

import onnxruntime
import torch


class _Holder(torch.nn.Module):
    """Owns the models that the function closes over, so that their weights are exported."""

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        captured = [cell.cell_contents for cell in function.__closure__ or ()]
        self.models = torch.nn.ModuleList(x for x in captured if isinstance(x, torch.nn.Module))
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


def exported(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
    sessions: list[Any] = []

    def run(x: torch.Tensor) -> torch.Tensor:
        if not sessions:
            # Token ids come in any length.
            varying = None if x.is_floating_point() else [{1: torch.export.Dim.DYNAMIC}]
            program = torch.onnx.export(
                _Holder(function).eval(), (x,), dynamic_shapes=varying, verbose=False
            )
            assert program is not None
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = torch.get_num_threads()
            model = program.model_proto.SerializeToString()
            sessions.append(onnxruntime.InferenceSession(model, options))
        return torch.from_numpy(sessions[0].run(None, {"x": x.numpy()})[0])

    return run
