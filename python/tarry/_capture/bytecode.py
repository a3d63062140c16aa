"""Tells the call tracer what each instruction does, and where on the stack its operands are.

The depth of the stack before an instruction is the same however it is reached, so it is worked out
once. An instruction that is not listed here is refused when it runs.
"""

import dis
import importlib.util
import inspect
import itertools
import types
import typing
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch

from _tarry.native import C
from _tarry.torch_internals import modes, purity
from _tarry.torch_internals.frames import UNTRACED
from _tarry.torch_internals.purity import is_for_checkpoint
from tarry._device import device_module

__all__ = ["UNTRACED", "code_of", "is_for_checkpoint", "modules_imported_by"]

Action = C.Action


class _Meaning(NamedTuple):
    action: C.Action
    operands: int | Callable[[int], int] = 0  # how many, perhaps by the instruction's argument
    uses: str = "-"  # see functions.py


def _each(names: str, meaning: _Meaning) -> dict[str, _Meaning]:
    return dict.fromkeys(names.split(), meaning)


# These move values between the stack, variables and containers that the call has made.
_HARMLESS = """
    NOP RESUME CACHE KW_NAMES PRECALL PUSH_NULL POP_TOP COPY SWAP IS_OP LOAD_CONST RETURN_CONST
    LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR LOAD_FAST_LOAD_FAST STORE_FAST DELETE_FAST
    STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST LOAD_CLOSURE MAKE_CELL COPY_FREE_VARS MAKE_FUNCTION
    SET_FUNCTION_ATTRIBUTE BUILD_TUPLE BUILD_LIST BUILD_SLICE BUILD_STRING BUILD_CONST_KEY_MAP
    LIST_APPEND LIST_TO_TUPLE JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT
    POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
    POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE END_FOR END_SEND CLEANUP_THROW
    RETURN_VALUE RETURN_GENERATOR YIELD_VALUE PUSH_EXC_INFO POP_EXCEPT RERAISE WITH_EXCEPT_START
    LOAD_ASSERTION_ERROR
"""
_TRUTH = """
    TO_BOOL UNARY_NOT POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP
    POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_TRUE
    POP_JUMP_BACKWARD_IF_FALSE GET_LEN
"""
_LISTING = """
    GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND DICT_UPDATE DICT_MERGE
    CHECK_EXC_MATCH BEFORE_WITH
"""
_MEANINGS = {
    **_each(_HARMLESS, _Meaning(Action.compute)),
    **_each(_TRUTH, _Meaning(Action.compute, 1, "l")),
    **_each(_LISTING, _Meaning(Action.compute, 1, "c")),
    **_each("MATCH_SEQUENCE MATCH_MAPPING", _Meaning(Action.compute, 1, "t")),
    **_each("UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT", _Meaning(Action.compute, 1, "d")),
    **_each("COMPARE_OP MATCH_KEYS", _Meaning(Action.compute, 2, "d")),
    **_each("FORMAT_SIMPLE CONVERT_VALUE SET_ADD SET_UPDATE", _Meaning(Action.compute, 1, "h")),
    **_each("BINARY_OP FORMAT_WITH_SPEC", _Meaning(Action.compute, 2, "h")),
    **_each("LOAD_ATTR LOAD_METHOD IMPORT_FROM", _Meaning(Action.load_attribute, 1)),
    "FORMAT_VALUE": _Meaning(Action.compute, lambda flags: 2 if flags & 4 else 1, "h"),
    "BUILD_SET": _Meaning(Action.compute, lambda count: count, "h"),
    "BUILD_MAP": _Meaning(Action.compute, lambda count: 2 * count),
    "MAP_ADD": _Meaning(Action.compute, 2, "d-"),
    "RAISE_VARARGS": _Meaning(Action.compute, lambda count: count, "c"),
    "BINARY_SLICE": _Meaning(Action.compute, 3, "cd"),
    "STORE_SLICE": _Meaning(Action.compute, 4, "dcd"),
    "DELETE_SUBSCR": _Meaning(Action.compute, 2, "cd"),
    "FOR_ITER": _Meaning(Action.iterate, 1),
    "SEND": _Meaning(Action.iterate, 2),
    "BINARY_SUBSCR": _Meaning(Action.load_item, 2),
    "CONTAINS_OP": _Meaning(Action.load_item, 2, "d"),
    "STORE_SUBSCR": _Meaning(Action.store_item, 3),
    "LOAD_SUPER_ATTR": _Meaning(Action.load_super_attribute, 3),
    "STORE_ATTR": _Meaning(Action.store_attribute, 2),
    "DELETE_ATTR": _Meaning(Action.delete_attribute, 1),
    "LOAD_GLOBAL": _Meaning(Action.load_global),
    "STORE_GLOBAL": _Meaning(Action.store_global, 1),
    "LOAD_DEREF": _Meaning(Action.load_cell),
    "STORE_DEREF": _Meaning(Action.store_cell, 1),
    "DELETE_DEREF": _Meaning(Action.store_cell),
    "IMPORT_NAME": _Meaning(Action.import_module, 2),
    "CALL": _Meaning(Action.call, lambda count: count + 2),
    "CALL_KW": _Meaning(Action.call_with_names, lambda count: count + 3),
    "CALL_FUNCTION_EX": _Meaning(Action.call_unpacked, lambda flags: 3 + (flags & 1)),
}
_PURE_INTRINSICS = ("LIST_TO_TUPLE", "UNARY_POSITIVE", "STOPITERATION_ERROR")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_JUMPS = frozenset(dis.hasjrel)


