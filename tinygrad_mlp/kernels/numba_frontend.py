"""Translates Python functions to LLVM IR with numba, for `object_cache` to compile and store."""

import contextlib
import importlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic, lower_builtin, overload, register_jitable, type_callable

from .calling_convention import (
    EXCEPTION_RESULT,
    ArgumentType,
    collect_callees,
    run_program,
    view_memory,
)
from .intrinsics import as_pointer, call_function
from .vector_builder import INT64

# Without numba's runtime, arrays have no reference counts, and functions cannot return them.
_ENGINE_OPTIONS = frozendict(_nrt=False)
_registered_functions: set[Any] = set()


def translate_engine_function(name: str, dtype: str | None) -> tuple[str, str]:
    """Translate this package's `module.function`, which takes two int64 words.

    If `dtype` is not None, the function receives that NumPy scalar type as a third argument.
    """
    module_name, function_name = name.split(".")
    function = getattr(importlib.import_module(f"{__package__}.{module_name}"), function_name)
    word_type = numba.int64 if module_name == "interpreter" else numba.types.CPointer(numba.int64)
    signature = numba.int64(word_type, word_type)
    if dtype is None:
        _register_functions(collect_callees(function)[1:], _ENGINE_OPTIONS)
        return _translate(function, signature)
    _register_functions(collect_callees(function), _ENGINE_OPTIONS)
    float_type = np.dtype(dtype).type
    return _translate(lambda fields, addresses: function(fields, addresses, float_type), signature)


def translate_function(
    function: Any, types: Sequence[ArgumentType], runs_programs: bool, options: dict[str, Any]
) -> tuple[str, str]:
    """Translate `function` behind a wrapper that reverses `calling_convention.pack_arguments`.

    With `runs_programs`, two more words follow the arguments: the addresses of the interpreter and
    of the array of programs. `options` are numba's.
    """
    unpack_arguments = _make_unpacker(types, runs_programs)

    def wrapper(words: Any, control_block_address: int) -> int:
        try:
            return _to_result(function(*unpack_arguments(words, control_block_address)))
        except Exception:
            return EXCEPTION_RESULT

    _register_functions(collect_callees(function), {"_nrt": not runs_programs} | options)
    return _translate(wrapper, numba.int64(numba.types.CPointer(numba.int64), numba.int64))


def _get_numba_type(argument_type: ArgumentType) -> Any:
    if isinstance(argument_type, tuple):
        return numba.types.Array(numba.from_dtype(argument_type[0]), argument_type[1], "C")
    return numba.from_dtype(np.dtype(argument_type))


def _make_unpacker(types: Sequence[ArgumentType], runs_programs: bool) -> Any:
    """Return an intrinsic that converts the argument words to a tuple of arguments."""
    numba_types, programs_type = (
        [*map(_get_numba_type, types)],
        numba.types.UniTuple(numba.int64, 3),
    )
    tuple_type = numba.types.Tuple([programs_type] * runs_programs + numba_types)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = (builder.load(builder.gep(arguments[0], [INT64(n)])) for n in itertools.count())
        values = []
        for numba_type, word in zip(numba_types, words):
            if isinstance(numba_type, numba.types.Array):
                sizes = list(itertools.islice(words, numba_type.ndim))
                values.append(_emit_array(context, builder, numba_type, word, sizes))
            else:  # a structure is passed by address
                cast = (
                    builder.inttoptr
                    if isinstance(numba_type, numba.types.Record)
                    else builder.bitcast
                )
                values.append(cast(word, context.get_value_type(numba_type)))
        if runs_programs:
            programs = next(words), next(words), arguments[1]
            values.insert(0, context.make_tuple(builder, programs_type, programs))
        return context.make_tuple(builder, tuple_type, values)

    return intrinsic(lambda _, words, address: (tuple_type(words, address), emit))


def _emit_array(context: Any, builder: Any, array_type: Any, address: Any, sizes: list[Any]) -> Any:
    """Unlike `numba.carray`, this costs no compilation for each array type."""
    array = context.make_array(array_type)(context, builder)
    itemsize = INT64(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))
    strides = [*itertools.accumulate(sizes[:0:-1], builder.mul, initial=itemsize)][::-1]
    fields = {"data": builder.inttoptr(address, array.data.type), "itemsize": itemsize}
    context.populate_array(
        array, **fields, shape=sizes, strides=strides[: len(sizes)], meminfo=None
    )
    return array._getvalue()


def _register_functions(functions: Sequence[Any], options: Mapping[str, Any]) -> None:
    """Let compiled code call `functions`. Division follows NumPy, so it needs no zero check."""
    for function in functions:
        if function not in _registered_functions:
            register_jitable(error_model="numpy", no_cfunc_wrapper=True, **options)(function)
            _registered_functions.add(function)


def _translate(function: Any, signature: Any) -> tuple[str, str]:
    with _enable_jit():
        compiled = numba.cfunc(signature, error_model="numpy", **_ENGINE_OPTIONS)(function)
    return compiled.inspect_llvm(), compiled.native_name


@contextlib.contextmanager
def _enable_jit() -> Iterator[None]:
    """Override NUMBA_DISABLE_JIT: code that uses raw pointers cannot run as Python."""
    previous, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = previous


def _to_result(value: Any) -> Any:
    return 0 if value is None else value


@overload(_to_result)
def _overload_to_result(value):  # type: ignore[no-untyped-def]
    return (lambda value: 0) if value == numba.types.none else (lambda value: value)


@overload(run_program)
def _overload_run_program(programs, index):  # type: ignore[no-untyped-def]
    def call_interpreter(programs, index):  # type: ignore[no-untyped-def]
        interpreter_address, table_address, control_block_address = programs
        program_address = as_pointer(table_address, np.int64)[index]
        return call_function(interpreter_address, program_address, control_block_address)

    return call_interpreter


@type_callable(view_memory)
def _type_view_memory(context):  # type: ignore[no-untyped-def]
    return lambda address, count, scalar_type: numba.types.Array(scalar_type.dtype, 1, "C")


@lower_builtin(view_memory, numba.int64, numba.int64, numba.types.NumberClass)
def _emit_view_memory(context, builder, signature, arguments):  # type: ignore[no-untyped-def]
    return _emit_array(context, builder, signature.return_type, arguments[0], [arguments[1]])
