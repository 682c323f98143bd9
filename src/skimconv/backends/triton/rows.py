"""The active positions of a mask as a list of rows. Nothing here waits for the device."""

from functools import cached_property
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from skimconv.backends.triton.arguments import index_type
from skimconv.backends.triton.kernels.compact import count_active, list_active
from skimconv.backends.triton.launch import ceil_div, launch
from skimconv.geometry import Walk
from skimconv.operands.layout import rows_of

_RUN = 1024  # flags in a step, and the most programs
_ALIGNED_BYTES = 16  # Triton would compile anew for a mask that starts elsewhere


class ActiveRows:
    """The non-zero positions of booleans [N, 1, *spatial], numbered in row-major order."""

    share = None

    def __init__(self, flags: Tensor) -> None:
        self.flags = flags.contiguous()
        if self.flags.data_ptr() % _ALIGNED_BYTES:
            self.flags = self.flags.clone()

    @property
    def count(self) -> Tensor:
        return self._compacted[1]

    def listed(self) -> Tensor:
        """As long as the mask; only the first `count` mean anything."""
        return self._compacted[0]

    @cached_property
    def _compacted(self) -> tuple[Tensor, Tensor]:
        flags, size, index = self.flags, self.flags.numel(), index_type(self.flags)
        parts = max(min(ceil_div(size, _RUN), _RUN), 1)
        dtype = torch.int32 if index == tl.int32 else torch.int64
        counts, listed, counted = (flags.new_empty(n, dtype=dtype) for n in (parts, size, 1))
        shared = {"flags": flags, "counts": counts, "size": size, "INDEX": index, "RUN": _RUN}
        launch(count_active, parts, flags.device, **shared)
        launch(list_active, parts, flags.device, listed=listed, counted=counted, **shared)
        return listed, counted

    def of(self, walk: Walk) -> "ActiveRows":
        """Those that are rows of `walk`, in its numbering."""
        flags = rows_of(self.flags, walk)
        return self if flags is self.flags else ActiveRows(flags)


def row_arguments(active: ActiveRows | None, total: int) -> dict[str, Any]:
    """For a kernel that takes the active rows, or all `total`."""
    listed, counted = (None, None) if active is None else (active.listed(), active.count)
    return {"listed": listed, "counted": counted, "total": total}
