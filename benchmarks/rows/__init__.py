"""Every case, as data: one module per family of rows."""

from benchmarks.rows import any_rank, blocks, depthwise, masked, models, pruned, sparse

CASES = (
    *masked.CASES,
    *any_rank.CASES,
    *depthwise.CASES,
    *pruned.CASES,
    *blocks.CASES,
    *sparse.CASES,
    *models.CASES,
)
