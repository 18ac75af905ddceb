"""Each stage of the compiler on its own, on graphs that are small enough to check by hand."""

import pytest

import tinygrad_mlp as tg
from tests.compiler.graphs import build_graph, get_structure
from tinygrad_mlp.compiler.ir import Opcode
from tinygrad_mlp.compiler.memory_planner import MemoryPlan
from tinygrad_mlp.compiler.passes.batch_axis import find_batch_axis
from tinygrad_mlp.compiler.passes.elementwise_fusion import fuse_elementwise
from tinygrad_mlp.compiler.passes.hoisting import hoist_loop_invariants
from tinygrad_mlp.compiler.passes.horizontal_fusion import (
    deduplicate_scalar_state,
    fuse_parameter_updates,
)
from tinygrad_mlp.compiler.passes.in_place_stores import store_in_place
from tinygrad_mlp.compiler.passes.layout import assign_layouts
from tinygrad_mlp.compiler.passes.matmul_fusion import fuse_into_matmul, fuse_into_sums
from tinygrad_mlp.compiler.passes.tiling import schedule_tiled_loops
from tinygrad_mlp.compiler.pipeline import compile_structure
from tinygrad_mlp.compiler.printer import format_graph, format_program
from tinygrad_mlp.compiler.schedule import TiledLoop
from tinygrad_mlp.compiler.structure import ElementType
from tinygrad_mlp.compiler.verifier import VerificationError, verify_graph


def get_values(graph, opcode):
    return [value for value in graph.values if value.opcode is opcode]


def get_function_names(graph):
    return [value.function.name for value in get_values(graph, Opcode.ELEMENTWISE)]


def make_training_step(batch_size):
    x, weight = tg.ones(batch_size, 24), tg.ones(24, 40)

    def step():
        weight.sub_(x.T @ (x @ weight).tanh())

    return step


def test_lowering_turns_writes_into_one_store():
    def update(x):
        x.add_(1).mul_(3)

    assert format_graph(build_graph(update, tg.ones(4))).splitlines() == [
        "v1 = add(m0, 1): float32[4]",
        "v2 = mul(v1, 3): float32[4]",
        "store m0, v2",
    ]


def test_lowering_removes_dead_code_and_common_subexpressions():
    graph = build_graph(lambda x: [x.sin(), x.exp() + x.exp() * 1][1:], tg.ones(4))
    assert get_function_names(graph) == ["exp", "mul"]


def test_lowering_computes_before_broadcasting():
    graph = build_graph(lambda x: [x.expand(50, 4).exp()], tg.ones(4))
    assert [value.shape for value in get_values(graph, Opcode.ELEMENTWISE)] == [(4,)]


def test_lowering_uses_a_host_call_for_an_op_without_a_kernel():
    assert get_values(build_graph(lambda x: [x.asin()], tg.ones(4)), Opcode.HOST_CALL)


def test_matmul_fusion_absorbs_the_bias():
    inputs = tg.ones(5, 3), tg.ones(3, 4), tg.ones(4)
    graph = build_graph(lambda x, w, b: [x @ w + b], *inputs, last_pass=fuse_into_matmul)
    assert format_graph(graph) == "v3 = dot(m0, m1, m2): float32[5, 4]\nreturn v3"


def test_matmul_fusion_keeps_a_product_that_has_another_user():
    graph = build_graph(lambda x: [x @ x + 1, x @ x], tg.ones(3, 3), last_pass=fuse_into_matmul)
    assert get_function_names(graph) == ["add"]


def test_matmul_fusion_turns_a_sum_of_squares_into_a_dot():
    graph = build_graph(lambda x: [(x * x).sum()], tg.ones(9), last_pass=fuse_into_matmul)
    assert format_graph(graph) == "v1 = dot(m0, m0): float32[]\nreturn v1"


@pytest.mark.parametrize("dim", [0, 1])
def test_a_sum_multiplies_its_factors_and_is_negated_afterwards(dim):
    inputs = tg.ones(5, 9), tg.ones(9)
    graph = build_graph(lambda x, y: [(-(x * y)).sum(dim)], *inputs, last_pass=fuse_into_sums)
    (total,) = get_values(graph, Opcode.SUM)
    assert (total.kernel[1], get_function_names(graph)) == ("dot", ["sub"])


def test_hoisting_marks_only_values_of_invariant_buffers():
    x, beta = tg.ones(4), tg.ones(1)
    options = {"invariants": [beta], "last_pass": hoist_loop_invariants}
    graph = build_graph(lambda: [x * (1 - beta) + tg.rand(4).exp()], **options)
    values = get_values(graph, Opcode.ELEMENTWISE)
    assert [value.function.name for value in values if value.is_loop_invariant] == ["sub"]


def test_hoisting_skips_large_values():
    x = tg.ones(2**17 + 1)
    graph = build_graph(lambda: [x.exp()], invariants=[x], last_pass=hoist_loop_invariants)
    assert not graph.outputs[0].value.is_loop_invariant


