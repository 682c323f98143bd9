"""`Coordinates`: one level of a network whose input has no grid."""

from __future__ import annotations

import torch
from torch import Tensor

from skimconv.core import private
from skimconv.core.cache import Cache
from skimconv.core.checks import check_strided
from skimconv.core.tracing import untraceable
from skimconv.operands.sites import Sites, check_readable, first_appearances, first_true, kept_in
from skimconv.operands.sparse import SparseTensor, at_sites, without_channels
from skimconv.ops.arguments import Ints, check_rank, per_axis
from skimconv.ops.coordinates.box import Box

MAX_COORDINATE = 2**53  # points are placed in float64
_MOST_GRIDS = 16  # that one set is laid on, besides its own

reads_coordinates = untraceable("work on signed coordinates", "use a SparseTensor on a fixed grid")


class Coordinates:
    """Distinct sites with signed coordinates, all multiples of a stride, in a fixed row order.

    It is immutable and holds the neighbour maps, so the layers of one level should share one.

    Args:
        coords: Integers `[n, 1 + D]`, the batch index first. Of equal rows the first is kept.
        stride: The distance between neighbouring cells: an int, or one for each axis.
    """

    _box: Box
    _sites: Sites  # on the grid of the box

    @reads_coordinates
    def __init__(self, coords: Tensor, stride: Ints = 1) -> None:
        coords = _integers("coords", coords, None)
        check_rank("coords", coords.shape[1] - 1)
        steps = per_axis("stride", stride, coords.shape[1] - 1, 1)
        _check_rows(coords, coords[:, :1] < 0, "the batch index must not be negative")
        is_far = (coords < -MAX_COORDINATE) | (coords > MAX_COORDINATE)
        _check_rows(coords, is_far, "each entry must be from -2^53 to 2^53")
        if max(steps) > 1:
            is_between = coords[:, 1:] % coords.new_tensor(steps) != 0
            _check_rows(coords, is_between, f"a site must lie at multiples of the stride, {steps}")
        self._box = Box.around(coords, steps)
        self._sites = self._box.sites(first_appearances(self._box.keys_of(coords))[0])

    def __len__(self) -> int:
        return len(self._sites)

    @property
    def coords(self) -> Tensor:
        """int64 `[n, 1 + D]`, as a fresh tensor."""
        return self._box.coords_of(self._sites)

    @property
    def stride(self) -> tuple[int, ...]:
        return self._box.stride

    @property
    def origin(self) -> tuple[int, ...]:
        """The coordinates of the first cell of the grid that `tensor` gives."""
        return self._box.origin

    @property
    def batch_size(self) -> int:
        return self._box.batch_size

    @property
    def device(self) -> torch.device:
        return self._sites.keys.device

    def tensor(self, features: Tensor) -> SparseTensor:
        """`[n, C]` at these sites, on a grid around them with one cell for each stride."""
        return at_sites(features, self._sites)

    @reads_coordinates
    def rows_of(self, coords: Tensor) -> Tensor:
        """The row of each of `[m, 1 + D]`, or -1."""
        coords = _integers("coords", coords, 1 + len(self.stride)).to(self.device)
        keys = torch.where(self._box.holds(coords), self._box.keys_of(coords), -1)
        return self._sites.rows_of(keys)

    @reads_coordinates
    def strided(self, factor: Ints) -> Coordinates:
        """Every site rounded down to a stride that is `factor` times this one, ascending."""
        factors = per_axis("factor", factor, len(self.stride), 1)
        stride = [step * times for step, times in zip(self.stride, factors, strict=True)]
        box = self._box.at_stride(per_axis("the new stride", stride, len(stride), 1))
        return _placed(box, box.sites(box.keys_of(self.coords).unique()))

    @reads_coordinates
    def expanded(self, offsets: Tensor, stride: Ints | None = None) -> Coordinates:
        """Every site plus each of `offsets` `[K, D]`, ascending, at this stride or a finer one."""
        rank, coords = len(self.stride), self.coords
        steps = per_axis("stride", self.stride if stride is None else stride, rank, 1)
        offsets = _integers("offsets", offsets, rank).to(self.device)
        every = torch.cat([offsets, offsets.new_tensor([self.stride])])
        if not len(offsets) or (every % every.new_tensor(steps)).any():
            raise ValueError(
                f"stride is {steps}, but must divide the present one, {list(self.stride)}, and "
                f"each of one or more offsets, which are {offsets.tolist()}"
            )
        tight, reach = Box.around(coords, self.stride), private.listed(offsets.T)
        low = [first + min(each) for first, each in zip(tight.origin, reach, strict=True)]
        high = [last + max(each) for last, each in zip(tight.last, reach, strict=True)]
        if max(-min(low), *high) > MAX_COORDINATE:
            raise ValueError(f"offsets lead to {low} and {high}, but must stay within 2^53")
        box = Box.between(self.batch_size, low, high, steps)
        # Keys are linear in the coordinates, so an offset moves every key by the same amount.
        moves = torch.nn.functional.pad(offsets, (1, 0))
        shifts = box.keys_of(moves + moves.new_tensor((0, *tight.origin)))
        keys = box.keys_of(coords + moves[0])[:, None] + (shifts - shifts[0])
        return _placed(box, box.sites(keys.unique()))

    @reads_coordinates
    def select(self, rows: Tensor) -> Coordinates:
        """The rows where booleans `[n]` are set, or those with the given numbers in that order."""
        return _placed(self._box, without_channels(self._sites).select(rows).sites)

    @reads_coordinates
    def union(self, other: Coordinates) -> Coordinates:
        """These sites in their order, then those that only `other` has."""
        check_is_coordinates("other", other)
        if other.stride != self.stride:
            raise ValueError(
                f"other has stride {list(other.stride)}, but must have {list(self.stride)}"
            )
        box, theirs = self._box.joined(other._box, self.stride), other.coords.to(self.device)
        coords = torch.cat([self.coords, theirs[self.rows_of(theirs) < 0]])
        return _placed(box, box.sites(box.keys_of(coords)))

    def to(self, device: torch.device | str) -> Coordinates:
        """On another device. Each call for that device gives the same neighbour maps."""
        if device == self.device:
            return self
        place = torch.empty(0, device=device).device  # "cuda" gets its index
        if place == self.device:
            return self
        moved = kept_in(self._sites.cache, ("moved", place), lambda: self._sites.to(place))
        return _placed(self._box, moved)

    def __repr__(self) -> str:
        return (
            f"Coordinates(sites={len(self)}, stride={list(self.stride)}, "
            f"batch_size={self.batch_size}, device='{self.device}')"
        )


