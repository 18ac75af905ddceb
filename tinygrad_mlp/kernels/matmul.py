"""The forms of the matrix product `out = a @ b + c`. The compiler picks the cheapest.

All keep a tile of the result in registers for the whole sum, so that each loaded value is used
several times. Twelve accumulators keep two multiply-add units busy, and leave four of AVX2's
sixteen registers for the operands.
"""

import operator

from . import instruction
from .reductions import reduce_lanes
from .vector_builder import KernelBuilder, KernelValue, Variable


def emit_outer_product_matmul(builder: KernelBuilder) -> None:
    """Accumulate outer products: each step broadcasts scalars of `a` against vectors of `b`.

    Vectors run along the rows of `out` and `b`, so `a` may have any strides.

    `b` is read in panels one tile wide. The panel at column j starts at `j * b.column_stride`: a
    stride of 1 is an ordinary matrix, and a stride of DEPTH is a copy packed panel by panel.
    """
    out, a, b, c = (builder.load_operand(operand) for operand in range(4))
    lanes, panel_width = builder.lanes, instruction.TILE_VECTORS * builder.lanes

    def emit_tile(
        i: KernelValue, height: int, starts: list[KernelValue], mask: KernelValue | None = None
    ) -> None:
        """Compute `height` rows from row `i`, with one vector at each column in `starts`."""
        positions = [(r, v) for r in range(height) for v in range(len(starts))]
        accumulators = {position: Variable(builder.make_vector(0)) for position in positions}
        with builder.emit_if(c.column_stride != 0):
            for r, v in positions:
                accumulators[r, v].value = (c[i + r] + starts[v]).load(lanes, mask)
        with builder.emit_if(c.column_stride == 0):
            for r, v in positions:
                accumulators[r, v].value = c[i + r].load().broadcast(lanes)
        rows = [a[i + r] for r in range(height)]
        columns = [
            b.base + (j & -panel_width) * b.column_stride + (j & (panel_width - 1)) for j in starts
        ]
        for k in builder.emit_range(0, builder.depth):
            b_vectors = [(column + b.row_stride * k).load(lanes, mask) for column in columns]
            for r, row in enumerate(rows):
                a_element = (row + a.column_stride * k).load().broadcast(lanes)
                for v, vector in enumerate(b_vectors):
                    accumulators[r, v].value += a_element * vector
        for r, v in positions:
            (out[i + r] + starts[v]).store(accumulators[r, v].value, mask)

    # A masked store is slow, so a partial last vector is shifted left to end with the row, and
    # recomputes a few columns. That is invalid if `b` is packed or if `c` aliases `out`.
    may_overlap = (
        (b.column_stride == 1) & (c.address != out.address) & (builder.column_count >= lanes)
    )
    end = may_overlap.select(builder.column_count, builder.column_count & -lanes)

    def emit_tile_row(i: KernelValue, height: int) -> None:
        """Tiles of one or two rows are made wider, to keep enough independent accumulators."""
        column = Variable(builder.make_int(0))
        vector_counts = [8] * (height == 1) + [4] * (height <= 2) + [instruction.TILE_VECTORS, 1]
        for vector_count in vector_counts:
            with builder.emit_while(lambda: column.value + (vector_count - 1) * lanes < end):  # noqa: B023
                *starts, last = (column.value + v * lanes for v in range(vector_count))
                emit_tile(i, height, [*starts, last.clamp_max(end - lanes)])
                column.value = last + lanes
        with builder.emit_if(end != builder.column_count):
            emit_tile(i, height, [end], builder.make_prefix_mask(builder.column_count - end))

    next_row = Variable(builder.make_int(0))
    with builder.emit_while(lambda: next_row.value < builder.row_count):
        i, remaining = next_row.value, builder.row_count - next_row.value
        # Two tiles of 4 rows beat one of 6 and one of 2, whose few accumulators are latency-bound.
        is_split_evenly = (remaining == 7) | (remaining == 8)
        tile_height = is_split_evenly.select(4, remaining.clamp_max(instruction.TILE_ROWS))
        for height in range(1, instruction.TILE_ROWS + 1):
            with builder.emit_if(tile_height == height):
                emit_tile_row(i, height)
        next_row.value = i + tile_height


def emit_inner_product_matmul(builder: KernelBuilder) -> None:
    """Compute dot products: `out[i, j]` is row i of `a` times row j of `b`.

    Vectors run along the summed dim. Each result needs a reduction across lanes, so this form suits
    a large DEPTH and a narrow output.
    """
    out, a, b, c = (builder.load_operand(operand) for operand in range(4))
    lanes = builder.lanes

    def emit_tile(i: KernelValue, j: KernelValue, height: int, width: int) -> None:
        accumulators = [
            [Variable(builder.make_vector(0)) for _ in range(width)] for _ in range(height)
        ]
        for k, _, mask in builder.emit_vector_loops(builder.depth):
            a_vectors = [(a[i + r] + k).load(lanes, mask) for r in range(height)]
            for n in range(width):
                b_vector = (b[j + n] + k).load(lanes, mask)
                for r in range(height):
                    accumulators[r][n].value += a_vectors[r] * b_vector
        for r in range(height):
            vectors = [accumulator.value for accumulator in accumulators[r]]
            result = Variable(reduce_lanes(vectors, operator.add))
            with builder.emit_if(c.column_stride != 0):
                result.value += (c[i + r] + j).load(width)
            with builder.emit_if(c.column_stride == 0):
                result.value += c[i + r].load()
            (out[i + r] + j).store(result.value)

    for i, height in builder.emit_chunk_loops(builder.row_count, [3, 2, 1]):
        widths = sorted({min(lanes, 8 if height == 1 else 4), min(lanes, 4), 2, 1}, reverse=True)
        for j, width in builder.emit_chunk_loops(builder.column_count, widths):
            emit_tile(i, j, height, width)


def emit_lanewise_matmul(builder: KernelBuilder) -> None:
    """Compute a separate matrix-vector product in each lane, as attention does for each sequence.

    `out[i, j] = sum(a[i, k][j] * b[k, j] for k) + c[i, j]`, with vectors along j in every operand.
    """
    out, a, b, c = (builder.load_operand(operand) for operand in range(4))
    for j, width, mask in builder.emit_vector_loops(builder.column_count, 2):
        for i, height in builder.emit_chunk_loops(builder.row_count, [4, 2, 1]):
            accumulators = [Variable(c[i + r].load().broadcast(width)) for r in range(height)]
            with builder.emit_if(c.column_stride != 0):
                for r, accumulator in enumerate(accumulators):
                    accumulator.value = (c[i + r] + j).load(width, mask)
            for k in builder.emit_range(0, builder.depth):
                b_vector = (b[k] + j).load(width, mask)
                for r, accumulator in enumerate(accumulators):
                    accumulator.value += (a[i + r, k] + j).load(width, mask) * b_vector
            for r, accumulator in enumerate(accumulators):
                (out[i + r] + j).store(accumulator.value, mask)
