"""Finds the instructions of a code object that access state, such as `config.layers[0].scale`."""

import dis
import enum
import functools
import itertools
import types
from typing import Any, NamedTuple

_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ATTRIBUTE_OPCODES = ("LOAD_ATTR", "STORE_ATTR", "DELETE_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM")
# Special methods that stand for these opcodes. An exception handler may reveal a missing attribute.
_IMPLICIT_ATTRIBUTES = {
    "COMPARE_OP": "__eq__",
    "CONTAINS_OP": "__eq__",
    "CONVERT_VALUE": "__repr__",
    "FORMAT_SIMPLE": "__repr__",
    "PUSH_EXC_INFO": "__dir__",
}


class AccessKind(enum.Enum):
    GLOBAL = enum.auto()  # loads the global `name`, and follows `path` from it
    GLOBAL_WRITE = enum.auto()
    LOCAL = enum.auto()  # follows `path` from the local or closure variable `name`
    ATTRIBUTE = enum.auto()  # accesses the attribute `name` of an object that is not known
    IMPORT = enum.auto()  # imports the module `name`; `path` is (level, imported names)
    CLASS_PATTERN = enum.auto()  # `case Point(x, y)`, which may read any attribute


class Subscript(NamedTuple):
    key: Any


class Access(NamedTuple):
    kind: AccessKind
    name: str = ""
    path: tuple[Any, ...] = ()  # attribute names and constant subscripts
    is_called: bool = False  # whether a global is loaded only to be called


def _get_instructions(code: types.CodeType) -> list[dis.Instruction]:
    """Return the instructions, with the label of an EXTENDED_ARG moved to its instruction."""
    instructions, label = [], None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "EXTENDED_ARG":
            label = instruction.label or label
        else:
            instructions.append(instruction._replace(label=label) if label else instruction)
            label = None
    return instructions


def _get_loaded_locals(instruction: dis.Instruction) -> tuple[str, ...]:
    """Return the variables that `instruction` pushes. A superinstruction may push two."""
    if "LOAD_FAST" not in instruction.opname and instruction.opname != "LOAD_DEREF":
        return ()
    names = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
    return names[1:] if instruction.opname.startswith("STORE") else names


def _parse_path(instructions: list[dis.Instruction], index: int) -> tuple[tuple[Any, ...], int]:
    """Return the attribute loads and constant subscripts from `index` on, and the next index."""
    path: list[Any] = []
    while index + 1 < len(instructions) and not instructions[index].is_jump_target:
        first, second = instructions[index : index + 2]
        if first.opname == "LOAD_ATTR":
            path.append(first.argval)
            index += 1
        elif first.opname in _CONSTANT_LOADS and second.argrepr == "[]":
            if second.opname != "BINARY_OP" or second.is_jump_target:
                break
            path.append(Subscript(first.argval))
            index += 2
        else:
            break
    return tuple(path), index


@functools.lru_cache(maxsize=1024)
def find_accesses(code: types.CodeType) -> dict[int, Access]:
    """Map bytecode offsets to the access that starts there."""
    instructions, accesses, index = _get_instructions(code), {}, 0
    while index < len(instructions):
        instruction, index = instructions[index], index + 1
        opname, name, offset = instruction.opname, instruction.argval, instruction.offset
        if opname in _GLOBAL_LOADS:
            path, index = _parse_path(instructions, index)
            is_called = instruction.argrepr.endswith("NULL")
            accesses[offset] = Access(AccessKind.GLOBAL, name, path, is_called)
        elif names := _get_loaded_locals(instruction):
            start, (path, index) = index, _parse_path(instructions, index)
            if path or opname == "LOAD_DEREF":
                # A superinstruction may store the variable first, so it is read one step later.
                offset = instructions[start].offset if path else offset
                accesses[offset] = Access(AccessKind.LOCAL, names[-1], path)
        elif opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            accesses[offset] = Access(AccessKind.GLOBAL_WRITE, name)
        elif opname in _ATTRIBUTE_OPCODES:
            accesses[offset] = Access(AccessKind.ATTRIBUTE, name)
        elif opname == "IMPORT_NAME":
            level, imported = instructions[index - 3 : index - 1]
            accesses[offset] = Access(AccessKind.IMPORT, name, (level.argval, imported.argval))
        elif opname in _IMPLICIT_ATTRIBUTES:
            accesses[offset] = Access(AccessKind.ATTRIBUTE, _IMPLICIT_ATTRIBUTES[opname])
        elif opname == "MATCH_CLASS":
            accesses[offset] = Access(AccessKind.CLASS_PATTERN)
    return accesses


@functools.lru_cache(maxsize=1024)
def find_name_argument(code: types.CodeType, call_offset: int) -> tuple[bool, Any] | None:
    """Find the second argument of a call such as `getattr(obj, "scale", None)`.

    Returns (True, constant) or (False, variable name), or None for any other expression.
    """
    instructions = _get_instructions(code)
    index = next(i for i, found in enumerate(instructions) if found.offset == call_offset)
    if instructions[index].opname != "CALL" or instructions[index].argval < 2:
        return None
    argument_count = instructions[index].argval - 1
    arguments: list[tuple[bool, Any]] = []
    while len(arguments) < argument_count:
        if instructions[index].is_jump_target:
            return None
        index -= 1
        instruction = instructions[index]
        if instruction.opname in _CONSTANT_LOADS:
            arguments.append((True, instruction.argval))
        elif (names := _get_loaded_locals(instruction)) and "STORE" not in instruction.opname:
            arguments += [(False, name) for name in reversed(names)]
        else:
            return None
    return arguments[argument_count - 1]


def find_consuming_calls(code: types.CodeType, variable: str) -> set[int] | None:
    """Return the offsets of the calls `function(variable)`, or None if it has any other use."""
    if variable in code.co_cellvars or {"locals", "vars"} & set(code.co_names):
        return None
    instructions, offsets = _get_instructions(code), set()
    for instruction, following in itertools.pairwise(instructions):
        if variable in (names := _get_loaded_locals(instruction)):
            if names != (variable,) or (following.opname, following.argval) != ("CALL", 1):
                return None
            offsets.add(following.offset)
    return offsets


@functools.lru_cache(maxsize=4096)
def find_names(code: types.CodeType) -> frozenset[str]:
    """Return the global and attribute names in `code` and in the functions nested in it."""
    return frozenset(code.co_names).union(*map(find_names, get_nested_code(code)))


def get_nested_code(code: types.CodeType) -> list[types.CodeType]:
    return [constant for constant in code.co_consts if type(constant) is types.CodeType]
