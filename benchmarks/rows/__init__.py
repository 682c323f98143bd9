"""Every case, as data: one module per family of rows."""

from benchmarks.rows import masked

CASES = (*masked.CASES,)
