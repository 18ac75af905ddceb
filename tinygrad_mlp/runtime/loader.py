"""The runtime's entry points: look up or compile the programs of traces, and bind them."""

import contextlib
import gc
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ..buffers import allocate_aligned, get_address
from ..compiler.program import ProgramGroup
from ..compiler.structure import Target
from ..kernels import instruction
from ..tracing.aliasing import AddressRanges
from ..tracing.ir import Trace, TraceInstruction
from .cache_key import extract_structure
from .executable import Executable
from .program_cache import get_programs
from .thread_pool import get_num_threads


@contextlib.contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Compiling allocates many small objects, and collections add a third to its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@pause_garbage_collector()
def load_executable(
    trace: Trace,
    *,
    invariant_arrays: Iterable[np.ndarray] = (),
    local_array_ids: Collection[int] = (),
    thread_count: int | None = None,
) -> Executable:
    """Return an executable that repeats `trace` on the arrays that it recorded.

    Args:
        trace: the instructions and outputs.
        invariant_arrays: arrays that change only before `run_prologue`, such as hyperparameters.
        local_array_ids: the ids of arrays that each run creates anew. Writes to them are dropped.
        thread_count: the maximum number of threads, by default `get_num_threads()`.
    """
    target = Target(instruction.get_vector_bytes(), thread_count or get_num_threads())
    is_invariant = AddressRanges(invariant_arrays).overlaps_range
    structure, buffers = extract_structure([trace], [False], is_invariant, local_array_ids, target)
    return ExecutableGroup(get_programs(structure), {0: trace.instructions}, buffers).executables[0]


@pause_garbage_collector()
def load_executable_group(
    traces: Mapping[int, Trace],
    *,
    varying_arrays: Iterable[np.ndarray] = (),
    packed_traces: Collection[int] = (),
    local_array_ids: Collection[int] = (),
) -> ExecutableGroup:
    """Return executables for traces that run in turn on the same arrays.

    Args:
        traces: the traces, by the keys that the executables will have.
        varying_arrays: arrays that the caller changes between runs. Every other array that no
            trace writes is loop-invariant.
        packed_traces: the keys of the traces whose small parameters move to packed buffers.
        local_array_ids: the ids of arrays that each run creates anew. Writes to them are dropped.
    """
    varying = AddressRanges(varying_arrays)
    structure, buffers = extract_structure(
        list(traces.values()),
        [key in packed_traces for key in traces],
        lambda start, end: not varying.overlaps_range(start, end),
        local_array_ids,
        Target(instruction.get_vector_bytes(), get_num_threads()),
    )
    instructions = {key: trace.instructions for key, trace in traces.items()}
    return ExecutableGroup(get_programs(structure), instructions, buffers)


class ExecutableGroup:
    """Executables that share `buffers`, for the programs of `group` and the keys of `instructions`.

    After a run, the user's arrays of packed parameters are out of date until `store_parameters`.
    """

    def __init__(
        self,
        group: ProgramGroup,
        instructions: Mapping[int, Sequence[TraceInstruction]],
        buffers: list[np.ndarray],
    ) -> None:
        self.programs, self.buffers = group, buffers
        buffers = buffers + [
            allocate_aligned(slot.size, slot.dtype) for slot in group.packed_buffers
        ]
        addresses = list(map(get_address, buffers))
        self._packed_pairs: list[tuple[np.ndarray, np.ndarray]] = []
        self._packed_by_address: dict[int, np.ndarray] = {}
        for slot, (packed_slot, offset) in group.packed_locations.items():
            array = buffers[slot]
            buffers[slot] = packed = buffers[packed_slot][offset : offset + array.size]
            self._packed_pairs.append((array, packed))
            self._packed_by_address[addresses[slot]] = packed
            addresses[slot] = addresses[packed_slot] + offset * array.itemsize
        self.executables = {
            key: Executable(program, buffers, addresses, trace_instructions)
            for (key, trace_instructions), program in zip(instructions.items(), group.programs)
        }
        self.thread_count = max(program.thread_count for program in group.programs)
        self.load_parameters()

    def load_parameters(self) -> bool:
        """Copy the user's arrays to the packed buffers.

        Return False if scalars that share an element now differ, so that a new group is needed.
        """
        for array, packed in self._packed_pairs:
            packed[:] = array
        pairs = self._packed_pairs
        return all(
            array.tobytes() == packed.tobytes() for array, packed in pairs if array.size == 1
        )

    def store_parameters(self) -> None:
        """Copy the packed buffers back to the user's arrays."""
        for array, packed in self._packed_pairs:
            array[:] = packed

    def get_live_array(self, array: np.ndarray) -> np.ndarray:
        """Return the array that holds the values of `array` while the executables run."""
        address = get_address(array)
        packed = self._packed_by_address.get(address)
        if packed is not None and array.flags.c_contiguous and packed.size == array.size:
            return packed.reshape(array.shape)
        for start, packed in self._packed_by_address.items():
            if start <= address < start + packed.nbytes and array.size:
                return np.ndarray(array.shape, array.dtype, packed, address - start, array.strides)
        return array

    def run_prologue(self) -> None:
        for executable in self.executables.values():
            executable.run_prologue()

    def make_error(self, failure: int) -> BaseException:
        """Return the exception for the instruction at address `failure`."""
        executables = self.executables.values()
        return next(e for e in executables if e.contains_address(failure)).make_error(failure)
