"""Which sites a window joins, and the caches that remember it.

Output sites are held by the sites that they came from. A neighbour map is held by its source for
as long as its target lives, and refers to neither, so reference counts alone free everything.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from skimconv.backends import current_backend
from skimconv.core.cache import Cache
from skimconv.core.failure import KernelError
from skimconv.core.neighbours import NeighbourMap
from skimconv.geometry import Geometry
from skimconv.operands.sites import Sites, check_cells, kept_in
from skimconv.select import TORCH, fall_back, is_transformed, selector_for

R = TypeVar("R")

# Of the outputs of a set of sites, and of the maps between two. Only windows and patterns that
# keep changing get this far.
_MOST_KEPT = 64
# A map has a table of its taps, and an entry for each tap in each block of sites.
_MOST_TAPS, _MOST_LOOK_UPS = 2**20, 2**36


class SiteLink(NamedTuple):
    """The pairs of sites that `geometry` joins. Their map is built when it is first needed."""

    source: Sites
    target: Sites
    geometry: Geometry  # with one group: maps know nothing of channels
    kind: type[NeighbourMap]
    taps: tuple[int, ...] | None = None  # flat kernel indices, or None for all
    backend: str = "auto"  # under which it was made, for the backward pass

    def adjoint(self) -> SiteLink:
        return SiteLink(self.target, self.source, self.geometry.adjoint(), *self[3:])

    def forward_twin(self) -> SiteLink:
        """This one, or for a mirrored one its adjoint, so a submanifold layer trains on one map."""
        return self.adjoint() if self.is_mirrored else self

    @property
    def is_mirrored(self) -> bool:
        """Whether this is a transpose whose adjoint has the same pairs, with the taps reversed."""
        return (
            self.geometry.transposed
            and self.source is self.target
            and self.taps is None
            and all(a.stride == 1 and a.window == 2 * a.before + 1 for a in self.geometry.axes)
        )

    def compute(self, work: Callable[[NeighbourMap], R]) -> R:
        """With its map, or with PyTorch's if a kernel cannot be built."""
        try:
            return work(self.neighbours())
        except KernelError as error:
            fall_back(error, self.backend)
        return work(self._replace(kind=TORCH.neighbour_map(0)).neighbours())

    def neighbours(self) -> NeighbourMap:
        if (by_target := self.source.cache.get("maps")) is None:
            by_target = self.source.cache["maps"] = weakref.WeakKeyDictionary()
        maps = by_target.setdefault(self.target, Cache(_MOST_KEPT))
        return kept_in(maps, (self.geometry, self.kind, self.taps), self._build)

    def _build(self) -> NeighbourMap:
        taps = None if self.taps is None else self.source.keys.new_tensor(self.taps)
        return self.kind(self.source, self.target, self.geometry, taps)


def link_from(
    source: Sites,
    geometry: Geometry,
    target: Sites | None = None,
    taps: tuple[int, ...] | None = None,
) -> SiteLink:
    """On the current backend, to `target` or else to every output whose window holds a source."""
    _check_size(geometry, taps, source)
    selector = TORCH if is_transformed() else selector_for(source.keys)
    kind, geometry = selector.neighbour_map(0), geometry._replace(groups=1)
    if target is None:
        reached = source.cache.setdefault("reached", Cache(_MOST_KEPT))
        found = kept_in(reached, geometry, lambda: _reached(source, geometry, kind))
        target = source if found is None else found
    _check_size(geometry, taps, target)
    entries = (geometry.taps if taps is None else len(taps)) * max(len(source), len(target))
    kind = selector.neighbour_map(entries)
    return SiteLink(source, target, geometry, kind, taps, current_backend())


def _check_size(geometry: Geometry, taps: tuple[int, ...] | None, sites: Sites) -> None:
    count = geometry.taps if taps is None else len(taps)
    if count > _MOST_TAPS or count * len(sites) > _MOST_LOOK_UPS:
        raise ValueError(
            f"kernel_size is {[axis.kernel for axis in geometry.axes]} and uses {count} taps at "
            f"{len(sites)} sites, but a SparseTensor takes at most 2^20 taps, and 2^36 taps times "
            "sites: use smaller windows in turn, or global_pool to pool whole samples"
        )


def _reached(source: Sites, geometry: Geometry, kind: type[NeighbourMap]) -> Sites | None:
    """None stands for `source`, which its own cache must not refer to."""
    shape = geometry.output_shape
    check_cells(source.batch_size, shape)
    try:
        keys = kind.reached_keys(source, geometry)
    except KernelError as error:
        fall_back(error)
        keys = TORCH.neighbour_map(0).reached_keys(source, geometry)
    if shape == source.spatial_shape and torch.equal(keys, source.keys):
        return None
    return Sites.in_order(keys, source.batch_size, shape)
