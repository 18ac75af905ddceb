"""Elementwise kernels: expressions, conversions, row gathers, range checks and transposes."""

from collections.abc import Sequence

from . import instruction
from .registry import ARITY, COMPUTE_BOUND_OPS, MASK, SCALAR, UNIFORM, Expression, Step
from .vector_builder import LLVM_TYPES, KernelBuilder, KernelValue, Pointer, StridedMatrix, Variable
from .vector_math import ELEMENTWISE_FUNCTIONS


def emit_map(builder: KernelBuilder, expression: Expression) -> None:
    """`out = op(inputs)`, for the `expression` `(op, *leaves)`."""
    op, *leaves = expression
    emit_fused_map(builder, leaves, [(op, *range(len(leaves)))], [len(leaves)])


def emit_fused_map(
    builder: KernelBuilder, leaves: Sequence[str], steps: Sequence[Step], stored: Sequence[int]
) -> None:
    """Evaluate `steps` on inputs of the kinds in `leaves`, and store the values at `stored`.

    The operands are the outputs, followed by the inputs. Each step rounds its result, so the bits
    are those of one kernel per step. Loops are unrolled so that vectors overlap their latency.
    """
    has_long_latency = any(op in COMPUTE_BOUND_OPS and op != "sqrt" for op, *_ in steps)
    unroll_factor = 4 if has_long_latency else 2 if len(steps) < 8 else 1
    outputs = [builder.load_operand(operand) for operand in range(len(stored))]
    inputs = [
        builder.load_operand(operand, "uint8" if leaf == MASK else None)
        for operand, leaf in enumerate(leaves, len(stored))
    ]
    uniforms = {n: inputs[n].base.load() for n, leaf in enumerate(leaves) if leaf == UNIFORM}
    for i in builder.emit_range(0, builder.row_count):
        output_rows = {index: output[i] for index, output in zip(stored, outputs)}
        scalars = uniforms | {n: inputs[n][i].load() for n, x in enumerate(leaves) if x == SCALAR}
        rows = {n: source[i] for n, source in enumerate(inputs) if n not in scalars}
        for j, width, mask in builder.emit_vector_loops(builder.column_count, unroll_factor):
            values = {n: scalar.broadcast(width) for n, scalar in scalars.items()}
            for index, (op, *arguments) in enumerate(steps, len(leaves)):
                for n in sorted(set(arguments) - values.keys()):
                    values[n] = (rows[n] + j).load(width, mask)
                result = ELEMENTWISE_FUNCTIONS[op](*(values[n] for n in arguments))
                values[index] = result.wrap(result.raw)  # without `factors`
                if index in output_rows:
                    (output_rows[index] + j).store(result, mask)


def emit_fused_scalar(
    builder: KernelBuilder, dtypes: Sequence[str], steps: Sequence[Step], stored: Sequence[int]
) -> None:
    """Like `emit_fused_map` for single numbers of `dtypes`. A step named by a dtype converts."""
    inputs = [builder.load_operand(n, dtype) for n, dtype in enumerate(dtypes, len(stored))]
    values = [source.base.load() for source in inputs]
    for op, *indices in steps:
        x, *others = (values[index] for index in indices)
        result = (
            x.convert(LLVM_TYPES[op]) if op in LLVM_TYPES else ELEMENTWISE_FUNCTIONS[op](x, *others)
        )
        values.append(result.wrap(result.raw))  # without `factors`
    for operand, index in enumerate(stored):
        StridedMatrix(builder, operand, values[index].element_type).base.store(values[index])


def emit_scalar_op(builder: KernelBuilder, op: str, dtype: str) -> None:
    """`out = op(inputs)` in `dtype`, one element at a time, with arbitrary strides."""
    out, *inputs = (builder.load_operand(index, dtype) for index in range(ARITY[op] + 1))
    for i in builder.emit_range(0, builder.row_count):
        for j in builder.emit_range(0, builder.column_count):
            out[i, j].store(ELEMENTWISE_FUNCTIONS[op](*(source[i, j].load() for source in inputs)))


def _emit_row_conversion(
    builder: KernelBuilder,
    out: Pointer,
    out_stride: KernelValue,
    source: Pointer,
    stride: KernelValue,
) -> None:
    position = Variable(builder.make_int(0))
    if out.element_type == builder.element_type:
        with builder.emit_if((out_stride == 1) & (stride == 1)):
            for width in sorted({builder.lanes, min(builder.lanes, 4)}, reverse=True):
                with builder.emit_if((position.value == 0) & (builder.column_count >= width)):
                    for start in builder.emit_range(0, builder.column_count, width):
                        j = start.clamp_max(builder.column_count - width)  # the last one overlaps
                        (out + j).store((source + j).load(width).convert(out.element_type))
                    position.value = builder.column_count
    for j in builder.emit_range(position.value, builder.column_count):
        (out + out_stride * j).store((source + stride * j).load().convert(out.element_type))


def emit_convert(builder: KernelBuilder, source_dtype: str, target_dtype: str) -> None:
    """`out = source.astype(target_dtype)`, with arbitrary strides."""
    out = builder.load_operand(instruction.OUTPUT, target_dtype)
    source = builder.load_operand(instruction.INPUT_0, source_dtype)
    for i in builder.emit_range(0, builder.row_count):
        _emit_row_conversion(builder, out[i], out.column_stride, source[i], source.column_stride)


