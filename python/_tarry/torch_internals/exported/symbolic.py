"""Runs a graph on fake tensors whose sizes are symbols, to learn how its sizes depend on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv


class SymbolicSizes:
    def __init__(self) -> None:
        self._environment = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._environment, allow_non_fake_inputs=True)
        self.names: dict[str, str] = {}  # by SymPy's name for each symbol
        self.expressions: dict[Any, None] = {}  # a set, in order

    def symbol(self, name: str, example: int) -> Any:
        source = ConstantSource(name)
        symbol = self._environment.create_symbol(example, source, DimDynamic.DYNAMIC)
        self.names[str(symbol)] = name
        return self._environment.create_symintnode(symbol, hint=example, source=source)

    def fake(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._mode.from_tensor(tensor.detach(), static_shapes=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._mode, enable_python_dispatcher(), torch.no_grad():
            yield

    def note(self, value: object) -> None:
        """Keep a number's expression, or those of a tensor's extents and of its size."""
        for each in [*value.shape, value.numel()] if isinstance(value, torch.Tensor) else [value]:
            if isinstance(each, torch.SymInt | torch.SymFloat):
                self.expressions[each.node.expr] = None
