"""Refuses a call whose tables of indices alone would take tens of gigabytes."""

from skimconv.geometry import Pooling

MAX_POOLED_AXIS = 2**29  # each position takes about 60 bytes while the tables are made
MAX_INDEXED_CELLS = 2**31  # each takes 25 bytes or more


def check_pooled_axes(pooling: Pooling) -> None:
    for number, axis in enumerate(pooling.axes):
        if axis.output > MAX_POOLED_AXIS:
            raise ValueError(
                f"the pooling has {axis.output} outputs on spatial axis {number}, but there must "
                "be at most 2^29: pool that axis in pieces"
            )


def check_indexed_cells(what: str, count: int, cells_each: int) -> None:
    if count * cells_each > MAX_INDEXED_CELLS:
        raise ValueError(
            f'there are {count} {what} of up to {cells_each} cells, but the "torch" backend takes '
            "at most 2^31 cells in all: use fewer or smaller ones"
        )
