"""The process-wide cache of compiled programs, keyed by the structure of their traces.

Programs are immutable and refer to no user data, so threads share them. The cache needs no lock,
which a fork could leave held: each step is one dict operation, and two threads that compile the
same structure at once produce equal programs.
"""

import itertools
from dataclasses import dataclass
from typing import Any

from ..compiler.pipeline import compile_structure
from ..compiler.program import ProgramGroup
from ..compiler.structure import Structure

MAX_ENTRY_COUNT = 32
MAX_INSTRUCTION_COUNT = 10_000  # for one entry, which takes 1 to 2 kB for each instruction


@dataclass
class _Entry:
    programs: ProgramGroup
    last_use: int


_entries: dict[Structure, _Entry] = {}
entries_by_trace_key: dict[Any, Any] = {}  # programs that callers find without a structure
_use_counter = itertools.count()


def get_programs(structure: Structure) -> ProgramGroup:
    """Return the programs for `structure`, and compile them if they are not in the cache."""
    if entry := _entries.get(structure):
        entry.last_use = next(_use_counter)
        return entry.programs
    group = compile_structure(structure)
    instruction_count = sum(len(program.instructions) for program in group.programs)
    operation_count = sum(len(trace.operations) for trace in structure.traces)
    if max(instruction_count, operation_count) > MAX_INSTRUCTION_COUNT:
        return group
    entry = _entries.setdefault(structure, _Entry(group, next(_use_counter)))
    for key, _ in sorted(_entries.copy().items(), key=lambda item: -item[1].last_use)[
        MAX_ENTRY_COUNT:
    ]:
        _entries.pop(key, None)
    return entry.programs


def clear_program_cache() -> None:
    _entries.clear()
    entries_by_trace_key.clear()
