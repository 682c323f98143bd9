"""Going over a clip many times, in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from skimconv.core import private

_MOST_KEPT_BYTES = 256 << 20
_OVERHEAD_BYTES = 512  # for each object, so that countless tiny ones count too


def copied(nested: Any) -> Any:
    return private.tree_map_only(Tensor, Tensor.clone, nested)


class Replay:
    """What `source()` yields: from memory if all of it fits, and otherwise made anew each time."""

    def __init__(self, source: Callable[[], Iterable[Any]]) -> None:
        self._source = source
        self._kept: list[Any] | None = None
        self._may_fit = True

    def __iter__(self) -> Iterator[Any]:
        if self._kept is not None:
            yield from map(copied, self._kept)  # whoever gets one may write to it
            return
        kept, size = [], 0.0
        for each in self._source():
            size += _bytes_of(each)
            self._may_fit &= size <= _MOST_KEPT_BYTES
            if self._may_fit:
                kept.append(copied(each))
            else:
                kept.clear()
            yield each
        if self._may_fit:
            self._kept = kept


def _bytes_of(nested: Any) -> float:
    """An object that is not understood may hold anything, and cannot be copied."""
    return sum(map(_bytes_of_leaf, private.tree_leaves(nested)))


def _bytes_of_leaf(leaf: object) -> float:
    if isinstance(leaf, Tensor):
        return _OVERHEAD_BYTES + leaf.numel() * leaf.element_size()
    return _OVERHEAD_BYTES if isinstance(leaf, int | float | str | None) else math.inf
