"""Generates the LLVM IR of vector kernels from their registry keys."""

from typing import Any

from llvmlite import ir

from . import elementwise, matmul, reductions, registry, rng
from .vector_builder import KERNEL_SIGNATURE, KernelBuilder

_EMITTERS: dict[str, Any] = {
    "map": elementwise.emit_map,
    "fused": elementwise.emit_fused_map,
    "fused_scalar": elementwise.emit_fused_scalar,
    "scalar": elementwise.emit_scalar_op,
    "convert": elementwise.emit_convert,
    "take": elementwise.emit_take,
    "check": elementwise.emit_range_check,
    "transpose": elementwise.emit_transpose,
    "uniform": rng.emit_uniform,
    "bernoulli": rng.emit_bernoulli,
    "permutation": rng.emit_permutation,
    "reduce_rows": reductions.emit_row_reduction,
    "reduce_columns": reductions.emit_column_reduction,
    "matmul_outer_product": matmul.emit_outer_product_matmul,
    "matmul_lanewise": matmul.emit_lanewise_matmul,
    "matmul_inner_product": matmul.emit_inner_product_matmul,
}


def emit_kernel(builder: KernelBuilder, key: registry.KernelKey) -> None:
    family, *parameters = key
    _EMITTERS[family](builder, *parameters)
    builder.emit_return()


def generate_kernel(key: registry.KernelKey, dtype: str, lanes: int) -> tuple[str, str]:
    """Return a module's IR, and the name of its function."""
    function = ir.Function(ir.Module(), KERNEL_SIGNATURE, "kernel")
    emit_kernel(KernelBuilder(function, dtype, lanes), key)
    return str(function.module), function.name
