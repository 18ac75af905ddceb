"""Generates the CPython function that unpacks Python arguments and calls native code.

It uses only CPython's stable ABI. See `python_binding` for how it becomes a builtin.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from .vector_builder import (
    INT32,
    INT64,
    KERNEL_SIGNATURE,
    LLVM_TYPES,
    KernelBuilder,
    KernelValue,
    Pointer,
)

_VOID = ir.VoidType()
_PYBUF_FORMAT, _PYBUF_C_CONTIGUOUS = 0x4, 0x38
# The layout of Py_buffer, in 64-bit words. `ndim` is an int32, so its index counts those.
_BUFFER_WORD_COUNT, _BUFFER_DATA, _BUFFER_FORMAT, _BUFFER_SHAPE, _BUFFER_NDIM = 10, 0, 5, 6, 9


def generate_wrapper(parameters: Sequence[Any], is_packed: bool) -> tuple[str, str]:
    """Return the IR of `wrapper(self, arguments)`, whose `self` is the native function's address.

    Each of `parameters` is int, float, or an array's `(dtype.char, ndim)`. The native function
    receives the address of the argument words if `is_packed`, and otherwise the two words. The
    wrapper returns its result, or None if the arguments do not match `parameters`.
    """
    module = ir.Module()
    function = ir.Function(module, KERNEL_SIGNATURE, "wrapper")  # also two pointers in, one out
    builder = KernelBuilder(function, "float64", 1)
    bound_self, arguments = function.args
    _return_none_if(builder.emit_call("PyTuple_Size", INT64, arguments) != len(parameters))
    words = []
    for index, parameter in enumerate(parameters):
        argument = builder.emit_call("PyTuple_GetItem", INT64, arguments, INT64(index))
        if parameter is int:
            words.append(builder.emit_call("PyLong_AsLongLong", INT64, argument))
        elif parameter is float:
            number = builder.emit_call("PyFloat_AsDouble", LLVM_TYPES["float64"], argument)
            words.append(number.bitcast_to_int())
        else:
            words += _unpack_array(argument, *parameter)
        if parameter in (int, float):
            _return_none_if(builder.emit_call("PyErr_Occurred", INT64) != 0)
    if is_packed:
        packed = _allocate_words(builder, len(words))
        for index, word in enumerate(words):
            (packed + index).store(word)
        words = [KernelValue(builder, packed.raw), builder.make_int(0)]

    address = builder.emit_call("PyLong_AsVoidPtr", INT64, bound_self)
    callee = _as_pointer(address, ir.FunctionType(INT64, [word.raw.type for word in words]))
    thread_state = builder.emit_call("PyEval_SaveThread", INT64)  # releases the GIL
    result = builder.ir_builder.call(callee.raw, [word.raw for word in words])
    builder.emit_call("PyEval_RestoreThread", _VOID, thread_state)
    builder.ir_builder.ret(builder.emit_call("PyLong_FromLongLong", INT64, result).raw)
    return str(module), "wrapper"


def _unpack_array(array: KernelValue, type_code: str, ndim: int) -> list[KernelValue]:
    """Return the address and the shape of `array`, read through the buffer protocol."""
    builder = array.builder
    buffer = _allocate_words(builder, _BUFFER_WORD_COUNT)
    flags = INT32(_PYBUF_FORMAT | _PYBUF_C_CONTIGUOUS)
    _return_none_if(builder.emit_call("PyObject_GetBuffer", INT32, array, buffer.raw, flags) != 0)
    int32_fields = Pointer(
        builder, builder.ir_builder.bitcast(buffer.raw, INT32.as_pointer()), INT32
    )
    actual_code = _as_pointer((buffer + _BUFFER_FORMAT).load(), LLVM_TYPES["uint8"]).load()
    is_mismatch = ((int32_fields + _BUFFER_NDIM).load() != ndim) | (actual_code != ord(type_code))
    with builder.emit_if(is_mismatch):
        builder.emit_call("PyBuffer_Release", _VOID, buffer.raw)
    _return_none_if(is_mismatch)
    shape = _as_pointer((buffer + _BUFFER_SHAPE).load(), INT64)
    words = [(buffer + _BUFFER_DATA).load(), *((shape + dim).load() for dim in range(ndim))]
    builder.emit_call("PyBuffer_Release", _VOID, buffer.raw)  # the caller keeps the array alive
    return words


def _return_none_if(condition: KernelValue) -> None:
    builder = condition.builder
    with builder.emit_if(condition):
        builder.emit_call("PyErr_Clear", _VOID)
        builder.ir_builder.ret(builder.emit_call("Py_GetConstant", INT64, INT32(0)).raw)


def _allocate_words(builder: KernelBuilder, count: int) -> Pointer:
    with builder.ir_builder.goto_entry_block():
        return Pointer(builder, builder.ir_builder.alloca(INT64, count), INT64)


def _as_pointer(address: KernelValue, element_type: Any) -> Pointer:
    raw = address.ir_builder.inttoptr(address.raw, element_type.as_pointer())
    return Pointer(address.builder, raw, element_type)
