"""Graph transformations. Each is a function of a `Graph`, listed in `pipeline.PASSES`."""