def _placed(box: Box, sites: Sites) -> Coordinates:
    made = Coordinates.__new__(Coordinates)
    made._box, made._sites = box, sites
    return made


def box_of(coordinates: Coordinates) -> Box:
    return coordinates._box


def sites_in(box: Box, coordinates: Coordinates) -> Sites:
    """The same rows on the grid of a box that holds them. They are kept, and so are their maps."""
    if box == coordinates._box:
        return coordinates._sites
    grids = coordinates._sites.cache.setdefault("grids", Cache(_MOST_GRIDS))
    return kept_in(grids, box, lambda: box.sites(box.keys_of(coordinates.coords)))


def check_is_coordinates(name: str, value: object) -> None:
    if not isinstance(value, Coordinates):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a skimconv.Coordinates")


def _integers(name: str, given: Tensor, columns: int | None) -> Tensor:
    check_strided(name, given)
    check_readable(name, given)
    if given.is_floating_point() or given.is_complex() or given.dtype == torch.bool:
        raise TypeError(f"{name} is {given.dtype}, but must hold integers: use .floor().long()")
    if given.ndim != 2 or columns not in (None, given.shape[1]):
        raise ValueError(
            f"{name} has shape {list(given.shape)}, but must be [n, {columns or '1 + D'}]"
        )
    return given.long()


def _check_rows(coords: Tensor, is_wrong: Tensor, rule: str) -> None:
    if is_wrong.any():
        row = first_true(is_wrong.any(1))
        raise ValueError(f"coords[{row}] is {coords[row].tolist()}, but {rule}")
