"""AOTAutograd turns a write to a view of a view into a copy for each. This makes them one."""

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
_VIEW_OF = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}


def _scatter_within(base: torch.Tensor, update: torch.Tensor, path: Any) -> torch.Tensor:
    # Unlike clone, this keeps strides that have gaps, as the ops that it stands for do.
    result = view = torch.slice_scatter(base, base)
    for is_slice, settings in path:
        view = (aten.slice.Tensor if is_slice else aten.select.int)(view, *settings)
    view.copy_(update)
    return result


def _is_scatter(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.target in _VIEW_OF and not node.kwargs


def merge_nested(graph: fx.Graph) -> None:
    for outer in reversed(graph.nodes):
        path: list[tuple[bool, Any]] = []
        node = outer
        while _is_scatter(node):
            base, update, *settings = node.args
            path.append((node.target is aten.slice_scatter.default, settings))
            view = update.args[0] if _is_scatter(update) else None
            if not isinstance(view, fx.Node) or view.kwargs:
                break
            if (view.target, view.args) != (_VIEW_OF[node.target], (base, *settings)):
                break
            node = update
        if len(path) > 1:
            outer.target, outer.args = _scatter_within, (outer.args[0], node.args[1], path)