def test_batch_axis_is_the_axis_that_no_parameter_has():
    graph = build_graph(make_training_step(7), last_pass=find_batch_axis)
    assert graph.batch_axis.size == 7
    assert [graph.batch_axis.get_dim(value) for value in get_values(graph, Opcode.DOT)] == [0, 2]


def test_layout_makes_the_batch_contiguous_and_pads_it_to_vectors():
    graph = build_graph(make_training_step(13), last_pass=assign_layouts)
    activation = get_values(graph, Opcode.DOT)[0]
    assert (activation.shape, activation.strides) == ((13, 40), (1, 16))


def test_layout_returns_outputs_in_the_default_layout():
    graph = build_graph(
        lambda x, w: [x @ w], tg.ones(13, 3), tg.ones(3, 5), last_pass=assign_layouts
    )
    assert graph.outputs[0].value.strides == (5, 1)


@pytest.mark.parametrize(
    ("starts", "store_count"), [([0, 0, 0], 1), ([0, 5, 0], 2), ([0, 1, 2], 3)]
)
def test_only_equal_step_counts_are_deduplicated(starts, store_count):
    counts = [tg.tensor(float(start)) for start in starts]

    def increment():
        for count in counts:
            count.add_(1)

    graph = build_graph(increment, is_packed=True, last_pass=deduplicate_scalar_state)
    assert len(graph.stores) == len(get_function_names(graph)) == store_count


@pytest.mark.parametrize(
    ("is_packed", "shapes"), [(True, [(24,), (9000,)]), (False, [(3,), (10,), (9000,)])]
)
def test_small_parameter_updates_are_packed(is_packed, shapes):
    parameters = [tg.ones(size) for size in (3, 10, 9000)]

    def decay():
        for parameter in parameters:
            parameter.mul_(0.5)

    graph = build_graph(decay, is_packed=is_packed, last_pass=fuse_parameter_updates)
    assert sorted(buffer.shape for buffer in graph.stores) == shapes


def test_packing_is_dropped_if_another_trace_writes_a_deduplicated_scalar():
    first, second = tg.tensor(0.0), tg.tensor(0.0)
    structure = get_structure(lambda: [first.add_(1), second.add_(1)], is_packed=True)
    (trace,) = structure.traces
    assert compile_structure(structure).packed_locations
    unpacked = trace._replace(packs_parameters=False)
    assert not compile_structure(structure._replace(traces=(trace, unpacked))).packed_locations


def get_fused_calls(function, *args):
    """Return the op names and the output count of each fused kernel of `function`."""
    program = compile_structure(get_structure(function, *args)).programs[0].get_fused()
    kernels = [kernel for kernel in program.kernels if kernel[0] == "fused"]
    return [([step[0] for step in steps], len(stored)) for _, _, steps, stored in kernels]


def test_elementwise_fusion_makes_a_chain_one_call():
    calls = get_fused_calls(lambda g, y: [g * (1 - y * y)], tg.ones(9), tg.ones(9))
    assert calls == [(["square", "sub", "mul"], 1)]


def test_elementwise_fusion_stores_an_intermediate_that_has_another_user():
    assert get_fused_calls(lambda x: [x - x * 3, x * 3], tg.ones(9)) == [(["mul", "sub"], 2)]


def test_elementwise_fusion_moves_a_value_to_its_first_user():
    def compute(x):
        mask, total = x.sign(), x.exp().sum()
        return [mask * total]

    graph = build_graph(compute, tg.ones(9), last_pass=fuse_elementwise)
    assert get_function_names(graph) == ["exp", "sign", "mul"]
    assert get_fused_calls(compute, tg.ones(9)) == [(["sign", "mul"], 1)]


def test_elementwise_fusion_stops_at_a_broadcast():
    assert not get_fused_calls(lambda x, y: [x.exp() + y], tg.ones(9), tg.ones(5, 9))


def test_elementwise_fusion_splits_a_group_with_too_many_operands():
    calls = get_fused_calls(lambda *terms: [sum(terms)], *(tg.ones(9) for _ in range(25)))
    assert [len(names) for names, _ in calls] == [16, 9]


def test_tiling_leaves_a_small_batch_whole():
    graph = build_graph(make_training_step(16), last_pass=schedule_tiled_loops)
    assert not any(isinstance(item, TiledLoop) for item in graph.schedule)


def test_tiling_splits_a_reduction_over_a_large_batch():
    graph = build_graph(make_training_step(5000), last_pass=schedule_tiled_loops)
    *_, loop = (item for item in graph.schedule if isinstance(item, TiledLoop))
    (partial,) = (value for value in loop.tiled_dims if value.is_partial)
    assert (loop.length, loop.thread_count) == (5000, 2)
    assert partial.shape == (loop.tile_count, 24, 40)


def test_wide_layer_is_tiled_along_its_outputs_and_updated_in_the_same_loop():
    weight, x = tg.ones(600, 500, requires_grad=True), tg.ones(64, 500)

    def step():
        (grad,) = tg.autograd.grad((x @ weight.T).tanh().square().sum(), [weight])
        weight.data.sub_(grad)

    graph = build_graph(step, last_pass=schedule_tiled_loops)
    (update,) = (view.value for view in graph.stores.values())
    *_, loop = (item for item in graph.schedule if isinstance(item, TiledLoop))
    assert (loop.length, loop.thread_count) == (600, 2)
    assert {update, get_values(graph, Opcode.DOT)[-1]} <= loop.tiled_dims.keys()


