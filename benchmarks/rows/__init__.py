"""Every case, as data: one module per family of rows."""

from benchmarks.rows import any_rank, depthwise, masked, pruned, sparse

CASES = (*masked.CASES, *any_rank.CASES, *depthwise.CASES, *pruned.CASES, *sparse.CASES)
