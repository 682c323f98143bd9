"""Tables of integers that a kernel reads, and any argument as the word that it is passed in."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor


class Table(array):  # type: ignore[type-arg]
    """64-bit integers as a pointer argument."""

    linked: Sequence[object] = ()


def table(numbers: ArrayLike) -> Table:
    """Integers of any shape, flattened."""
    return Table("q", np.asarray(numbers, np.int64).tobytes())


def linked(entries: Sequence[int | Table]) -> Table:
    """Integers and the addresses of other tables, which live as long as this one."""
    result = Table("q", [word_of(each) if isinstance(each, Table) else each for each in entries])
    result.linked = entries
    return result


def word_of(value: Any) -> int:
    """An integer itself, or the address of a tensor or an `array`; 0 for None."""
    if type(value) is int:
        return value
    if isinstance(value, Tensor):
        return value.data_ptr()
    return 0 if value is None else int(value.buffer_info()[0])