def _meaning_of(instruction: dis.Instruction) -> _Meaning:
    if instruction.opname == "CALL_INTRINSIC_1" and instruction.argrepr.endswith(_PURE_INTRINSICS):
        return _Meaning(Action.compute, 1, "d" if "POSITIVE" in instruction.argrepr else "-")
    # A bare `raise` may raise what the caller is handling.
    if instruction.opname == "RAISE_VARARGS" and instruction.arg == 0:
        return _Meaning(Action.refuse)
    meaning = _MEANINGS.get(instruction.opname, _Meaning(Action.refuse))
    if instruction.opname == "BUILD_MAP":
        return meaning._replace(uses="d-" * instruction.argval or "-")
    return meaning


def _stack_effect(instruction: dis.Instruction, jumps: bool) -> int:
    # `dis` has what the compiler books, which for these is not what happens in every release.
    if instruction.opname == "CALL":
        return -1 - int(instruction.argval)
    if instruction.opname in ("PRECALL", "RETURN_GENERATOR"):
        return int(instruction.opname == "RETURN_GENERATOR")
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jumps)


def _depths(
    bytecode: dis.Bytecode, instructions: dict[int, dis.Instruction], following: dict[int, int]
) -> dict[int, int]:
    """Return the depth of the stack before each instruction that can be reached, by offset."""
    handlers = bytecode.exception_entries  # type: ignore[attr-defined]
    pending = [(0, 0), *((each.target, each.depth + each.lasti + 1) for each in handlers)]
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        if offset in depths or offset not in instructions:
            continue
        depths[offset], instruction = depth, instructions[offset]
        if instruction.opcode in _JUMPS:
            pending.append((instruction.argval, depth + _stack_effect(instruction, True)))
        if instruction.opname not in _ENDS + _ALWAYS_JUMPS:
            pending.append((following[offset], depth + _stack_effect(instruction, False)))
    return depths


def _argument_of(instruction: dis.Instruction) -> int:
    """For an item, this is the place of its container among the operands."""
    if instruction.opname in ("BINARY_SUBSCR", "CONTAINS_OP"):
        return int(instruction.opname == "CONTAINS_OP")
    return instruction.arg or 0


def _decode(code: types.CodeType, tracing: C.Tracing) -> C.Code:
    bytecode = dis.Bytecode(code)
    instructions = {each.offset: each for each in bytecode}
    offsets = [*instructions, len(code.co_code)]
    following = dict(itertools.pairwise(offsets))
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    decoded = C.Code(tracing)
    for offset, depth in _depths(bytecode, instructions, following).items():
        instruction = instructions[offset]
        # Python 3.11 has an event for the extension of an argument, and none for its instruction.
        while instruction.opname == "EXTENDED_ARG":
            instruction = instructions[following[instruction.offset]]
        action, operands, uses = _meaning_of(instruction)
        is_named = action != Action.refuse and isinstance(instruction.argval, str)
        decoded.add(
            offset,
            C.Rule(action, uses),
            variables + depth,
            operands if isinstance(operands, int) else operands(instruction.arg or 0),
            _argument_of(instruction),
            instruction.argval if is_named else instruction.opname,
            -1 if instruction.opname == "RERAISE" else following[instruction.offset],
            instruction.argval if instruction.opcode in _JUMPS else -1,
        )
    return decoded


_GENERATOR_STATE = frozenset(
    inspect.unwrap(getattr(module, name)).__code__
    for module in (torch, device_module)
    for name in ("get_rng_state", "set_rng_state")
)
# What `Optional[X]` and the like go through. Any import may add to their caches.
_TYPING_CACHE = vars(type(typing.Optional))["__getitem__"].__code__
_decoded: weakref.WeakKeyDictionary[types.CodeType, C.Code] = weakref.WeakKeyDictionary()


def code_of(code: types.CodeType) -> C.Code:
    if code in UNTRACED or purity.only_remembers(code) or code is _TYPING_CACHE:
        return C.Code(C.Tracing.none)
    if purity.only_forwards(code) or code is modes.Redirect.__torch_dispatch__.__code__:
        return C.Code(C.Tracing.callees_only)
    if (known := _decoded.get(code)) is None:
        tracing = C.Tracing.generator_state if code in _GENERATOR_STATE else C.Tracing.whole
        is_step = code in purity.optimizer_steps()
        known = _decoded[code] = _decode(code, C.Tracing.optimizer_step if is_step else tracing)
    return known


def modules_imported_by(name: str, level: int, package: str | None) -> list[str]:
    full = importlib.util.resolve_name("." * level + name, package)
    return [full, full.partition(".")[0]]
