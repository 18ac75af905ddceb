"""Benchmark tinygrad_mlp against the installed peer libraries. See `python -m bench -h`."""
