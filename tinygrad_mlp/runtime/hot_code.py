"""Run counting, so that code is generated only for the programs that repay its compile time.

A program starts on the kernels of single ops, goes on with fused kernels, and ends with the
sequence kernels of `specialization`. All three give the same bits.
"""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ..buffers import allocate_aligned, get_address
from ..compiler.program import Program
from ..kernels import instruction
from .host_callback import HostCallback
from .specialization import InstructionSequence, SlotLocations, find_sequences
lazy from ..kernels import native

# A program is hot after this many cycles per instruction, when fusing it would have saved about the
# time that `get_fused` takes. It then also uses its sequence kernels, if they are cached.
HOT_CYCLES_PER_INSTRUCTION = 500_000
SPECIALIZATION_CYCLES = 40_000_000  # after this many in all, a child process compiles them
MIN_HOT_RUN_COUNT = 4  # however long a run is, the first ones do not wait for the compiler
MIN_COUNTDOWN = 64  # runs between two calls from native code, which take a few microseconds each


@dataclass
class Profile:
    """The runs of a program in all of its executables, such as the folds of a search."""

    hot_run_count: int
    run_count: int = 0
    sequences: dict[SlotLocations, list[InstructionSequence]] = field(default_factory=dict)

    @property
    def is_hot(self) -> bool:
        return self.run_count >= self.hot_run_count

    def get_countdown(self) -> int:
        """Return the number of runs after which to look for faster code again."""
        interval = max(MIN_COUNTDOWN, self.run_count // 8)
        return interval if self.is_hot else min(interval, self.hot_run_count - self.run_count)


_profiles: weakref.WeakKeyDictionary[Program, Profile] = weakref.WeakKeyDictionary()


def get_profile(program: Program) -> Profile:
    if program not in _profiles:
        hot_cycles = HOT_CYCLES_PER_INSTRUCTION * len(program.instructions)
        hot_run_count = max(MIN_HOT_RUN_COUNT, math.ceil(hot_cycles / program.cycle_count))
        _profiles[program] = Profile(hot_run_count)
    return _profiles[program]


def load_sequences(
    program: Program, locations: SlotLocations
) -> list[tuple[InstructionSequence, int]] | None:
    """Return the sequences of the fused `program` and their addresses, or None until they exist."""
    profile, target = get_profile(program), (program.compute_dtype.value, program.lane_count)
    if locations not in profile.sequences:
        profile.sequences[locations] = find_sequences(program.get_fused(), locations)
    sequences = profile.sequences[locations]
    keys = tuple(sequence.kernel for sequence in sequences)
    if native.are_kernels_cached(keys, *target):
        return list(zip(sequences, native.load_kernels(keys, *target)))
    if profile.run_count * program.cycle_count >= SPECIALIZATION_CYCLES:
        native.request_kernels(keys, *target)
    return None


class Trampoline:
    """A program at a fixed `address` that counts its runs, and jumps to a replaceable body.

    The count is native, so it includes the runs of a native loop. When a countdown ends, the method
    `on_countdown` runs before the body, in the thread that runs the program.

    Attributes:
        errors: the exceptions of `on_countdown`, such as a KeyboardInterrupt. Each fails one run.
    """

    def __init__(self, body_address: int, on_countdown: Callable[[], None]) -> None:
        get_method = weakref.WeakMethod(on_countdown)  # a cycle would retain the program's buffers
        self._callback = HostCallback([lambda: (method := get_method()) and method()])
        self.errors = self._callback.errors
        words = allocate_aligned(3 * instruction.INSTRUCTION_WORD_COUNT, np.dtype(np.int64))
        self._jump, call, self._resume = words.reshape(3, -1)
        self._jump[instruction.KERNEL] = self._resume[instruction.KERNEL] = instruction.JUMP
        call[instruction.KERNEL] = self._callback.address
        self.address, self.callback_address = get_address(words), get_address(call)
        self.set_body(body_address)

    def set_body(self, address: int) -> None:
        """Make later runs jump to `address`. Any thread may call this during a run."""
        self._jump[instruction.TARGET] = self._resume[instruction.TARGET] = address

    def start_countdown(self, run_count: int) -> None:
        """Call `on_countdown` once, at the start of the `run_count`th run from now. 0 is never."""
        self._jump[instruction.COUNTDOWN] = run_count
