"""An embedded language for writing vector kernels.

numba cannot be told to keep a tile of numbers in vector registers, so these kernels are emitted as
LLVM IR. The classes here let that be written as ordinary Python: `a * b + c` on values emits
the instructions, and `for i in builder.emit_range(0, n)` emits a loop. A plain Python loop or `if`
runs while the kernel is being generated, so it unrolls or specializes the kernel.
"""

import contextlib
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from . import instruction

INT32, INT64 = ir.IntType(32), ir.IntType(64)
LLVM_TYPES = {
    "uint8": ir.IntType(8),
    "int32": INT32,
    "int64": INT64,
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
}
# kernel(instruction, operand_addresses) -> has_failed
KERNEL_SIGNATURE = ir.FunctionType(INT64, [INT64.as_pointer(), INT64.as_pointer()])
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


def _make_type(element_type: Any, lanes: int) -> Any:
    return ir.VectorType(element_type, lanes) if lanes > 1 else element_type


def _mangle_type(llvm_type: Any) -> str:
    """Return the suffix that selects the overload of an LLVM intrinsic, such as "v8f32"."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{_mangle_type(llvm_type.element)}"
    return str(llvm_type.intrinsic_name)


def _make_operator(
    float_op: str, int_op: str, reflected: bool = False
) -> Callable[..., KernelValue]:
    def emit(self: KernelValue, other: KernelValue | float) -> KernelValue:
        a, b = (self.coerce(other), self) if reflected else (self, self.coerce(other))
        if float_op in ("fadd", "fsub") and a.factors:
            x, y = a.factors
            return x.call_intrinsic("fmuladd", y, b if float_op == "fadd" else -b)
        if float_op in ("fadd", "fsub") and b.factors:
            x, y = b.factors
            return x.call_intrinsic("fmuladd", y if float_op == "fadd" else -y, a)
        name = float_op if self.is_float else int_op
        result = self.wrap(getattr(self.ir_builder, name)(a.raw, b.raw))
        result.factors = (a, b) if name == "fmul" else None
        return result

    return emit


def _make_comparison(predicate: str) -> Callable[..., KernelValue]:
    def emit(self: KernelValue, other: KernelValue | float) -> KernelValue:
        if not self.is_float:
            compare = self.ir_builder.icmp_signed
        elif predicate == "!=":  # the only comparison that is true for NaN
            compare = self.ir_builder.fcmp_unordered
        else:
            compare = self.ir_builder.fcmp_ordered
        return self.wrap(compare(predicate, self.raw, self.coerce(other).raw))

    return emit


class KernelValue:
    """A scalar or vector that is computed when the kernel runs. `raw` is its llvmlite value.

    A float product keeps its `factors`, and a sum with it becomes a multiply-add. LLVM could make
    that choice, but the choice, and so the rounding, would depend on the surrounding code.
    """

    factors: tuple[KernelValue, KernelValue] | None = None

    def __init__(self, builder: KernelBuilder, raw: Any) -> None:
        self.builder, self.ir_builder, self.raw = builder, builder.ir_builder, raw
        self.lanes: int = getattr(raw.type, "count", 1)
        self.element_type = getattr(raw.type, "element", raw.type)
        self.is_float = not isinstance(self.element_type, ir.IntType)
        self.is_double = isinstance(self.element_type, ir.DoubleType)

    def wrap(self, raw: Any) -> KernelValue:
        return KernelValue(self.builder, raw)

    def coerce(self, other: KernelValue | float) -> KernelValue:
        """Return `other` with this value's element type and lane count."""
        if isinstance(other, KernelValue):
            return other.broadcast(self.lanes)
        return self.builder.make_constant(other, self.element_type, self.lanes)

    __add__ = __radd__ = _make_operator("fadd", "add")
    __mul__ = __rmul__ = _make_operator("fmul", "mul")
    __sub__, __rsub__ = _make_operator("fsub", "sub"), _make_operator("fsub", "sub", True)
    __truediv__, __rtruediv__ = _make_operator("fdiv", ""), _make_operator("fdiv", "", True)
    __and__, __or__, __xor__ = (_make_operator("", name) for name in ("and_", "or_", "xor"))
    __lshift__, __rshift__ = _make_operator("", "shl"), _make_operator("", "ashr")
    __mod__, shift_right_unsigned = _make_operator("", "urem"), _make_operator("", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_make_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_make_comparison, ("==", "!="))  # type: ignore[assignment]

    def __neg__(self) -> KernelValue:
        return self.wrap(self.ir_builder.fneg(self.raw)) if self.is_float else 0 - self

    def select(self, if_true: KernelValue | float, if_false: KernelValue | float) -> KernelValue:
        """Return `if_true if self else if_false`, lane by lane. Two Python numbers give int64."""
        candidates = if_true, if_false, self.builder.make_int(0)
        typed = next(value for value in candidates if isinstance(value, KernelValue))
        choices = typed.coerce(if_true).raw, typed.coerce(if_false).raw
        return self.wrap(self.ir_builder.select(self.raw, *choices))

    def clamp_max(self, limit: KernelValue | float) -> KernelValue:
        return (self > limit).select(limit, self)  # propagates NaN

    def clamp_min(self, limit: KernelValue | float) -> KernelValue:
        return (self < limit).select(limit, self)

    def call_intrinsic(self, name: str, *others: KernelValue) -> KernelValue:
        """Apply the LLVM intrinsic `name`, such as "sqrt", to this value and `others`."""
        symbol = f"llvm.{name}.{_mangle_type(self.raw.type)}"
        return self.builder.emit_call(symbol, self.raw.type, self, *others)

    def is_any_lane_true(self) -> KernelValue:
        return self.wrap(self.ir_builder.bitcast(self.raw, ir.IntType(self.lanes))) != 0

    def bitcast_to_int(self) -> KernelValue:
        return self.bitcast(INT64 if self.is_double else INT32)

    def bitcast(self, element_type: Any) -> KernelValue:
        return self.wrap(self.ir_builder.bitcast(self.raw, _make_type(element_type, self.lanes)))

    def convert(self, element_type: Any) -> KernelValue:
        """Convert as NumPy's `astype` does. Integers of 8 bits or fewer are unsigned."""
        if element_type == self.element_type:
            return self
        to_float = not isinstance(element_type, ir.IntType)
        if self.is_float and not to_float:
            return self._convert_to_int(element_type)
        if self.is_float:
            op = "fptrunc" if self.is_double else "fpext"
        elif self.element_type.width <= 8:
            op = "uitofp" if to_float else "zext"
        elif to_float:
            op = "sitofp"
        else:
            op = "sext" if element_type.width > self.element_type.width else "trunc"
        result_type = _make_type(element_type, self.lanes)
        return self.wrap(getattr(self.ir_builder, op)(self.raw, result_type))

    def _convert_to_int(self, element_type: Any) -> KernelValue:
        """Truncate toward zero. NaN and out-of-range values give the processor's result.

        NumPy's do too, while LLVM's plain conversion is undefined for them. That result is the
        minimum integer on x86, and is saturated on other processors.
        """
        if element_type.width == 8:  # a signed 8-bit conversion would stop at 127
            return self._convert_to_int(INT32).convert(element_type)
        result_type = _make_type(element_type, self.lanes)
        if IS_X86:
            limit = 2 ** (element_type.width - 1)
            result = self.wrap(self.ir_builder.fptosi(self.raw, result_type))
            return (self.call_intrinsic("fabs") < limit).select(result, -limit)
        symbol = f"llvm.fptosi.sat.{_mangle_type(result_type)}.{_mangle_type(self.raw.type)}"
        return self.builder.emit_call(symbol, result_type, self)

    def broadcast(self, lanes: int) -> KernelValue:
        """Repeat a scalar in each of `lanes` lanes."""
        if self.lanes == lanes:
            return self
        undefined = ir.Constant(ir.VectorType(self.element_type, lanes), ir.Undefined)
        vector = self.wrap(self.ir_builder.insert_element(undefined, self.raw, INT32(0)))
        return vector.shuffle([0] * lanes)

    def shuffle(self, indices: Sequence[int], other: KernelValue | None = None) -> KernelValue:
        """Return the lanes at `indices` in the concatenation of this vector and `other`."""
        if len(indices) == 1:
            return self.wrap(self.ir_builder.extract_element(self.raw, INT32(indices[0])))
        mask = ir.Constant(ir.VectorType(INT32, len(indices)), list(indices))
        return self.wrap(self.ir_builder.shuffle_vector(self.raw, (other or self).raw, mask))