def _emit_failure_check(
    builder: KernelBuilder, condition: KernelValue, invalid_value: KernelValue
) -> None:
    with builder.emit_if(condition):
        report = builder.load_operand(instruction.INVALID_VALUE, "float64").base
        report.store(invalid_value.convert(report.element_type))
        builder.emit_return(has_failed=True)


def emit_take(builder: KernelBuilder, source_dtype: str, target_dtype: str) -> None:
    """`out[i] = source[index_0[i], ...]` for DEPTH index vectors, with bounds checks.

    CONSTANTS holds the size and the stride of each indexed dim.
    """
    out = builder.load_operand(instruction.OUTPUT, target_dtype)
    source = builder.load_operand(instruction.INPUT_0, source_dtype)
    constants = builder.load_operand(instruction.CONSTANTS, "int64").base
    indices = [
        builder.load_operand(index, "int64") for index in (instruction.INPUT_1, instruction.INPUT_2)
    ]
    for i in builder.emit_range(0, builder.row_count):
        offset = Variable(builder.make_int(0))
        for dim, vector in enumerate(indices):
            with builder.emit_if(builder.depth > dim):
                index = vector[i].load()
                size, stride = (constants + 2 * dim).load(), (constants + 2 * dim + 1).load()
                _emit_failure_check(builder, (index >= size) | (index < -size), index)
                offset.value += (index < 0).select(index + size, index) * stride
        # Shuffled rows miss the cache, so fetch the row that is needed 16 iterations later.
        upcoming_index = indices[0][(i + 16).clamp_max(builder.row_count - 1)].load()
        (source.base + upcoming_index * (constants + 1).load()).prefetch()
        _emit_row_conversion(
            builder, out[i], out.column_stride, source.base + offset.value, source.column_stride
        )


def emit_range_check(builder: KernelBuilder, source_dtype: str) -> None:
    """Convert to floats, and fail at a value outside `[low, high]` that is not `ignored`.

    CONSTANTS holds `low`, `high` and `ignored`.
    """
    out = builder.load_operand(instruction.OUTPUT)
    source = builder.load_operand(instruction.INPUT_0, source_dtype)
    constants = builder.load_operand(instruction.CONSTANTS, source_dtype).base
    low, high, ignored = ((constants + index).load() for index in range(3))
    for i in builder.emit_range(0, builder.row_count):
        start = Variable(builder.make_int(0))  # the scalar loop finds the first invalid value
        if source.base.element_type == builder.element_type:
            with builder.emit_if((out.column_stride == 1) & (source.column_stride == 1)):
                start.value = builder.column_count & -builder.lanes
                for j in builder.emit_range(0, start.value, builder.lanes):
                    x = (source[i] + j).load(builder.lanes)
                    (out[i] + j).store(x)
                    with builder.emit_if(((x < low) | (x > high)).is_any_lane_true()):
                        start.value = builder.make_int(0)
        for j in builder.emit_range(start.value, builder.column_count):
            x = source[i, j].load()
            _emit_failure_check(builder, ((x < low) | (x > high)) & (x != ignored), x)
            out[i, j].store(x.convert(builder.element_type))


def emit_transpose(builder: KernelBuilder) -> None:
    """Copy a column-major source to a row-major output.

    Square blocks with rows of 16 bytes are transposed in registers, several side by side. Loads and
    stores are then contiguous, and no shuffle crosses a 16-byte boundary, which would be slow.
    """
    out = builder.load_operand(instruction.OUTPUT)
    source = builder.load_operand(instruction.INPUT_0)
    size = 2 if builder.make_vector(0).is_double else 4

    def load_blocks(i: KernelValue, j: KernelValue, width: int) -> KernelValue:
        """Concatenate `size` elements from row `i` of every `size`th column from `j`."""
        if width == size:
            return (source.base + source.column_stride * j + i).load(size)
        left, right = (load_blocks(i, j + offset, width // 2) for offset in (0, width // 2))
        return left.shuffle(range(width), right)

    for i, height in builder.emit_chunk_loops(builder.row_count, [8, size, 1]):
        widths = sorted({builder.lanes, size, 1}, reverse=True) if height > 1 else [1]
        for j, width in builder.emit_chunk_loops(builder.column_count, widths):
            for start in range(0, height, size if width > 1 else 1):
                if width == 1:
                    rows = [source[i + start, j].load()]
                else:
                    rows = _transpose_blocks(
                        [load_blocks(i + start, j + n, width) for n in range(size)]
                    )
                for n, row in enumerate(rows, start):
                    (out[i + n] + j).store(row)


def _transpose_blocks(rows: list[KernelValue]) -> list[KernelValue]:
    """Transpose each square block of `rows`, by interleaving their halves log2(size) times."""
    size, lanes = len(rows), rows[0].lanes
    low = [n // size * size + n % size // 2 + n % 2 * lanes for n in range(lanes)]
    high = [index + size // 2 for index in low]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[: size // 2], rows[size // 2 :])
        rows = [a.shuffle(indices, b) for a, b in pairs for indices in (low, high)]
    return rows
