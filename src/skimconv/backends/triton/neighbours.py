"""Neighbour maps on the device."""

from functools import cached_property

import torch
from torch import Tensor

from skimconv.backends.triton.arguments import constant
from skimconv.backends.triton.kernels import neighbours as kernels
from skimconv.backends.triton.kernels.sites import Neighbours
from skimconv.backends.triton.launch import ceil_div, launch
from skimconv.backends.triton.tiles import SPARSE_ROWS
from skimconv.geometry import Geometry
from skimconv.operands.sites import Sites

_TAPS_TOGETHER = 8


class NeighbourMap:
    """For the kernel's flat indices `taps`, or for all. It holds no reference to the sites."""

    def __init__(
        self, source: Sites, target: Sites, geometry: Geometry, taps: Tensor | None
    ) -> None:
        self.targets, self.taps = len(target), geometry.taps if taps is None else len(taps)
        self.tiles, like = ceil_div(self.targets, SPARSE_ROWS), target.keys
        table = like.new_empty((self.targets, self.taps), dtype=torch.int32)
        signatures, (keys, rows) = torch.empty_like(like), source.ascending
        shared = {"table": table, "targets": self.targets, "taps": self.taps}
        axes = *zip(*geometry.axes, strict=True), constant(geometry.transposed)
        shape = {"ROWS": SPARSE_ROWS, "TAPS": _TAPS_TOGETHER}
        launch(
            kernels.find_neighbours,
            self.tiles,
            like.device,
            target_keys=target.keys,
            source_keys=keys,
            source_rows=rows,
            kernel_taps=taps,
            signatures=signatures,
            axes=kernels.Axes._make(axes),
            sources=len(source),
            halvings=max(len(source) - 1, 0).bit_length(),
            **shared,
            **shape,
        )
        order = signatures.argsort(stable=True)
        used, counts = table.new_empty((self.tiles, self.taps)), table.new_empty(self.tiles)
        self._is_used = torch.empty_like(used, dtype=torch.bool)
        lists = {"order": order, "used": used, "used_counts": counts, "is_used": self._is_used}
        launch(kernels.list_taps, self.tiles, like.device, **lists, **shared, **shape)
        self.by_tile = Neighbours(table, order, used, counts, self.taps, constant(SPARSE_ROWS))

    @cached_property
    def by_tap(self) -> Neighbours:
        """With the tiles of each tap as its lists."""
        is_unused = (~self._is_used.T).contiguous().view(torch.uint8)
        lists = is_unused.argsort(dim=1, stable=True).contiguous()
        return self.by_tile._replace(lists=lists, counts=self._is_used.sum(0))
