"""The active cells of a batch of grids, as one 64-bit key for each row."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from skimconv.core import copies, private
from skimconv.core.checks import check_storage, check_strided
from skimconv.core.tracing import untraceable

T = TypeVar("T")

MAX_CELLS = 2**62
MAX_ROWS = 2**31 - 1

# All sites by the identity of their keys, which operators get in their place.
lenders: weakref.WeakValueDictionary[int, Sites] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Sites:
    """Distinct cells in a fixed row order. Kernels trust them, and nothing changes them.

    The constructor keeps `keys` and believes that they are distinct and on the grid. What a user
    gives goes through `from_coords`.
    """

    keys: Tensor  # contiguous int64 [n]: the row-major index over (batch, *spatial_shape)
    batch_size: int
    spatial_shape: tuple[int, ...]
    # What is derived from these sites. Nothing in it may refer back to them, so both go at once.
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        check_cells(self.batch_size, self.spatial_shape)
        # `is_compiling` also says yes while another thread compiles, and these keys are real then.
        if not (torch.compiler.is_dynamo_compiling() or private.is_faking()):
            if len(self) > MAX_ROWS:
                raise ValueError(f"there are {len(self)} sites, but must be at most {MAX_ROWS}")
            lenders[id(self.keys)] = self
        elif not copies.is_on_host(self.keys):  # see `site_operators.sites_of`
            confirmed = torch.ops.skimconv.sparse_confirmed_keys(self.keys, self.grid)
            object.__setattr__(self, "keys", confirmed)

    @classmethod
    def from_coords(
        cls, coords: Tensor, spatial_shape: Iterable[int], batch_size: int | None = None
    ) -> Sites:
        keys, grid = checked_keys(coords, spatial_shape, batch_size)
        if has_repeats(keys):
            distinct, rows = first_appearances(keys)
            row = first_true(rows != torch.arange(len(keys), device=keys.device))
            raise ValueError(
                f"coords[{row}] is {coords[row].tolist()}, as is coords[{int(rows[row])}], but "
                f"sites must be distinct ({len(keys) - len(distinct)} rows repeat): "
                'reduce="sum", "mean" or "max" merges them'
            )
        return cls(keys, grid[0], grid[1:])

    @classmethod
    def in_order(cls, keys: Tensor, batch_size: int, spatial_shape: tuple[int, ...]) -> Sites:
        """Of keys that are known to ascend, which saves sorting them."""
        sites = cls(keys, batch_size, spatial_shape)
        kept_in(sites.cache, "ascending", lambda: (keys, None))
        return sites

    def __len__(self) -> int:
        return self.keys.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the cache, and checked again on loading."""
        return Sites.from_coords, (self.coords, self.spatial_shape, self.batch_size)

    def __deepcopy__(self, memo: object) -> Sites:
        return self

    @property
    def count(self) -> int:
        """Unlike `len`, it may be a symbol."""
        return self.keys.shape[0]

    @property
    def grid(self) -> tuple[int, ...]:
        return (self.batch_size, *self.spatial_shape)

    @property
    def cells(self) -> int:
        """Of one sample."""
        return math.prod(self.spatial_shape)

    @property
    def coords(self) -> Tensor:
        """int64 [n, 1 + D], batch first."""
        return kept_in(self.cache, "coords", lambda: torch.stack(unravel(self.keys, self.grid), 1))

    @property
    def ascending(self) -> tuple[Tensor, Tensor | None]:
        """The keys in ascending order and the row of each, or None if known to be in order."""
        return kept_in(self.cache, "ascending", self._sorted)

    def _sorted(self) -> tuple[Tensor, Tensor | None]:
        if copies.is_on_host(self.keys) and _ascends(self.keys):  # asking a device would wait
            return self.keys, None
        keys, rows = self.keys.sort()
        return keys, rows

    def rows_of(self, keys: Tensor) -> Tensor:
        """The row that has each key, or -1."""
        if not len(self):
            return torch.full_like(keys, -1)
        own, rows = self.ascending
        at = torch.searchsorted(own, keys).clamp_(max=len(self) - 1)
        return torch.where(own[at] == keys, at if rows is None else rows[at], -1)

    def rows_in_sample(self, index: int) -> Tensor:
        """In ascending order, and without a pass over the other samples."""
        keys, rows = self.ascending
        ends = keys.new_tensor([index * self.cells, (index + 1) * self.cells])
        start, stop = private.listed(torch.searchsorted(keys, ends))
        if rows is None:
            return torch.arange(start, stop, device=keys.device)
        return rows[start:stop].sort().values

    def with_keys(self, keys: Tensor) -> Sites:
        """Other sites on this grid."""
        return Sites(keys, self.batch_size, self.spatial_shape)

    def to(self, device: torch.device) -> Sites:
        return self if device == self.keys.device else self.with_keys(self.keys.to(device))


