"""The layout of the control block: the int64 array through which threads share a tiled loop.

Fields that different threads write are on different cache lines, to avoid false sharing.
"""

from ..buffers import CACHE_LINE

MAX_THREAD_COUNT = 64
WORDS_PER_CACHE_LINE = CACHE_LINE // 8

WORK_GENERATION = 0  # incremented when a loop starts and when it ends, so odd while one is running
LOOP_ADDRESS = 1  # the address of the running TILED_LOOP instruction
IS_OWNED = 2  # 1 while a program is running, whose later loops may need the workers
ACTIVE_WORKER_COUNT = WORDS_PER_CACHE_LINE  # workers that may be reading the running loop
FAILED_INSTRUCTION = 2 * WORDS_PER_CACHE_LINE  # the address of an instruction that failed, or 0
SPINNING_WORKER_COUNT = 3 * WORDS_PER_CACHE_LINE  # workers that are in native code, not asleep
NEXT_TILE = 4 * WORDS_PER_CACHE_LINE  # one cache line per thread: the next tile of its partition

CONTROL_BLOCK_WORD_COUNT = NEXT_TILE + MAX_THREAD_COUNT * WORDS_PER_CACHE_LINE
