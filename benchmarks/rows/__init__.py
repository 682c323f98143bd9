"""Every case, as data: one module per family of rows."""

import re
from collections.abc import Sequence

from benchmarks.case import Case
from benchmarks.rows import (
    any_rank,
    blocks,
    depthwise,
    masked,
    minkowski,
    models,
    never_slower,
    precision,
    pretraining,
    pruned,
    sparse,
)

CASES = (
    *masked.CASES,
    *any_rank.CASES,
    *depthwise.CASES,
    *pruned.CASES,
    *blocks.CASES,
    *sparse.CASES,
    *minkowski.CASES,
    *pretraining.CASES,
    *models.CASES,
    *precision.CASES,
    *never_slower.CASES,
)


def select(cases: Sequence[Case], rows: Sequence[str], *keywords: str) -> list[Case]:
    """The cases of these rows (`M1`) or families (`M`) whose names contain all `keywords`."""

    def names(case: Case) -> set[str]:
        return {case.row, re.sub(r"\d+$", "", case.row)}

    for row in rows:
        if not any(row in names(case) for case in cases):
            known = ", ".join(dict.fromkeys(case.row for case in cases))
            raise ValueError(f"ROW {row!r} is neither a row nor a family; the rows are {known}")
    in_rows = [case for case in cases if not rows or names(case) & set(rows)]
    chosen = [case for case in in_rows if all(k.lower() in case.name.lower() for k in keywords)]
    if not chosen:
        wanted = " and ".join(map(repr, keywords))
        raise ValueError(f"-k: no chosen case has {wanted} in its name; --list shows the names")
    return chosen