def kept_in(cache: dict[Any, Any], key: Hashable, make: Callable[[], T]) -> T:
    if is_compiling():
        return make()
    try:
        value: T = cache[key]
    except KeyError:
        value = make()
        # A transform's tensors die with it, and a trace's have no values.
        if not (private.is_faking() or private.has_transforms()):
            value = cache.setdefault(key, value)
    return value


def unravel(keys: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """The coordinates of row-major indices, axis by axis."""
    columns = []
    for size in reversed(shape[1:]):
        outer = keys.div(size, rounding_mode="trunc")
        columns.append(keys.sub(outer, alpha=size))
        keys = outer
    return [keys, *reversed(columns)]


def ravel(columns: Tensor, shape: Sequence[int]) -> Tensor:
    """The row-major indices, in fresh memory, of int64 coordinates [len(shape), n]."""
    keys = columns[0].clone(memory_format=torch.contiguous_format)
    for column, size in zip(columns[1:], shape[1:], strict=True):
        torch.add(column, keys, alpha=size, out=keys)
    return keys


def first_true(flags: Tensor) -> int:
    return int(flags.nonzero()[0])


def first_appearances(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct keys in the order of their first appearance, and each key's place among them."""
    distinct, ranks = keys.unique(return_inverse=True)
    rows = torch.arange(len(keys), device=keys.device)
    order = torch.full_like(distinct, len(keys)).scatter_reduce_(0, ranks, rows, "amin").argsort()
    places = torch.empty_like(order).scatter_(0, order, rows[: len(order)])
    return distinct[order], places[ranks]


def check_readable(name: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, but sites depend on its values")
    if not is_compiling() and private.has_storage(tensor):  # not under `torch.func`
        check_storage(name, tensor)


def check_cells(batch_size: int, spatial_shape: Sequence[int]) -> None:
    if max(batch_size, 1) * math.prod(spatial_shape) > MAX_CELLS:
        raise ValueError(
            f"spatial_shape is {list(spatial_shape)} and batch_size {batch_size}, but together "
            "they must have at most 2^62 cells"
        )


def checked_shape(spatial_shape: Iterable[int]) -> tuple[int, ...]:
    try:
        shape = tuple(map(_whole_number, spatial_shape))
    except TypeError:
        raise TypeError(
            f"spatial_shape is {spatial_shape!r}, but must be a sequence of integers"
        ) from None
    if not shape or min(shape) < 1:
        raise ValueError(f"spatial_shape is {list(shape)}, but needs one or more positive sizes")
    return shape


def checked_keys(
    coords: Tensor, spatial_shape: Iterable[int], batch_size: int | None
) -> tuple[Tensor, tuple[int, ...]]:
    """The keys of coordinates that lie on the grid but may repeat, and that grid, batch first."""
    shape = checked_shape(spatial_shape)
    _check_coords(coords, len(shape))
    columns = coords.T.to(torch.int64, memory_format=torch.contiguous_format).contiguous()
    highest = private.listed(columns.amax(1)) if len(coords) else [-1] * len(columns)
    grid = (max(highest[0], 0) + 1 if batch_size is None else _batch_size(batch_size), *shape)
    check_cells(grid[0], shape)
    if len(coords) and (columns.min() < 0 or any(map(operator.ge, highest, grid))):
        row = first_true(((columns < 0) | (columns >= columns.new_tensor(grid)[:, None])).any(0))
        raise ValueError(
            f"coords[{row}] is {coords[row].tolist()}, but each entry must be at least 0 and "
            f"below {list(grid)}, the batch size and spatial_shape"
        )
    return ravel(columns, grid), grid


def checked_grid(coords: Tensor, spatial_shape: Iterable[int], batch_size: int) -> tuple[int, ...]:
    """Batch first. It does not look at the values."""
    shape = checked_shape(spatial_shape)
    _check_coords(coords, len(shape))
    return _batch_size(batch_size), *shape


def _check_coords(coords: Tensor, rank: int) -> None:
    check_strided("coords", coords)
    check_readable("coords", coords)
    if coords.is_floating_point() or coords.is_complex() or coords.dtype == torch.bool:
        raise TypeError(
            f"coords is {coords.dtype}, but must hold integers: use coords.long() for whole "
            "numbers, and skimconv.voxelize for points"
        )
    if coords.ndim != 2 or coords.shape[1] != 1 + rank:
        raise ValueError(
            f"coords has shape {list(coords.shape)}, but must be [n, {1 + rank}]: the batch index "
            f"and the {rank} axes of spatial_shape"
        )


def _whole_number(value: Any) -> int:
    if isinstance(value, bool):
        raise TypeError
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)  # type: ignore[return-value]


def _batch_size(value: object) -> int:
    try:
        size = _whole_number(value)
    except TypeError:
        raise TypeError(f"batch_size is {value!r}, but must be an integer") from None
    if size < 0:
        raise ValueError(f"batch_size is {size}, but must not be negative")
    return size


def _ascends(keys: Tensor) -> bool:
    return bool((keys[1:] > keys[:-1]).all())


def has_repeats(keys: Tensor) -> bool:
    if _ascends(keys):
        return False
    # NumPy sorts with vector instructions, several times faster than PyTorch.
    if keys.is_cpu and not private.has_transforms():
        numbers = keys.numpy()
        numbers = np.sort(numbers.astype(np.int32) if numbers.max() < 2**31 else numbers)
        return bool((numbers[1:] == numbers[:-1]).any())
    return not _ascends(keys.sort().values)


def row_numbers(rows: Tensor, sites: Sites, distinct: bool = False) -> Tensor:
    check_strided("rows", rows)
    check_readable("rows", rows)
    if rows.is_floating_point() or rows.is_complex():
        raise TypeError(f"rows is {rows.dtype}, but must hold booleans or integers")
    if rows.ndim != 1 or (rows.dtype == torch.bool and rows.shape[0] != sites.count):
        raise ValueError(
            f"rows has shape {list(rows.shape)}, but must be {len(sites)} booleans or a vector of "
            "row numbers"
        )
    if rows.dtype == torch.bool:
        return rows.to(sites.keys.device).nonzero().flatten()
    return _checked_numbers(rows.to(sites.keys.device, torch.int64), sites, distinct)


@untraceable("choosing rows by number", "choose them with booleans")
def _checked_numbers(numbers: Tensor, sites: Sites, distinct: bool) -> Tensor:
    if (outside := (numbers < 0) | (numbers >= len(sites))).any():
        at = first_true(outside)
        raise ValueError(f"rows[{at}] is {int(numbers[at])}, but must be in range({len(sites)})")
    if distinct:
        check_distinct(numbers)
    return numbers


def check_distinct(numbers: Tensor) -> None:
    distinct, places = first_appearances(numbers)
    if len(distinct) < len(numbers):
        at = first_true(places != torch.arange(len(numbers), device=numbers.device))
        raise ValueError(f"rows[{at}] is {int(numbers[at])} again, but sites must be distinct")


def are_equal(first: Sites, second: Sites) -> bool:
    return first is second or torch.equal(first.keys, second.keys)


def union(sets: Sequence[Sites]) -> Sites:
    """The first of `sets` that holds all others, and with it its maps; or else ascending sites."""
    if all(are_equal(sets[0], other) for other in sets[1:]):
        return sets[0]
    keys = torch.cat([each.keys for each in sets]).unique()
    return next((each for each in sets if len(each) == len(keys)), sets[0].with_keys(keys))