def test_attention_keeps_the_batch_contiguous_across_reshapes():
    def attend(x, weight):
        heads = tg.nn.functional.linear(x, weight, weight[0]).view(16, 5, 2, 3).transpose(1, 2)
        return [(heads @ heads.mT).softmax(-1).sum((1, 2, 3))]

    graph = build_graph(attend, tg.ones(16, 5, 6), tg.ones(6, 6), last_pass=assign_layouts)
    projection, scores = get_values(graph, Opcode.DOT)
    assert (projection.shape[:2], projection.strides[:2]) == ((16, 5), (1, 16))
    assert scores.kernel == ("matmul_lanewise",)
    assert len(get_values(graph, Opcode.CONVERT)) == 1  # the transposition of x


def test_instruction_count_does_not_depend_on_the_outer_dims():
    def count_instructions(size):
        operands = tg.ones(size, 3, 8, 4), tg.ones(size, 1, 4, 8)
        structure = get_structure(lambda a, b: [a @ b], *operands)
        return len(compile_structure(structure).programs[0].instructions)

    assert count_instructions(16) == count_instructions(24)


@pytest.mark.parametrize(
    ("update", "opcode"),
    [
        (lambda x: x.mul_(3), Opcode.ELEMENTWISE),
        (lambda x: x.copy_(x[0] * x), Opcode.CONVERT),  # it reads an element that it overwrites
    ],
)
def test_store_is_in_place_unless_the_old_value_is_still_read(update, opcode):
    graph = build_graph(lambda x: update(x)[:0].unbind(), tg.ones(20), last_pass=store_in_place)
    assert [value.opcode for value in graph.values if value.storage_alias] == [opcode]


def test_store_waits_for_instructions_that_can_fail():
    def update(x, indices):
        return [x.mul_(3)[indices]]

    graph = build_graph(update, tg.ones(20), tg.tensor([1, 2]), last_pass=store_in_place)
    assert [value for value in graph.values if value.storage_alias] == graph.schedule[-1:]


def test_store_does_not_wait_for_a_scatter_add_whose_indices_are_checked():
    scale, table = tg.ones(20), tg.ones(5, 3, requires_grad=True)

    def update(indices):
        rows = table[indices]
        scale.mul_(rows.detach().sum())
        return tg.autograd.grad(rows.exp().sum(), table)

    graph = build_graph(update, tg.tensor([1, 2]), last_pass=store_in_place)
    assert [value.opcode for value in graph.values if value.storage_alias] == [Opcode.ELEMENTWISE]


def test_lowering_combines_integer_comparisons_without_a_host_call():
    graph = build_graph(lambda x, y: [(x < y) | (x == y + 2)], tg.arange(4), tg.arange(4))
    assert not get_values(graph, Opcode.HOST_CALL)


def test_memory_plan_reuses_one_block_along_a_chain():
    graph = build_graph(
        lambda x: [x.exp().sin().cos().sum()], tg.ones(99), last_pass=store_in_place
    )
    allocations = MemoryPlan(graph, scratch_bytes=0).allocations
    assert len({allocations[value].offset for value in get_values(graph, Opcode.ELEMENTWISE)}) == 1


def test_program_lists_the_prologue_before_the_body():
    x, scale = tg.ones(16), tg.ones(1)
    structure = get_structure(lambda: [x.mul_(scale.exp())][:0], invariants=[scale])
    lines = format_program(compile_structure(structure).programs[0]).splitlines()
    assert [" ".join(line.split()) for line in lines] == [
        "once:",
        "v1 = exp(m0) 1 x 1",
        "each call:",
        "v3 in m2 = mul(m2, v1) 1 x 16",
    ]


def test_program_does_not_depend_on_addresses():
    first, second = (compile_structure(get_structure(make_training_step(9))) for _ in range(2))
    assert first.programs[0].instructions.tolist() == second.programs[0].instructions.tolist()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda graph, value: graph.values.reverse(), "precedes"),
        (lambda graph, value: value.inputs.append(value.inputs[0]), "2 inputs instead of 1"),
        (lambda graph, value: value.inputs.append(value.inputs[0]._replace(offset=1)), "bounds"),
        (lambda graph, value: setattr(value, "dtype", ElementType.INT64), "another dtype"),
        (lambda graph, value: setattr(value, "shape", (2, 2)), "iteration shape"),
        (lambda graph, value: setattr(value, "is_loop_invariant", True), "loop-invariant"),
        (lambda graph, value: graph.schedule.append(value), "scheduled"),
    ],
)
def test_verifier_rejects_a_corrupt_graph(corrupt, message):
    graph = build_graph(lambda x: [x.exp()], tg.ones(4))
    verify_graph(graph)
    corrupt(graph, graph.outputs[0].value)
    with pytest.raises(VerificationError, match=message):
        verify_graph(graph)
