"""What a program assumed of its dynamic sizes besides their ranges, as trees that JSON can hold."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

# By the name of SymPy's class.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "And": lambda *parts: all(parts),
    "Or": lambda *parts: any(parts),
    "Not": operator.not_,
    "Max": max,
    "Min": min,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "FloorDiv": operator.floordiv,
    "Pow": lambda base, exponent: base ** min(exponent, 64),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
}


def _tree(expression: Any) -> Any:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return str(expression)
    name = type(expression).__name__
    if name not in _FUNCTIONS:
        raise NotImplementedError(name)
    return [name, *map(_tree, expression.args)]


def assumed(sizes: list[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each condition's text and tree."""
    symbolic = [size for size in sizes if isinstance(size, torch.SymInt)]
    if not symbolic:
        return
    environment = symbolic[0].node.shape_env
    for condition in dict.fromkeys(environment.replace(g.expr) for g in environment.guards):
        try:
            yield str(condition), _tree(condition)
        except NotImplementedError:
            continue


def evaluate(tree: Any, symbols: dict[str, int]) -> Any:
    """Raise KeyError for a symbol that has no value."""
    if isinstance(tree, list):
        return _FUNCTIONS[tree[0]](*(evaluate(part, symbols) for part in tree[1:]))
    return symbols[tree] if isinstance(tree, str) else tree
