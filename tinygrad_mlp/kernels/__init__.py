"""Native code: kernels on raw buffers, and the interpreter that runs a program of kernel calls.

Other packages use `instruction`, `control_block`, `registry` and `native`. The modules that define
machine code are imported only when `object_cache` lacks that code:

- Vector kernels (`elementwise`, `reductions`, `matmul`, `rng`) emit LLVM IR with `vector_builder`.
  `sequence` inlines a list of their calls into one kernel.
- The other functions (`interpreter`, `blocking`, `scalar`) are Python that numba translates
  to LLVM IR, in `numba_frontend`.
"""
