"""The tracer, and the op-level IR that the compiler, the eager caches and `learn` read."""
