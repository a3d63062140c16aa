"""Puts a traced call's custom ops and effects on its tape.

Left alone, they run as they are called, which a replay would skip. Once a function is known to have
some, they become calls that the program makes, as they do under `torch.compile`.
"""

from typing import Any

import torch

from _tarry.graph import effects
from _tarry.graph.host_calls import HostCall
from _tarry.graph.nodes import Node, leaves
from _tarry.native import DEVICE, C, is_on_device
from _tarry.refusal import Refused
from _tarry.torch_internals import modes, operators
from _tarry.torch_internals.frames import untraced


def unrecorded_ops(names: set[str]) -> list[operators.OpOverload]:
    """Pick them from the unusual ops that a recording has seen."""
    return [
        op
        for op in map(operators.find, sorted(names))
        if op is not None
        and (effects.is_effect(op) or (effects.is_custom(op) and not operators.is_composite(op)))
    ]


class HostCalls:
    """Those of one function."""

    def __init__(self) -> None:
        self._calls: dict[operators.OpOverload, HostCall] = {}
        self.refusal: str | None = None

    def learn(self, names: set[str]) -> bool:
        """Return whether all were known, and so are on the tape."""
        new = [op for op in unrecorded_ops(names) if op not in self._calls]
        for op in new:
            node = Node(op, (), {}, is_effect=effects.is_effect(op), device=torch.device(DEVICE))
            self._calls[op] = HostCall(node, op)
        return not new

    def mode(self) -> modes.Redirect | None:
        if not self._calls or self.refusal:
            return None
        return modes.Redirect({op: self._recorder(op) for op in self._calls})

    def _recorder(self, op: operators.OpOverload) -> Any:
        @untraced
        def record(*args: Any, **kwargs: Any) -> Any:
            try:
                if not all(map(is_on_device, leaves((args, kwargs), torch.Tensor))):
                    raise Refused(f"{op.name()} is given a tensor that is not on the device")
                results = self._calls[op](*args, **kwargs)
            except Refused as why:
                self.refusal = str(why)
                return op(*args, **kwargs)
            # The function's next line may depend on the op's effects.
            C.sync()
            C.wait()
            return results

        return record
