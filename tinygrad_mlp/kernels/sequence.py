"""Generates one kernel from a sequence of kernel calls whose sizes and strides are constants.

The kernels are the interpreter's own. LLVM inlines them, removes the branches that their sizes rule
out, unrolls short loops and forwards stores to loads. None of that changes a rounding.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from . import instruction
from .generate import emit_kernel
from .registry import KernelCall, KernelKey
from .vector_builder import INT32, INT64, KERNEL_SIGNATURE, KernelBuilder, KernelValue

_BYTE_POINTER = ir.IntType(8).as_pointer()


def generate_sequence(calls: Sequence[KernelCall], dtype: str, lanes: int) -> tuple[str, str]:
    """Return the IR and name of a kernel that makes `calls`. Its operands are their buffers.

    The buffers must not overlap. If a call fails, the kernel writes its index to FAILED_CALL.
    """
    module = ir.Module()
    kernels: dict[KernelKey, Any] = {}
    for key in dict.fromkeys(call.kernel for call in calls):
        kernels[key] = function = ir.Function(module, KERNEL_SIGNATURE, f"kernel_{len(kernels)}")
        function.attributes.add("alwaysinline")
        emit_kernel(_InlinedKernelBuilder(function, dtype, lanes), key)

    # Equal calls share one function, which LLVM optimizes once, and inlines only if it is short.
    callees = {
        (key, fields): _define_call(kernels[key], fields)
        for key, fields in dict.fromkeys(call[:2] for call in calls)
    }

    buffer_count = 1 + max(buffer for call in calls for _, buffer, _ in call.operands)
    signature = ir.FunctionType(INT64, [INT64.as_pointer(), *[_BYTE_POINTER] * buffer_count])
    body = ir.Function(module, signature, "body")
    own_fields, *buffers = body.args
    for buffer in buffers:
        buffer.add_attribute("noalias")
    builder = ir.IRBuilder(body.append_basic_block())
    address_arrays = [builder.alloca(INT64, instruction.OPERAND_COUNT) for _ in calls]
    for index, (call, addresses) in enumerate(zip(calls, address_arrays)):
        for operand, buffer_index, offset in call.operands:
            address = builder.ptrtoint(builder.gep(buffers[buffer_index], [INT64(offset)]), INT64)
            builder.store(address, builder.gep(addresses, [INT32(operand)]))
        has_failed = builder.call(callees[call[:2]], [addresses])
        with builder.if_then(builder.icmp_signed("!=", has_failed, INT64(0)), likely=False):
            builder.store(INT64(index), builder.gep(own_fields, [INT32(instruction.FAILED_CALL)]))
            builder.ret(has_failed)
    builder.ret(INT64(0))

    entry = KernelBuilder(ir.Function(module, KERNEL_SIGNATURE, "sequence"), dtype, lanes)
    pointers = [entry.load_operand(index, "uint8").base.raw for index in range(buffer_count)]
    entry.ir_builder.ret(entry.ir_builder.call(body, [entry.fields.raw, *pointers]))
    return str(module), "sequence"


def _define_call(kernel: Any, fields: Sequence[int]) -> Any:
    """Return a function of the operands' addresses that calls `kernel` with constant `fields`."""
    module, array_type = kernel.module, ir.ArrayType(INT64, len(fields))
    constants = ir.GlobalVariable(module, array_type, module.get_unique_name("fields"))
    constants.initializer, constants.global_constant = array_type(list(fields)), True
    signature = ir.FunctionType(INT64, [INT64.as_pointer()])
    function = ir.Function(module, signature, module.get_unique_name("call"))
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(
        builder.call(kernel, [builder.bitcast(constants, INT64.as_pointer()), *function.args])
    )
    return function


class _InlinedKernelBuilder(KernelBuilder):
    """Emits a kernel whose loop bounds and masks will be constants."""

    loop_hints = (("llvm.loop.unroll.runtime.disable",), ("llvm.loop.isvectorized", INT32(1)))

    def emit_call(self, symbol: str, return_type: Any, *arguments: Any) -> KernelValue:
        """Replace masked accesses, which are slow and which LLVM cannot forward, by plain ones."""
        if not symbol.startswith("llvm.masked."):
            return super().emit_call(symbol, return_type, *arguments)
        name = symbol.replace("llvm.masked", "prefix")
        result = super().emit_call(name, return_type, *arguments)
        if (function := self.ir_builder.module.globals[name]).is_declaration:
            _define_prefix_access(function, ir.Function(function.module, function.ftype, symbol))
        return result


def _define_prefix_access(function: Any, masked_access: Any) -> None:
    """Define `function` as `masked_access`, with a plain access for each prefix of true lanes."""
    is_load = ".load." in masked_access.name
    if is_load:
        pointer, _, mask, vector = function.args
    else:
        vector, pointer, _, mask = function.args
    lanes, builder = vector.type.count, ir.IRBuilder(function.append_basic_block())
    bits = builder.bitcast(mask, ir.IntType(lanes))

    def shuffle(first: Any, second: Any, indices: list[int]) -> Any:
        return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(indices))(indices))

    for count in range(1, lanes + 1):
        with builder.if_then(builder.icmp_unsigned("==", bits, bits.type(2**count - 1))):
            prefix_type = ir.VectorType(vector.type.element, count)
            prefix_pointer = builder.bitcast(pointer, prefix_type.as_pointer())
            if is_load:
                prefix = builder.load(prefix_pointer, align=1)
                widened = shuffle(prefix, prefix, [lane % count for lane in range(lanes)])
                indices = [lane if lane < count else lanes + lane for lane in range(lanes)]
                builder.ret(shuffle(widened, vector, indices))
            else:
                builder.store(shuffle(vector, vector, list(range(count))), prefix_pointer, align=1)
                builder.ret_void()
    arguments = [INT32(1) if argument.type == INT32 else argument for argument in function.args]
    result = builder.call(masked_access, arguments)  # its alignment must be a constant
    builder.ret(result) if is_load else builder.ret_void()
