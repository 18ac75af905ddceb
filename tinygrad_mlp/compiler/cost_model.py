"""The thresholds and cost estimates that passes decide by. They affect speed, not correctness."""

import math

from ..kernels import instruction, registry
from .ir import Opcode, Value, View
from .schedule import BatchAxis
from .strides import Shape, divide_up, round_up
from .structure import ITEM_SIZES, ElementType

# Larger invariant values are recomputed in each run, so that no copy of a data set is retained.
MAX_HOISTED_SIZE = 2**17
# The update of a larger parameter takes so long that packing saves no measurable call overhead.
MAX_PACKED_SIZE = 2**13
# Less work than this does not pay for another thread's cache misses.
MIN_CYCLES_PER_THREAD = 20_000
# Threads that are already running can share a much shorter loop.
MIN_LOOP_CYCLES_PER_THREAD = 4_000
# The activations of one batch tile should stay in the level 2 cache together with the weights.
BATCH_TILE_BYTES = 96 * 1024
# Larger weights are fetched again for each batch tile, which this many rows amortize.
MAX_CACHED_WEIGHT_BYTES, WIDE_TILE_ROWS = 256 * 1024, 128
# A parameter tile is small enough that its gradient and optimizer state stay in the cache.
PARAMETER_TILE_SIZE = 2**13
# A tile of adjacent elements is a whole number of vectors and of cache lines.
TILE_ALIGNMENT = 16
# A matmul with a deeper reduction may pack its operands. Each tile packs them again, which costs
# more than a gradient tile that outgrows the level 2 cache, so its tiles are long.
MIN_PACKED_DEPTH, PACKED_TILE_ROWS = 64, 512
# A longer fused kernel saves little more memory traffic, and is less likely to be reused.
MAX_FUSED_OP_COUNT = 32
# The cost of a kernel call, without its loop.
CALL_CYCLES = 30
# From these sizes on, the features of a sequence model fill vectors as well as its batch does, and
# the default layout keeps less in the cache: the matrix of one attention head, and one weight.
MIN_WIDE_ATTENTION_SIZE, MAX_NARROW_WEIGHT_COUNT = 2**10, 2**14

TILEABLE_OPCODES = frozenset(
    (
        *(Opcode.ELEMENTWISE, Opcode.CONVERT, Opcode.CHECK, Opcode.TAKE, Opcode.ASSEMBLE),
        *(Opcode.SUM, Opcode.AMAX, Opcode.ARGMAX, Opcode.DOT),
    )
)


def estimate_cycles(value: Value, lane_count: int) -> float:
    """Estimate the processor cycles in each run that tiling `value` could spread over threads."""
    if value.is_loop_invariant or value.opcode not in TILEABLE_OPCODES:
        return 0
    vector_count = math.prod(value.iteration_shape) / lane_count
    if value.opcode is Opcode.DOT:  # a matrix-vector product is bound by loads, not arithmetic
        return vector_count * (0.5 if len(value.shape) > 1 else 1.5)
    if value.function is None:
        return vector_count * 2
    return vector_count * (8 if value.function.name in registry.COMPUTE_BOUND_OPS else 1)


def get_depth(value: Value) -> int:
    """Return the number of terms that each element of `value` reduces."""
    return math.prod(value.iteration_shape[len(value.shape) :])