class Pointer:
    """A typed address. Addition counts elements, and a mask limits an access to its true lanes."""

    def __init__(self, builder: KernelBuilder, raw: Any, element_type: Any) -> None:
        self.builder, self.ir_builder = builder, builder.ir_builder
        self.raw, self.element_type = raw, element_type

    def __add__(self, count: KernelValue | int) -> Pointer:
        raw = self.ir_builder.gep(self.raw, [self.builder.make_int(count).raw])
        return Pointer(self.builder, raw, self.element_type)

    def _cast_to_vector(self, lanes: int) -> Any:
        return self.ir_builder.bitcast(self.raw, _make_type(self.element_type, lanes).as_pointer())

    def load(self, lanes: int = 1, mask: KernelValue | None = None, fill: float = 0) -> KernelValue:
        """Load `lanes` elements. Lanes that `mask` excludes receive `fill`."""
        pointer = self._cast_to_vector(lanes)
        if mask is None:
            return KernelValue(self.builder, self.ir_builder.load(pointer, align=1))
        default = self.builder.make_constant(fill, self.element_type, lanes)
        symbol = f"llvm.masked.load.{_mangle_type(default.raw.type)}.p0"
        return self.builder.emit_call(symbol, default.raw.type, pointer, INT32(1), mask, default)

    def store(self, value: KernelValue, mask: KernelValue | None = None) -> None:
        pointer = self._cast_to_vector(value.lanes)
        if mask is None:
            self.ir_builder.store(value.raw, pointer, align=1)
        else:
            symbol = f"llvm.masked.store.{_mangle_type(value.raw.type)}.p0"
            self.builder.emit_call(symbol, ir.VoidType(), value, pointer, INT32(1), mask)

    def prefetch(self) -> None:
        pointer = self.ir_builder.bitcast(self.raw, LLVM_TYPES["uint8"].as_pointer())
        for_reading, high_locality, data_cache = INT32(0), INT32(3), INT32(1)
        self.builder.emit_call(
            "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, high_locality, data_cache
        )


