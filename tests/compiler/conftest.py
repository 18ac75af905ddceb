"""Every program in these tests is verified between passes, and runs in a poisoned arena."""

import numpy as np
import pytest

from tinygrad_mlp.buffers import allocate_aligned
from tinygrad_mlp.compiler import emitter, memory_planner, pipeline
from tinygrad_mlp.compiler.verifier import verify_graph
from tinygrad_mlp.runtime import executable
from tinygrad_mlp.runtime.program_cache import clear_program_cache

GUARD_BYTES, GAP_BYTES, POISON = 4096, 64, 0xFF  # a float of POISON bytes is a NaN


@pytest.fixture(autouse=True)
def _verify_between_passes(monkeypatch):
    passes = [step for run_pass in pipeline.PASSES for step in (run_pass, verify_graph)]
    monkeypatch.setattr(pipeline, "PASSES", (verify_graph, *passes))
    clear_program_cache()
    yield
    clear_program_cache()  # the programs were compiled with patched thresholds


@pytest.fixture(autouse=True)
def _poison_arenas(monkeypatch):
    """Fill arenas with NaN, and check that the bytes around them and after each block stay NaN."""
    guards, plans, gap_offsets = [], [], {}

    class SpacedAllocator(memory_planner.ArenaAllocator):
        gaps = ()

        def allocate_block(self, *args):
            old_size = self.size
            super().allocate_block(*args)
            if self.size > old_size:
                self.gaps, self.size = (*self.gaps, self.size), self.size + GAP_BYTES

    def plan_memory(*args):
        plans.append(memory_planner.MemoryPlan(*args))
        return plans[-1]

    def emit_program(*args):
        program, plan = emitter.emit_program(*args), plans.pop()
        thread_offsets = range(plan.shared.size, plan.arena_bytes, plan.thread_bytes)
        thread_gaps = [offset + gap for offset in thread_offsets for gap in plan.per_thread.gaps]
        gap_offsets[program] = [*plan.shared.gaps, *thread_gaps]
        return program

    def allocate_arena(program):
        memory = allocate_aligned(program.arena_bytes + 2 * GUARD_BYTES, np.dtype("uint8"))
        memory[:] = POISON
        arena = memory[GUARD_BYTES:-GUARD_BYTES]
        guards.extend([memory[:GUARD_BYTES], memory[-GUARD_BYTES:]])
        guards.extend(arena[offset : offset + GAP_BYTES] for offset in gap_offsets[program])
        return arena.view(np.int64)

    monkeypatch.setattr(memory_planner, "ArenaAllocator", SpacedAllocator)
    monkeypatch.setattr(emitter, "MemoryPlan", plan_memory)
    monkeypatch.setattr(pipeline, "emit_program", emit_program)
    monkeypatch.setattr(executable, "allocate_arena", allocate_arena)
    yield
    assert not guards or (np.concatenate(guards) == POISON).all()
