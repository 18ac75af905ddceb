"""Deferred execution: a plain training loop runs as native programs, while Python still runs.

`interpreter` matches each call against the `call_trie` of earlier calls, and returns pending
tensors. A `segment` holds the calls since the last flush. When a value or a gradient is needed, a
`plan` from the `planner` computes it natively; if there is none, the segment is replayed eagerly.
Results whose graph is not yet differentiated get a `lazy_graph`. `update` runs `optimizer.step()`.
`policy` has the thresholds, and `report` the public functions.
"""
