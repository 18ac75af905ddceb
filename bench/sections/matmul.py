"""Single-core matmul throughput, measured on a chain of square matmuls in a compiled function."""

import numpy as np

lazy import tinygrad_mlp as tg

from ..implementations import Implementation
from ..report import format_number, format_result
from ..runner import Timer
from . import Session

SIZES = [16, 24, 32, 48, 50, 64, 96, 100, 128]


def make_matmul_timer(implementation: Implementation, size: int) -> Timer:
    tg.set_num_threads(1)
    chain_length = 32_000 // size  # long enough to amortize the call overhead
    initial_matrix = np.random.default_rng(0).standard_normal((size, size))
    # Orthogonal, so the values neither overflow nor underflow.
    rotation = np.linalg.qr(initial_matrix).Q
    operands = [
        tg.from_numpy(np.ascontiguousarray(array, np.float32))
        for array in (initial_matrix, rotation)
    ]

    @tg.compile
    def multiply_chain(x: tg.Tensor, w: tg.Tensor) -> tg.Tensor:
        for _ in range(chain_length):
            x = x @ w
        return x

    def run_repeatedly(repeat_count: int) -> None:
        for _ in range(repeat_count):
            multiply_chain(*operands)

    run_repeatedly(2)
    expected = initial_matrix @ np.linalg.matrix_power(rotation, chain_length)
    np.testing.assert_allclose(multiply_chain(*operands).numpy(), expected, atol=1e-2)
    return Timer(run_repeatedly, implementation.target_seconds, units_per_repeat=chain_length)


def run_section(session: Session) -> None:
    if not session.filter_implementations("compile"):
        return
    # A distinct name gets a separate worker, so set_num_threads affects no other benchmark.
    implementation = Implementation("matmul", builder="", library="tinygrad_mlp", thread_count=1)
    report, peak_flops = session.report, session.get_peak_flops(thread_count=1)
    title = f"Matrix product on one core, whose peak is {format_number(peak_flops / 1e9)} GFLOP/s"
    report.start_table(title, ["size", "microseconds", "GFLOP/s", "of peak"])
    peak_percentages = {}
    for size in SIZES:
        label = f"size {size}"
        results = session.runner.run_benchmark([implementation], make_matmul_timer, size)
        result = results[implementation.name]
        flops = result.seconds and 2 * size**3 / result.seconds
        peak_percentages[label] = flops and 100 * flops / peak_flops
        cells = (
            [format_number(flops / 1e9), format_number(peak_percentages[label]) + "%"]
            if flops
            else ["-", "-"]
        )
        report.write_row(str(size), format_result(result), *cells)
        report.record_results("matmul", label, results)
    report.add_minimum("matrix product, percentage of one core's peak", peak_percentages, "%")
