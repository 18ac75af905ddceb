"""A program that shuffles row indices. It is not traced, so no trace depends on their count."""

import numpy as np

from ..buffers import get_address
from ..kernels import instruction
from ..random import Generator
lazy from ..kernels import native

_SCRATCH_ROW_COUNT = 1024 // instruction.INSTRUCTION_WORD_COUNT + 1  # 8 kB after the END row


def make_shuffle_program(order: np.ndarray, generator: Generator) -> np.ndarray:
    """Return instructions that write `randperm(len(order))`, drawn from `generator`, to `order`."""
    program = np.zeros((2 + _SCRATCH_ROW_COUNT, instruction.INSTRUCTION_WORD_COUNT), np.int64)
    lane_count = instruction.get_vector_bytes() // 4
    program[0, instruction.KERNEL] = native.load_kernel(("permutation",), "float32", lane_count)
    program[0, instruction.COLUMN_COUNT] = len(order)
    addresses = program[0, instruction.ADDRESS :]
    addresses[instruction.OUTPUT] = get_address(order)
    addresses[instruction.INPUT_0] = generator.address
    addresses[instruction.SCRATCH] = get_address(program[2])
    return program