class Variable:
    """A mutable value, such as an accumulator. LLVM promotes its stack slot to a register."""

    def __init__(self, initial_value: KernelValue) -> None:
        self._builder, self._ir_builder = initial_value.builder, initial_value.ir_builder
        with self._ir_builder.goto_entry_block():
            self._slot = self._ir_builder.alloca(initial_value.raw.type)
        self.value = initial_value

    @property
    def value(self) -> KernelValue:
        return KernelValue(self._builder, self._ir_builder.load(self._slot))

    @value.setter
    def value(self, new_value: KernelValue) -> None:
        self._ir_builder.store(new_value.raw, self._slot)


class StridedMatrix:
    """An operand of the instruction. `matrix[i]` points to row i, `matrix[i, j]` to an element."""

    def __init__(self, builder: KernelBuilder, operand: int, element_type: Any) -> None:
        self.address = (builder.addresses + operand).load()
        raw = builder.ir_builder.inttoptr(self.address.raw, element_type.as_pointer())
        self.base = Pointer(builder, raw, element_type)
        self.row_stride = builder.load_field(instruction.ROW_STRIDE + operand)
        self.column_stride = builder.load_field(instruction.COLUMN_STRIDE + operand)

    def __getitem__(self, index: KernelValue | tuple[KernelValue, KernelValue]) -> Pointer:
        if isinstance(index, tuple):
            return self[index[0]] + self.column_stride * index[1]
        return self.base + self.row_stride * index


