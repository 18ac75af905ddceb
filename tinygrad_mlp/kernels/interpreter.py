"""The interpreter, which runs any program on one thread or several. numba compiles it.

The `run_*` functions return the address of the instruction that failed, or 0.
"""

from typing import Any

import numpy as np

from .control_block import (
    ACTIVE_WORKER_COUNT,
    FAILED_INSTRUCTION,
    IS_OWNED,
    LOOP_ADDRESS,
    NEXT_TILE,
    SPINNING_WORKER_COUNT,
    WORDS_PER_CACHE_LINE,
    WORK_GENERATION,
)
from .instruction import (
    ADDRESS,
    BODY_LENGTH,
    COUNTDOWN,
    END,
    INSTRUCTION_WORD_COUNT,
    JUMP,
    KERNEL,
    TAIL_LENGTH,
    TARGET,
    THREAD_COUNT,
    THREAD_STRIDE,
    TILE_COUNT,
    TILE_STRIDE,
    TILED_LOOP,
    USED_OPERAND_COUNT,
)
from .intrinsics import (
    allocate_instruction,
    as_address,
    as_pointer,
    atomic_add,
    atomic_load,
    call_function,
    offset_pointer,
    pause_cpu,
    yield_thread,
)

# A waiting thread spins MAX_SPIN_COUNT times before it starts to yield its core. An idle worker
# then yields MAX_YIELD_COUNT times, for about a millisecond, before it returns to Python to sleep.
MAX_SPIN_COUNT, MAX_YIELD_COUNT = 200, 3000
# It waits longer during a program's serial parts, since nothing wakes it before the program ends.
EXTRA_YIELD_COUNT = 100_000


def run_program(program_address: int, control_block_address: int) -> int:
    """Run instructions until END. If `control_block_address` is 0, use only this thread."""
    instruction = as_pointer(program_address, np.int64)
    while instruction[KERNEL] != END:
        if instruction[KERNEL] == JUMP:
            instruction[COUNTDOWN] -= 1
            if instruction[COUNTDOWN]:
                instruction = as_pointer(instruction[TARGET], np.int64)
                continue
        elif instruction[KERNEL] == TILED_LOOP:
            failure = run_tiled_loop(instruction, control_block_address)
            if failure:
                return failure
            nested_count = instruction[BODY_LENGTH] + instruction[TAIL_LENGTH]
            instruction = offset_pointer(instruction, nested_count * INSTRUCTION_WORD_COUNT)
        elif call_function(instruction[KERNEL], instruction, offset_pointer(instruction, ADDRESS)):
            return as_address(instruction)
        instruction = offset_pointer(instruction, INSTRUCTION_WORD_COUNT)
    return 0


def run_tile(loop: Any, tile_index: int, thread_index: int) -> int:
    """Run the body of the TILED_LOOP instruction `loop` on one tile."""
    addresses = allocate_instruction()
    instruction, length = offset_pointer(loop, INSTRUCTION_WORD_COUNT), loop[BODY_LENGTH]
    if loop[TAIL_LENGTH] and tile_index == loop[TILE_COUNT] - 1:
        instruction = offset_pointer(instruction, length * INSTRUCTION_WORD_COUNT)
        length = loop[TAIL_LENGTH]
    for _ in range(length):
        for operand in range(instruction[USED_OPERAND_COUNT]):
            addresses[operand] = (
                instruction[ADDRESS + operand]
                + tile_index * instruction[TILE_STRIDE + operand]
                + thread_index * instruction[THREAD_STRIDE + operand]
            )
        if call_function(instruction[KERNEL], instruction, addresses):
            return as_address(instruction)
        instruction = offset_pointer(instruction, INSTRUCTION_WORD_COUNT)
    return 0


def run_tiled_loop(loop: Any, control_block_address: int) -> int:
    """Run every tile of `loop`, together with any workers that join in time."""
    thread_count, main_thread = loop[THREAD_COUNT], 0
    if thread_count == 1 or not control_block_address:
        for tile_index in range(loop[TILE_COUNT]):
            failure = run_tile(loop, tile_index, main_thread)
            if failure:
                return failure
        return 0
    control_block = as_pointer(control_block_address, np.int64)
    for thread_index in range(thread_count):
        first_tile = thread_index * loop[TILE_COUNT] // thread_count
        control_block[NEXT_TILE + thread_index * WORDS_PER_CACHE_LINE] = first_tile
    control_block[LOOP_ADDRESS], control_block[FAILED_INSTRUCTION] = as_address(loop), 0
    atomic_add(control_block, WORK_GENERATION, 1)  # odd: workers may join
    claim_tiles(loop, control_block, main_thread)
    atomic_add(control_block, WORK_GENERATION, 1)  # even: wait for the workers that joined
    spin_count = 0
    while atomic_load(control_block, ACTIVE_WORKER_COUNT):
        spin_count += 1
        back_off(spin_count)
    return control_block[FAILED_INSTRUCTION]


def claim_tiles(loop: Any, control_block: Any, thread_index: int) -> None:
    """Run this thread's partition, whose data may still be in its cache, then steal from others."""
    thread_count = loop[THREAD_COUNT]
    for offset in range(thread_count):
        partition = (thread_index + offset) % thread_count
        end = (partition + 1) * loop[TILE_COUNT] // thread_count
        counter = NEXT_TILE + partition * WORDS_PER_CACHE_LINE
        while atomic_load(control_block, counter) < end:
            tile_index = atomic_add(control_block, counter, 1)
            failure = run_tile(loop, tile_index, thread_index) if tile_index < end else 0
            if failure:
                control_block[FAILED_INSTRUCTION] = failure


def run_worker_loop(thread_index: int, control_block_address: int) -> int:
    """Join each tiled loop that starts, and return when none has started for a while."""
    control_block = as_pointer(control_block_address, np.int64)
    atomic_add(control_block, SPINNING_WORKER_COUNT, 1)
    last_generation, spin_count = 0, 0
    while spin_count < MAX_YIELD_COUNT + EXTRA_YIELD_COUNT * atomic_load(control_block, IS_OWNED):
        generation = atomic_load(control_block, WORK_GENERATION)
        if generation % 2 == 0 or generation == last_generation:
            spin_count += 1
            back_off(spin_count)
            continue
        last_generation = generation
        atomic_add(control_block, ACTIVE_WORKER_COUNT, 1)
        # If the loop is still running now, it cannot finish until this worker is inactive again.
        if atomic_load(control_block, WORK_GENERATION) == generation:
            loop = as_pointer(control_block[LOOP_ADDRESS], np.int64)
            if thread_index < loop[THREAD_COUNT]:
                claim_tiles(loop, control_block, thread_index)
                spin_count = 0
        atomic_add(control_block, ACTIVE_WORKER_COUNT, -1)
    atomic_add(control_block, SPINNING_WORKER_COUNT, -1)
    return 0


def back_off(spin_count: int) -> None:
    """Wait briefly, in a spin loop that has run `spin_count` times."""
    if spin_count < MAX_SPIN_COUNT:
        pause_cpu()
    else:
        yield_thread()