def select_thread_count(cycles: float, max_thread_count: int) -> int:
    return max(1, min(max_thread_count, int(cycles // MIN_CYCLES_PER_THREAD)))


def select_loop_thread_count(cycles: float, program_thread_count: int) -> int:
    min_cycles = min(MIN_LOOP_CYCLES_PER_THREAD, MIN_CYCLES_PER_THREAD)
    return max(1, min(program_thread_count, int(cycles // min_cycles)))


def balance_tile_size(length: int, max_size: int, thread_count: int, alignment: int) -> int:
    """Return a size near or below `max_size` that gives each thread the same number of tiles."""
    tile_count = round_up(divide_up(length, max_size), thread_count)
    return round_up(divide_up(length, tile_count), alignment)


def count_tokens(batch: BatchAxis[Value], value: Value) -> int:
    """Return how many rows `value` has for each index of the batch."""
    return math.prod(value.iteration_shape[dim] for dim in batch.token_dims.get(value, ()))


def select_batch_tile_size(
    batch: BatchAxis[Value],
    token_count: int,
    row_bytes: int,
    weight_bytes: int,
    thread_count: int,
    lane_count: int,
) -> int:
    """Return the tile size, if each index has `token_count` rows of `row_bytes` of activations."""
    is_wide = weight_bytes > MAX_CACHED_WEIGHT_BYTES
    if is_wide and batch.size * token_count <= WIDE_TILE_ROWS * max(2, thread_count):
        return batch.size  # each layer is tiled along its outputs, so a thread keeps its weights
    max_size = min(512, max(BATCH_TILE_BYTES // row_bytes, WIDE_TILE_ROWS if is_wide else 48))
    if token_count > 1 or batch.size < 8 * max_size:
        alignment = TILE_ALIGNMENT if batch.is_contiguous or token_count == 1 else 1
        max_size = divide_up(max_size, token_count)
        tile_size = balance_tile_size(batch.size, max_size, thread_count, alignment)
        # A few threads with one tile each gain more from balance than from whole cache lines.
        even_size = round_up(divide_up(batch.size, thread_count), max(lane_count, 8))
        is_efficient = thread_count <= 4 and even_size * token_count > lane_count
        return min(tile_size, even_size) if is_efficient else tile_size
    # With many tiles, the size need not depend on `thread_count`, and then neither do results.
    # An odd multiple of the alignment spreads the rows over the cache's sets.
    return max_size // (2 * TILE_ALIGNMENT) * 2 * TILE_ALIGNMENT - TILE_ALIGNMENT


def is_worth_tiling(value: Value, lane_count: int, thread_count: int) -> bool:
    """Whether a value without a tiled batch dim exceeds the cache or has work for two threads."""
    if max([value.size, *map(_count_distinct_elements, value.inputs)]) > PARAMETER_TILE_SIZE:
        return True
    is_slow = estimate_cycles(value, lane_count) > 2 * MIN_LOOP_CYCLES_PER_THREAD
    return thread_count > 1 and (is_slow or 4 * value.size >= PARAMETER_TILE_SIZE)


def select_outer_dim(value: Value, thread_count: int) -> int:
    """Return the outermost dim in memory that is long enough to split, or else the longest."""
    if value.opcode is Opcode.TAKE:
        return 0
    dims = sorted(range(len(value.shape)), key=lambda dim: -value.strides[dim])
    # Each thread needs several rows of a matmul, since it reads the whole right factor for them.
    min_size = max(8, 4 * thread_count) if len(dims) == 2 else 8
    return max(dims, key=lambda dim: min(value.shape[dim], min_size))


def select_parameter_tile_size(tiled_dims: dict[Value, int], length: int, thread_count: int) -> int:
    """Return the tile size for values whose `tiled_dims` all have size `length`."""
    largest = max(tiled_dims, key=lambda value: value.size)
    width, matmuls = largest.size // length, [v for v in tiled_dims if v.opcode is Opcode.DOT]
    depth = max((get_depth(value) for value in matmuls if len(value.shape) < 3), default=0)
    # The rows of a matmul's register tile, or of the blocks that a transposition moves.
    row_count = instruction.TILE_ROWS if depth else 8 if len(largest.shape) == 2 else 1
    if depth > MIN_PACKED_DEPTH and width > 1:
        is_largest_packed = get_depth(max(matmuls, key=lambda v: v.size)) > MIN_PACKED_DEPTH
        max_size = PACKED_TILE_ROWS if is_largest_packed else instruction.BLOCK_ROWS
    else:
        max_size = max(2 * row_count if depth else 1, PARAMETER_TILE_SIZE // width)
    if tiled_dims[largest] == largest.contiguous_dim:
        return balance_tile_size(length, max_size, thread_count, TILE_ALIGNMENT)
    alignment = row_count if length > 8 * row_count else 1  # aligning few rows unbalances threads
    return balance_tile_size(length, max_size, thread_count, alignment)


def _count_distinct_elements(view: View) -> int:
    return math.prod(size for size, stride in zip(view.shape, view.strides) if stride)


def is_partial_reduction_cheap(value: Value, tile_count: int) -> bool:
    """Whether one partial result for each tile is smaller than the tile's operands."""
    operand_size = sum(map(_count_distinct_elements, value.inputs[:2])) // tile_count
    return value.size <= max(4096, operand_size // 3)


def is_batch_contiguous_better(
    batch: BatchAxis[Value], layers: list[Value], lane_count: int
) -> bool:
    """Whether vectors should run along the batch, rather than along the outputs of `layers`."""
    token_count = max((count_tokens(batch, layer) for layer in layers), default=1)
    for layer in layers:
        dim = batch.dims[layer]
        a_size, b_size = (_count_distinct_elements(view) for view in layer.inputs[:2])
        if all(view.strides[dim] for view in layer.inputs[:2]):  # a product for each index
            columns, depth = layer.iteration_shape[-2:]
            is_wide = min(columns, depth) >= 16 and columns * depth >= MIN_WIDE_ATTENTION_SIZE
            if is_wide or 2 * batch.size < lane_count:
                return False
        elif token_count > 1:
            weight_count = b_size if layer.inputs[0].strides[dim] else a_size
            if weight_count > MAX_NARROW_WEIGHT_COUNT:
                return False
    row_count, max_size = batch.size * token_count, max((v.size for v in layers), default=0)
    return 4 * row_count >= 3 * lane_count or max_size <= 4 * row_count**2


def estimate_copy_cycles(shape: Shape) -> float:
    """The call overhead, plus a cost per element that is lower if vectors can transpose blocks."""
    return 30 + math.prod(shape) * (0.25 if len(shape) > 1 and min(shape) >= 4 else 1)


def estimate_outer_product_cycles(m: int, n: int, depth: int, lane_count: int) -> float:
    """Estimate an m x n matmul whose vectors run along n: two FMAs a cycle, or their latency."""
    vector_count = divide_up(n, lane_count)
    tile_width = 8 if m == 1 else instruction.TILE_VECTORS
    tile_count = divide_up(m, instruction.TILE_ROWS) * divide_up(vector_count, tile_width)
    return depth * max(m * vector_count / 2, 4 * tile_count) * (1.15 if n % lane_count else 1)


def estimate_inner_product_cycles(
    m: int, n: int, depth: int, lane_count: int, tile_count: int
) -> float:
    """Estimate an m x n matmul whose vectors run along `depth`, with a lane reduction per tile."""
    cycles_per_vector = 0.62 if m > 1 and n > 3 else 0.8
    cycles = m * n * (divide_up(depth, lane_count) * cycles_per_vector + 2.5 * tile_count)
    return cycles * 2 if min(m, n, depth) > 64 else cycles  # this kernel has no cache blocking


def is_worth_blocking(m: int, n: int, depth: int, dtype: ElementType) -> bool:
    """Whether the right factor exceeds the level 1 cache, and is reused enough to be packed."""
    return m >= 18 and depth > MIN_PACKED_DEPTH and depth * n * ITEM_SIZES[dtype] > 24 * 1024
