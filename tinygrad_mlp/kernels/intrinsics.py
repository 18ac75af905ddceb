"""Operations that numba code needs and Python lacks: raw pointers, indirect calls and atomics.

Each intrinsic receives the numba types of its arguments, and returns its signature and a function
that emits its LLVM IR.
"""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .instruction import INSTRUCTION_WORD_COUNT
from .vector_builder import INT64, IS_X86

_WORD_POINTER = types.CPointer(types.int64)


@intrinsic
def call_function(typing_context: Any, address: Any, first: Any, second: Any) -> Any:
    """Call the kernel or interpreter at `address` with two pointers or two int64 values."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(INT64, [argument.type for argument in arguments[1:]])
        function = builder.inttoptr(arguments[0], function_type.as_pointer())
        return builder.call(function, arguments[1:])

    return types.int64(types.int64, first, second), emit


@intrinsic
def as_pointer(typing_context: Any, address: Any, element_type: Any) -> Any:
    """Cast `address` to a pointer, as in `as_pointer(address, np.float32)`. It has no bounds."""
    pointer_type = types.CPointer(element_type.instance_type)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer_type))

    return pointer_type(types.int64, element_type), emit


@intrinsic
def as_address(typing_context: Any, pointer: Any) -> Any:
    """Cast `pointer` to an int64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], INT64)

    return types.int64(pointer), emit


@intrinsic
def offset_pointer(typing_context: Any, pointer: Any, element_count: Any) -> Any:
    """Return `pointer` advanced by `element_count` elements."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, types.int64), emit


@intrinsic
def allocate_instruction(typing_context: Any) -> Any:
    """Return uninitialized stack memory for one instruction."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            return builder.alloca(INT64, INSTRUCTION_WORD_COUNT)

    return _WORD_POINTER(), emit


@intrinsic
def atomic_load(typing_context: Any, words: Any, index: Any) -> Any:
    """Return `words[index]`, with sequentially consistent ordering."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(builder.gep(arguments[0], [arguments[1]]), "seq_cst", 8)

    return types.int64(_WORD_POINTER, types.int64), emit


@intrinsic
def atomic_add(typing_context: Any, words: Any, index: Any, increment: Any) -> Any:
    """Add `increment` to `words[index]`, and return the previous value."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = builder.gep(arguments[0], [arguments[1]])
        return builder.atomic_rmw("add", word, arguments[2], "seq_cst")

    return types.int64(_WORD_POINTER, types.int64, types.int64), emit


def _make_external_call(symbol: str, return_type: Any) -> Any:
    """Return an intrinsic that calls `symbol` with no arguments and discards the result."""

    @intrinsic
    def call_external(typing_context: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            if symbol not in builder.module.globals:
                ir.Function(builder.module, ir.FunctionType(return_type, []), symbol)
            builder.call(builder.module.globals[symbol], [])

        return types.none(), emit

    return call_external


pause_cpu = _make_external_call(
    "llvm.x86.sse2.pause" if IS_X86 else "llvm.donothing", ir.VoidType()
)
yield_thread = _make_external_call(
    "SwitchToThread" if sys.platform == "win32" else "sched_yield", ir.IntType(32)
)
