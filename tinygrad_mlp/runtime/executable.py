"""A program bound to buffers, to an arena of its own, and to the addresses of its kernels."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import ops
from ..buffers import allocate_aligned, get_address
from ..compiler.ir import CheckAttributes, Opcode, ScatterAttributes
from ..compiler.printer import format_program
from ..compiler.program import ARENA_SLOT, HOST_CALL_KERNEL, ArrayLocation, Program
from ..kernels import instruction
from ..tracing.ir import TraceInstruction
from . import hot_code
from .host_callback import HostCallback, bind_host_call
from .specialization import find_overlapping_slots, install_sequence
from .thread_pool import ThreadCountTuner, pool
lazy from ..kernels import native


def allocate_arena(program: Program) -> np.ndarray:
    return allocate_aligned(program.arena_bytes // 8, np.dtype(np.int64))


class _Binding(NamedTuple):
    """The instructions and arguments of `program`, with absolute addresses."""

    program: Program
    instructions: np.ndarray
    arguments: np.ndarray
    slot_addresses: np.ndarray

    @property
    def body_address(self) -> int:
        return get_address(self.instructions[self.program.body_start])

    def contains_address(self, address: int) -> bool:
        return 0 <= address - get_address(self.instructions) < self.instructions.nbytes


class Executable:
    """A runnable instance of `program`, for one thread at a time. It keeps `buffers` alive.

    Args:
        program: the relocatable program.
        buffers: a flat array for each slot.
        addresses: the address of each of `buffers`.
        trace_instructions: the trace, which supplies the ops and options of host calls.

    Attributes:
        outputs: views of the arena, which the next run overwrites.
        entry: the interpreter. On one thread, `entry(address, 0)` is equivalent to `run()`, except
            that it returns a failure for `make_error`, or 0.
    """

    def __init__(
        self,
        program: Program,
        buffers: Sequence[np.ndarray],
        addresses: Sequence[int],
        trace_instructions: Sequence[TraceInstruction],
    ) -> None:
        self.program, self.thread_count = program, program.thread_count
        self._arena = arena = allocate_arena(program)
        self._buffers = buffers
        self.outputs = [self._get_array(location) for location in program.outputs]

        self._slot_addresses, self._host_address = addresses, 0
        if program.host_calls:
            calls = [
                bind_host_call(
                    trace_instructions[index],
                    list(map(self._get_array, inputs)),
                    self._get_array(output),
                )
                for index, inputs, output in program.host_calls
            ]
            self._host_callback = HostCallback(calls)
            self._host_address = self._host_callback.address
        arena[program.constant_indices] = program.constant_words
        self._bindings = [self._bind_program(program)]  # the last one runs
        self._prologue_address = get_address(self._bindings[0].instructions)
        self._trampoline = hot_code.Trampoline(self._bindings[0].body_address, self._on_countdown)
        self.address = self._trampoline.address
        self._profile = profile = hot_code.get_profile(program)
        self._start_countdown(1 if profile.is_hot else profile.get_countdown())
        self.entry = native.load_interpreter()
        self._tuner = ThreadCountTuner(self.thread_count)

    def _bind_program(self, program: Program) -> _Binding:
        keys = tuple([key for key in program.kernels if key != HOST_CALL_KERNEL])
        addresses = native.load_kernels(keys, program.compute_dtype.value, program.lane_count)
        kernels = dict(zip(keys, addresses)) | {HOST_CALL_KERNEL: self._host_address}
        arguments = program.arguments.copy()
        for word_index, kernel_index in program.kernel_references.items():
            arguments[word_index] = kernels[program.kernels[kernel_index]]
        # The final zeros are for commands, and for NULL_SLOT.
        kernel_addresses = np.array([*(kernels[name] for name in program.kernels), 0], np.int64)
        own_addresses = get_address(arguments), get_address(self._arena), 0
        slot_addresses = np.array([*self._slot_addresses, *own_addresses], np.int64)

        words = allocate_aligned(program.instructions.size, np.dtype(np.int64))
        bound = words.reshape(program.instructions.shape)
        bound[:] = program.instructions
        bound[:, instruction.KERNEL] += kernel_addresses[program.kernel_indices]
        bound[:, instruction.ADDRESS : instruction.ROW_STRIDE] += slot_addresses[
            program.operand_slots
        ]
        return _Binding(program, bound, arguments, slot_addresses)

    def _on_countdown(self) -> None:
        """Count the runs since the last call, and switch to faster code if there is any."""
        self._profile.run_count += self._countdown
        self._start_countdown(self._profile.get_countdown())  # first, in case of KeyboardInterrupt
        if not self._profile.is_hot:
            return
        if len(self._bindings) == 1:
            self._bindings.append(self._bind_program(self.program.get_fused()))
        fused = self._bindings[-1]
        self._trampoline.set_body(fused.body_address)
        locations = find_overlapping_slots(self._buffers, self._slot_addresses)
        if (sequences := hot_code.load_sequences(self.program, locations)) is not None:
            for sequence, address in sequences:
                install_sequence(fused.instructions, sequence, address, fused.slot_addresses)
            self._start_countdown(0)

    def _start_countdown(self, run_count: int) -> None:
        self._countdown = run_count
        self._trampoline.start_countdown(run_count)

    def _get_array(self, location: ArrayLocation) -> np.ndarray:
        slot, offset, shape, strides, dtype = location
        buffer = self._arena if slot == ARENA_SLOT else self._buffers[slot]
        return np.ndarray(shape, dtype, buffer, offset, strides)

    @property
    def bound_arrays(self) -> list[np.ndarray]:
        """Flat arrays over the buffers that the program reads or writes."""
        return [self._buffers[slot] for slot in self.program.bound_slots]

    @property
    def written_arrays(self) -> list[np.ndarray]:
        """Flat arrays over the buffers that the program writes."""
        return [self._buffers[slot] for slot in self.program.written_slots]

    def run_prologue(self) -> None:
        """Compute the loop-invariant values. Call it first, and when their inputs change."""
        if failure := self.entry(self._prologue_address, 0):
            raise self.make_error(failure)

    def run(self) -> None:
        if self.thread_count > 1:
            start_time = time.perf_counter()
            failure = pool.run(self.entry, self.address, self._tuner.thread_count)
            self._tuner.record_timing(time.perf_counter() - start_time, 1)
        else:
            failure = self.entry(self.address, 0)
        if failure:
            raise self.make_error(failure)

    def contains_address(self, address: int) -> bool:
        is_callback = address == self._trampoline.callback_address
        return is_callback or any(binding.contains_address(address) for binding in self._bindings)

    def make_error(self, failure: int) -> BaseException:
        """Return the exception that eager code raises for the instruction at address `failure`."""
        if failure == self._trampoline.callback_address:
            return self._trampoline.errors.pop()
        program, bound, arguments, _ = next(
            b for b in self._bindings if b.contains_address(failure)
        )
        index = (failure - get_address(bound)) // bound.strides[0]
        value = program.source_values[index + bound[index, instruction.FAILED_CALL]]
        assert value is not None
        if value.opcode is Opcode.HOST_CALL:
            return self._host_callback.errors.pop()
        invalid_value = np.ndarray(1, np.float64, arguments, program.invalid_value_offset)
        if value.opcode is Opcode.CHECK:
            checked = invalid_value.astype(value.inputs[0].value.dtype)
            try:
                ops.check_range.forward(checked, *value.get_attributes(CheckAttributes))
            except (IndexError, RuntimeError) as error:
                return error
        if value.opcode is Opcode.SCATTER_ADD:
            shape = value.get_attributes(ScatterAttributes).indexed_shape
        else:
            shape = value.untiled_inputs[0].shape[:-1]
        sizes = " or ".join(map(str, shape))
        return IndexError(
            f"index {invalid_value[0]:.0f} is out of bounds for a dim of size {sizes}"
        )

    def __str__(self) -> str:
        return format_program(self._bindings[-1].program)
