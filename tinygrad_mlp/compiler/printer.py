"""Text forms of a graph and of a program."""

from ..kernels import instruction
from ..kernels.registry import KernelKey
from .ir import CallAttributes, Graph, Opcode, Value
from .program import LOOP_NEST_KERNEL, Program
from .structure import Literal


class _ValueNames(dict[Value, str]):
    """Names values in order of appearance: `m` for a buffer in memory, `v` for a computed value."""

    def __missing__(self, value: Value) -> str:
        if value.opcode is Opcode.CONSTANT:
            return f"{value.get_attributes(Literal).value:g}"
        self[value] = f"{'m' if value.opcode is Opcode.BUFFER else 'v'}{len(self)}"
        return self[value]

    def format_assignment(self, value: Value, kernel: KernelKey) -> str:
        inputs = [self[view.value] for view in value.untiled_inputs + value.inputs]
        if value.opcode is Opcode.HOST_CALL:
            kernel = ("NumPy's", value.get_attributes(CallAttributes).operation.name)
        elif kernel[0] == "map" and value.inputs:
            kernel = kernel[1][:1]
        elif kernel[0] in ("fused", "fused_scalar"):
            kernel, inputs = ("fused", *(step[0] for step in kernel[2])), ["..."]
        call = f"{' '.join(map(str, kernel))}({', '.join(inputs)})"
        target = self[value]
        alias = f" in {self[value.storage_alias[0]]}" if value.storage_alias else ""
        return f"{target}{alias} = {call}"


def format_graph(graph: Graph) -> str:
    """Return one line for each computed value, store and output of `graph`."""
    names, lines = _ValueNames(), []
    for value in graph.values:
        if value.opcode not in (Opcode.BUFFER, Opcode.CONSTANT):
            kernel = value.kernel or (value.function.name if value.function else value.opcode,)
            lines.append(
                f"{names.format_assignment(value, kernel)}: {value.dtype}{list(value.shape)}"
            )
    lines += [
        f"store {names[buffer]}, {names[view.value]}" for buffer, view in graph.stores.items()
    ]
    return "\n".join(lines + [f"return {names[view.value]}" for view in graph.outputs])


def format_program(program: Program) -> str:
    """Return one line for each instruction of `program`, with the kernel's sizes on the right."""
    names, lines, loop_end = _ValueNames(), ["once:"], 0
    for index, words in enumerate(program.instructions[:-1].tolist()):
        if (value := program.source_values[index]) is not None:
            kernel = program.kernels[program.kernel_indices[index]]
            if is_loop := kernel == LOOP_NEST_KERNEL:
                nest_index = words[instruction.ADDRESS + instruction.LOOPS] // 8
                kernel = program.kernels[program.kernel_references[nest_index]]
            assignment = "loop: " * is_loop + names.format_assignment(value, kernel)
            sizes = words[instruction.ROW_COUNT : instruction.ADDRESS]
            sizes = [] if value.opcode is Opcode.HOST_CALL else [str(n) for n in sizes if n]
            text = ("    " if index <= loop_end and loop_end else "  ") + assignment
            lines.append(f"{text:<72} {' x '.join(sizes)}".rstrip())
        elif words[instruction.KERNEL] == instruction.TILED_LOOP:
            loop_end = index + words[instruction.BODY_LENGTH] + words[instruction.TAIL_LENGTH]
            tile_count, thread_count = (
                words[instruction.TILE_COUNT],
                words[instruction.THREAD_COUNT],
            )
            lines.append(f"  {tile_count} tiles, on up to {thread_count} threads:")
        else:
            lines.append("each call:")
    return "\n".join(lines)
