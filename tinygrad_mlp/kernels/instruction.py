"""The format of a program: an int64 matrix in which each row is one instruction.

An instruction is a kernel call or a control opcode. The constants here are indices of its fields.
"""

from .target import get_vector_bytes as get_vector_bytes

OPERAND_COUNT = 19  # the outputs and inputs, then LOOPS

# KERNEL is an opcode, or the address of `kernel(instruction, operand_addresses) -> has_failed`.
# The other three fields are the kernel's loop bounds.
KERNEL, ROW_COUNT, COLUMN_COUNT, DEPTH = range(4)
# The remaining fields have one word per operand: `instruction[ROW_STRIDE + INPUT_0]`, for example.
ADDRESS = 4
ROW_STRIDE = ADDRESS + OPERAND_COUNT  # in elements
COLUMN_STRIDE = ROW_STRIDE + OPERAND_COUNT
# In a tiled loop, an address advances by this many bytes per tile index and per thread index.
TILE_STRIDE = COLUMN_STRIDE + OPERAND_COUNT
THREAD_STRIDE = TILE_STRIDE + OPERAND_COUNT
USED_OPERAND_COUNT = THREAD_STRIDE + OPERAND_COUNT  # one word: later operands have no address
FAILED_CALL = USED_OPERAND_COUNT + 1  # one word: which of a sequence kernel's calls has failed
INSTRUCTION_WORD_COUNT = (FAILED_CALL + 8) // 8 * 8  # padded to whole cache lines

# Operand indices.
OUTPUT, INPUT_0, INPUT_1, INPUT_2 = range(4)
SCRATCH = 4  # temporary memory, such as the packed blocks of a large matmul
CONSTANTS = 5  # parameters of the kernel, such as the bounds of a range check
INVALID_VALUE = 6  # a float64 that receives the value that failed a check
LOOPS = OPERAND_COUNT - 1  # the loops around a call: see `blocking.run_loop_nest`

# Opcodes.
END, TILED_LOOP, JUMP = range(3)

# JUMP decrements COUNTDOWN, and continues at the address TARGET unless the result is 0.
COUNTDOWN, TARGET = 1, 2

# TILED_LOOP runs the next BODY_LENGTH instructions once for each of TILE_COUNT tiles, on up to
# THREAD_COUNT threads. A partial last tile runs the TAIL_LENGTH instructions after those instead.
TILE_COUNT, BODY_LENGTH, TAIL_LENGTH, THREAD_COUNT = range(1, 5)

# The register tile of a matmul (see `matmul`), and the cache blocks of a large one (`blocking`).
TILE_ROWS, TILE_VECTORS = 6, 2
BLOCK_ROWS, BLOCK_COLUMNS, BLOCK_DEPTH = 144, 128, 256
SCRATCH_SIZE = BLOCK_DEPTH * (BLOCK_COLUMNS + BLOCK_ROWS)  # in elements
