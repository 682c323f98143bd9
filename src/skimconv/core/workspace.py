"""Memory that a model's calls share although their sizes differ, as those of sparse input do."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from skimconv.core import memory
from skimconv.core.layout import strides_of

_LEAST_BYTES = 1 << 17  # the C library keeps smaller blocks mapped
_HEADROOM, _MOST_EXCESS = 1.125, 1.5

_current = contextvars.ContextVar["Workspace | None"]("workspace", default=None)


class Workspace:
    """It keeps the blocks of the latest call, and hands out those that nobody else refers to."""

    def __init__(self) -> None:
        self._blocks: list[tuple[int, memory.Kept]] = []  # ascending in size
        self._used: set[int] = set()  # their addresses, in this call

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token, self._used = _current.set(self), set()
        try:
            yield
        finally:
            _current.reset(token)
            self._blocks = [each for each in self._blocks if each[1].address in self._used]

    def take(self, like: Tensor, size: int) -> torch.UntypedStorage:
        fitting = (each for each in self._blocks if size <= each[0] <= size * _MOST_EXCESS)
        kept = next((k for own, k in fitting if k.is_unused() and k.is_as_it_was(own)), None)
        if kept is None:
            size = int(size * _HEADROOM)
            kept = memory.Kept.of(memory.mapped(like, (size,), (1,), torch.uint8).untyped_storage())
            if size + sum(own for own, _ in self._blocks) <= memory.recycler.allowance:
                self._blocks = sorted([*self._blocks, (size, kept)], key=lambda each: each[0])
        self._used.add(kept.address)
        return kept.storage


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous, and in the workspace that is in use, if any."""
    workspace, size = _current.get(), math.prod(shape) * (dtype or like.dtype).itemsize
    if workspace is None or size < _LEAST_BYTES or not memory.may_recycle(like):
        return memory.empty(like, shape, False, dtype)
    storage = workspace.take(like, size)
    return like.new_empty(0, dtype=dtype).set_(storage, 0, shape, strides_of(shape, False))
