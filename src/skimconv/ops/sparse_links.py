"""Which sites a window joins, and the caches that remember it.

Output sites are held by the sites that they came from. A neighbour map is held by its source for
as long as its target lives, and refers to neither, so reference counts alone free everything.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch

from skimconv.backends import current_backend
from skimconv.backends.llvm import sparse as llvm_sparse
from skimconv.backends.torch import sparse as torch_sparse
from skimconv.geometry import Geometry
from skimconv.operands.pairs import PairMap
from skimconv.operands.sites import Sites, check_cells
from skimconv.ops.library import is_transformed, resolve_backend

T = TypeVar("T")

# Between two sets of sites. Only patterns that keep changing their taps get this far.
_MOST_MAPS = 64


class Link(NamedTuple):
    """The pairs of sites that `geometry` joins. Their map is built when it is first needed."""

    source: Sites
    target: Sites
    geometry: Geometry  # with one group: maps know nothing of channels
    kernels: ModuleType
    taps: tuple[int, ...] | None = None  # flat kernel indices, or None for all

    def adjoint(self) -> Link:
        return Link(self.target, self.source, self.geometry.adjoint(), self.kernels, self.taps)

    @property
    def is_mirrored(self) -> bool:
        """Whether this is a transpose whose adjoint has the same pairs, with the taps reversed."""
        return (
            self.geometry.transposed
            and self.source is self.target
            and self.taps is None
            and all(a.stride == 1 and a.window == 2 * a.before + 1 for a in self.geometry.axes)
        )

    def pairs(self) -> PairMap:
        if (by_target := self.source.cache.get("maps")) is None:
            by_target = self.source.cache["maps"] = weakref.WeakKeyDictionary()
        maps = by_target.setdefault(self.target, {})
        if len(maps) > _MOST_MAPS:
            maps.clear()
        return remembered(maps, (self.geometry, self.kernels, self.taps), self._build)

    def _build(self) -> PairMap:
        taps = None if self.taps is None else self.source.keys.new_tensor(self.taps)
        pairs: PairMap = self.kernels.neighbours(self.source, self.target, self.geometry, taps)
        return pairs


def link_from(source: Sites, geometry: Geometry, target: Sites | None = None) -> Link:
    """On the current backend, to `target` or else to every output whose window holds a source."""
    plain = is_transformed() or resolve_backend(current_backend(), source.keys) == "torch"
    kernels, geometry = torch_sparse if plain else llvm_sparse, geometry._replace(groups=1)
    if target is None:
        key = "reached", geometry
        found = remembered(source.cache, key, lambda: _reached(source, geometry, kernels))
        target = source if found is None else found
    return Link(source, target, geometry, kernels)


def remembered(cache: dict[Any, Any], key: Hashable, make: Callable[[], T]) -> T:
    try:
        value: T = cache[key]
    except KeyError:
        value = make()
        if not torch._C._are_functorch_transforms_active():  # its tensors die with the transform
            value = cache.setdefault(key, value)
    return value


def _reached(source: Sites, geometry: Geometry, kernels: ModuleType) -> Sites | None:
    """None stands for `source`, which its own cache must not refer to."""
    shape = geometry.output_shape
    check_cells(source.batch_size, shape)
    keys = kernels.reached_keys(source, geometry)
    if shape == source.spatial_shape and torch.equal(keys, source.keys):
        return None
    return Sites(keys, source.batch_size, shape)