class KernelBuilder:
    """Emits the body of `function`, for vectors of `lanes` floats of `dtype`."""

    # Unrolling and vectorization double compile time and slow short loops.
    loop_hints: Any = (("llvm.loop.unroll.disable",), ("llvm.loop.isvectorized", INT32(1)))

    def __init__(self, function: Any, dtype: str, lanes: int) -> None:
        self.element_type, self.lanes = LLVM_TYPES[dtype], lanes
        self.ir_builder = ir.IRBuilder(function.append_basic_block("variables"))
        body = function.append_basic_block("body")
        self.ir_builder.branch(body)
        self.ir_builder.position_at_end(body)
        self.fields, self.addresses = (Pointer(self, raw, INT64) for raw in function.args)
        self.row_count = self.load_field(instruction.ROW_COUNT)
        self.column_count = self.load_field(instruction.COLUMN_COUNT)
        self.depth = self.load_field(instruction.DEPTH)

    def load_field(self, index: int) -> KernelValue:
        return (self.fields + index).load()

    def load_operand(self, operand: int, dtype: str | None = None) -> StridedMatrix:
        """Return the matrix at index `operand`. `dtype` defaults to the kernel's float dtype."""
        return StridedMatrix(self, operand, LLVM_TYPES[dtype] if dtype else self.element_type)

    def make_constant(self, number: float, element_type: Any, lanes: int = 1) -> KernelValue:
        raw = element_type(int(number) if isinstance(element_type, ir.IntType) else float(number))
        return KernelValue(
            self, _make_type(element_type, lanes)([raw] * lanes) if lanes > 1 else raw
        )

    def make_int(self, number: KernelValue | int) -> KernelValue:
        return number if isinstance(number, KernelValue) else self.make_constant(number, INT64)

    def make_vector(self, number: float) -> KernelValue:
        return self.make_constant(number, self.element_type, self.lanes)

    def make_prefix_mask(self, count: KernelValue) -> KernelValue:
        """Return a mask that is true in the first `count` lanes."""
        lane_indices = KernelValue(self, ir.VectorType(INT32, self.lanes)(list(range(self.lanes))))
        return lane_indices < count.convert(INT32)

    def emit_call(self, symbol: str, return_type: Any, *arguments: Any) -> KernelValue:
        raw_arguments = [a.raw if isinstance(a, KernelValue) else a for a in arguments]
        module = self.ir_builder.module
        if symbol not in module.globals:
            signature = ir.FunctionType(return_type, [raw.type for raw in raw_arguments])
            ir.Function(module, signature, symbol)
        return KernelValue(self, self.ir_builder.call(module.globals[symbol], raw_arguments))

    def emit_return(self, has_failed: bool = False) -> None:
        self.ir_builder.ret(INT64(int(has_failed)))

    @contextlib.contextmanager
    def emit_if(self, condition: KernelValue) -> Iterator[None]:
        with self.ir_builder.if_then(condition.raw):
            yield

    @contextlib.contextmanager
    def emit_while(self, emit_condition: Callable[[], KernelValue]) -> Iterator[None]:
        header, body, exit_block = (self.ir_builder.append_basic_block() for _ in range(3))
        self.ir_builder.branch(header)
        self.ir_builder.position_at_end(header)
        self.ir_builder.cbranch(emit_condition().raw, body, exit_block)
        self.ir_builder.position_at_end(body)
        yield
        self.ir_builder.branch(header).set_metadata("llvm.loop", self._make_loop_metadata())
        self.ir_builder.position_at_end(exit_block)

    def _make_loop_metadata(self) -> Any:
        module = self.ir_builder.module
        loop = module.add_metadata([f"loop {len(module.metadata)}"])
        loop.operands = (loop, *map(module.add_metadata, self.loop_hints))
        return loop

    def emit_range(
        self, start: KernelValue | int, stop: KernelValue, step: int = 1
    ) -> Iterator[KernelValue]:
        """Emit a counted loop. The Python `for` body runs once, to emit the loop's body."""
        counter = Variable(self.make_int(start))
        with self.emit_while(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def emit_chunk_loops(
        self, size: KernelValue, lengths: Sequence[int]
    ) -> Iterator[tuple[KernelValue, int]]:
        """Emit one loop per length, over as many chunks as fit in the rest of `range(size)`.

        Yields `(start, length)` once for each loop.
        """
        position = Variable(self.make_int(0))
        for length in lengths:
            with self.emit_while(lambda: position.value + length <= size):  # noqa: B023
                start = position.value
                yield start, length
                position.value = start + length

    def emit_vector_loops(
        self, size: KernelValue, unroll_factor: int = 1
    ) -> Iterator[tuple[KernelValue, int, KernelValue | None]]:
        """Cover `range(size)` with vectors. Yields `(start, width, mask)`; the tail has a mask."""
        widths = sorted({unroll_factor * self.lanes, self.lanes}, reverse=True)
        for start, width in self.emit_chunk_loops(size, widths):
            yield start, width, None
        tail_start = size & -self.lanes
        with self.emit_if(tail_start != size):
            yield tail_start, self.lanes, self.make_prefix_mask(size - tail_start)
