"""Every case, as data: one module per family of rows."""

from benchmarks.rows import any_rank, masked

CASES = (*masked.CASES, *any_rank.CASES)
