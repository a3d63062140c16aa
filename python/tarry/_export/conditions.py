"""What a program assumed of its dynamic sizes besides their ranges, as trees that JSON can hold.

A tree is a number, a symbol's name, or a list of a function's name and its arguments.
"""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

Condition = tuple[str, Any]  # its text, and its tree

# Past this, a power of anything but 0 or 1 is larger than any size.
_MAX_EXPONENT = 64
_SIZE_BITS, _FLOAT_BITS = 65, 1024
_OF_MATH = "ceil floor trunc sqrt log2 sin cos tan sinh cosh tanh asin acos atan"

# Bundles store these names. The capitalised ones are those of SymPy's classes.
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
    "Pow": lambda base, exponent: base ** min(exponent, _MAX_EXPONENT),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "where": lambda test, yes, no: yes if test else no,
    "power": math.pow,
    **{each.__name__: each for each in (abs, float, round)},
    **{name: getattr(operator, name) for name in ("sub", "neg", "truediv", "and_", "or_", "xor")},
    **{name: getattr(math, name) for name in _OF_MATH.split()},
}
_OPERATORS: dict[type, str] = {
    ast.Sub: "sub",
    ast.Mult: "Mul",
    ast.Div: "truediv",
    ast.FloorDiv: "FloorDiv",
    ast.Mod: "Mod",
    ast.Pow: "power",
    ast.USub: "neg",
    ast.Not: "Not",
    ast.And: "And",
    ast.Or: "Or",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.BitXor: "xor",
    ast.Eq: "Equality",
    ast.NotEq: "Unequality",
    ast.Lt: "StrictLessThan",
    ast.LtE: "LessThan",
    ast.Gt: "StrictGreaterThan",
    ast.GtE: "GreaterThan",
}
# By how PyTorch prints a call.
_CALLS = {
    **{f"math.{name}": name for name in _OF_MATH.split()},
    **{f"BitwiseFn_bitwise_{name.strip('_')}": name for name in ("and_", "or_", "xor")},
    "abs": "abs",
    "round": "round",
    "max": "Max",
    "min": "Min",
    "torch.sym_float": "float",
    "torch._sym_sqrt": "sqrt",
}


def _tree(node: ast.expr, symbols: dict[str, str]) -> Any:
    """Raise KeyError for a function, an operator or a symbol that is not known."""

    def call(name: str, *arguments: ast.expr) -> Any:
        return [name, *(_tree(each, symbols) for each in arguments)]

    match node:
        case ast.Constant(int() | float() as value) if math.isfinite(value):
            return value
        case ast.Name(name) if name in symbols:
            return symbols[name]
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(n)) as exponent) if n <= _MAX_EXPONENT:
            return call("Pow", base, exponent)
        case ast.BinOp(_, ast.Add(), _):
            # One call for all the terms, so that a long sum is not a deep tree.
            terms: list[ast.expr] = []
            while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
                terms.append(node.right)
                node = node.left
            return call("Add", node, *reversed(terms))
        case ast.BinOp(left, op, right):
            return call(_OPERATORS[type(op)], left, right)
        case ast.Compare(left, [comparison], [right]):
            return call(_OPERATORS[type(comparison)], left, right)
        case ast.UnaryOp(unary, operand):
            return call(_OPERATORS[type(unary)], operand)
        case ast.BoolOp(connective, parts):
            return call(_OPERATORS[type(connective)], *parts)
        case ast.IfExp(test, yes, no):
            return call("where", test, yes, no)
        case ast.Call(function, arguments, []):
            return call(_CALLS[ast.unparse(function)], *arguments)
    raise KeyError(ast.unparse(node))


def parse(text: str, symbols: dict[str, str]) -> Any:
    """Return the tree of some Python, with its symbols renamed, or None if it has no tree."""
    try:
        return _tree(ast.parse(text, mode="eval").body, symbols)
    except KeyError:
        return None


def encode(guards: list[str], examples: dict[str, int]) -> list[Condition]:
    """`guards` are in Python, and `examples` has the value of each symbol that a call binds.

    A symbol may itself be an expression, such as ``s0*s1``. A guard that cannot be encoded is known
    to hold only for the example, so it fixes every symbol that it may depend on.
    """
    conditions: list[Condition] = []
    compound = [symbol for symbol in examples if not symbol.isidentifier()]
    for text, equals in (*((each, None) for each in guards), *((each, each) for each in compound)):
        syntax = ast.parse(text, mode="eval").body
        try:
            tree = _tree(syntax, {name: name for name in examples})
        except KeyError:
            named = {each.id for each in ast.walk(syntax) if isinstance(each, ast.Name)}
            is_traceable = equals is None and not compound and "L" not in named
            for symbol in [equals] if equals else examples:
                if symbol in named or not is_traceable:
                    value = examples[symbol]
                    why = f"{symbol} == {value}, as in its example, since Tarry cannot check {text}"
                    conditions.append((why, ["Equality", symbol, value]))
        else:
            conditions.append(
                (f"a size of {text}", ["Equality", equals, tree]) if equals else (text, tree)
            )
    return conditions


def most_bits(tree: Any, limit: int) -> int:
    """Bound the length of any integer that evaluating the tree makes, until it passes `limit`."""
    if isinstance(tree, str):
        return _SIZE_BITS
    if isinstance(tree, float):
        return 1
    if not isinstance(tree, list):
        return int.bit_length(tree) or 1
    name, *parts = tree
    bits = [most_bits(part, limit) for part in parts]
    if (largest := max(bits, default=1)) > limit:
        return largest
    match name, parts:
        case "Mul", _:
            return sum(bits)
        case "Pow", [_, exponent]:
            times = exponent if isinstance(exponent, int) else _MAX_EXPONENT
            return max(largest, bits[0] * min(times, _MAX_EXPONENT))
        case "round", [_, digits]:
            # Rounding an integer computes ten to the power of `digits`.
            return largest + 4 * (abs(digits) if isinstance(digits, int) else 2 ** bits[1])
        case "ceil" | "floor" | "trunc" | "round", _:
            return max(largest, _FLOAT_BITS)
    return largest + len(parts).bit_length()


def evaluate(tree: Any, symbols: dict[str, Any]) -> Any:
    if isinstance(tree, list):
        return _FUNCTIONS[tree[0]](*(evaluate(part, symbols) for part in tree[1:]))
    return symbols[tree] if isinstance(tree, str) else tree


def holds(tree: Any, symbols: dict[str, int]) -> bool:
    try:
        return bool(evaluate(tree, symbols))
    except KeyError:
        # A version 1 bundle may have a condition on a stride, which no call binds.
        return True
    except (ArithmeticError, ValueError):
        return False
