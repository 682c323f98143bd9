"""Sites as operators see them: a tensor of keys, which a trace cannot look into."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.core import copies, private
from skimconv.core.checks import check_storage
from skimconv.core.tracing import untraceable
from skimconv.operands.sites import (
    Sites,
    are_equal,
    checked_grid,
    checked_shape,
    lenders,
    union,
    unravel,
)

_library = torch.library.Library("skimconv", "FRAGMENT")
# For keys without a lender, checked copies. They and their maps last as long as those keys' memory.
_copies: "weakref.WeakKeyDictionary[torch.UntypedStorage, Sites]" = weakref.WeakKeyDictionary()


def keys_of(sites: Sites) -> Tensor:
    """As an argument."""
    if not torch.compiler.is_compiling():
        lenders[id(sites.keys)] = sites
    return sites.keys


def as_result(sites: Sites) -> Tensor:
    keys = copies.noted_copy(sites.keys)
    _copies[keys.untyped_storage()] = sites
    return keys


def sites_of(keys: Tensor, grid: Sequence[int], *, may_be_reused: bool = False) -> Sites:
    """What an argument stands for.

    Compiled code reuses the memory of our results without counting an edit. So keys that a graph
    computes on a device are confirmed by their values once, and no later layer has to wait.
    """
    if (lender := lenders.get(id(keys))) is not None and lender.grid == tuple(grid):
        return lender
    if keys.dtype != torch.int64 or keys.ndim != 1:
        raise TypeError(f"keys is {keys.dtype} {list(keys.shape)}, but must be int64 [n]")
    check_storage("keys", keys)
    known = _copies.get(storage := keys.untyped_storage())
    if known is not None and known.grid == tuple(grid):
        is_trusted = not may_be_reused and copies.is_unedited_copy(keys, known.keys)
        if is_trusted or torch.equal(known.keys, keys):
            return known
    shape = checked_shape(grid[1:])
    coords = torch.stack(unravel(keys, (grid[0], *shape)), 1)
    known = _copies[storage] = Sites.from_coords(coords, shape, grid[0])
    return known


def unknown_keys(like: Tensor) -> Tensor:
    """In a trace, as many as the data will give."""
    return like.new_empty(private.unknown_size(), dtype=torch.int64)


def _defined(schema: str, run: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *private.CUDAGRAPH_UNSAFE))
    _library.impl(name, private.eager(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"skimconv::{name}", fake, lib=_library)
    return getattr(torch.ops.skimconv, name).default


_checked_keys = _defined(
    "sparse_keys(Tensor coords, SymInt[] grid) -> Tensor",
    lambda coords, grid: as_result(Sites.from_coords(coords, grid[1:], grid[0])),
    lambda coords, grid: coords.new_empty(coords.shape[0], dtype=torch.int64),
)
_defined(
    "sparse_confirmed_keys(Tensor keys, SymInt[] grid) -> Tensor",
    lambda keys, grid: as_result(sites_of(keys, grid, may_be_reused=True)),
    lambda keys, grid: keys.new_empty(keys.shape),
)
_united_keys = _defined(
    "sparse_union(Tensor[] keys, SymInt[] grid) -> Tensor",
    lambda keys, grid: as_result(union([sites_of(each, grid) for each in keys])),
    lambda keys, grid: unknown_keys(keys[0]),
)
_rows_with_keys = _defined(
    "sparse_rows(Tensor keys, Tensor wanted, SymInt[] grid) -> Tensor",
    lambda keys, wanted, grid: sites_of(keys, grid).rows_of(wanted.contiguous()),
    lambda keys, wanted, grid: wanted.new_empty(wanted.shape),
)


def sites_at(coords: Tensor, spatial_shape: Iterable[int], batch_size: int | None) -> Sites:
    if not torch.compiler.is_compiling():
        return _from_coords(coords, spatial_shape, batch_size)
    if batch_size is None:
        return _with_counted_batch(coords, spatial_shape, None)
    grid = checked_grid(coords, spatial_shape, batch_size)
    return Sites(_checked_keys(coords, grid), grid[0], grid[1:])


@private.eager
def _from_coords(coords: Tensor, spatial_shape: Iterable[int], batch_size: int | None) -> Sites:
    return Sites.from_coords(coords, spatial_shape, batch_size)


_with_counted_batch = untraceable("a SparseTensor without batch_size", "pass it")(_from_coords)


def united(sets: Sequence[Sites]) -> Sites:
    """As `union`."""
    if all(each is sets[0] for each in sets):
        return sets[0]
    if not torch.compiler.is_compiling():
        return _union(sets)
    return sets[0].with_keys(_united_keys([each.keys for each in sets], sets[0].grid))


_union = private.eager(union)


def rows_at(own: Sites, wanted: Sites) -> Tensor | None:
    """The row in `own` of each wanted site, or -1; or None if they are known to be the same."""
    if own is wanted:
        return None
    if not torch.compiler.is_compiling():
        return _rows_at(own, wanted)
    rows: Tensor = _rows_with_keys(own.keys, wanted.keys, own.grid)
    return rows


@private.eager
def _rows_at(own: Sites, wanted: Sites) -> Tensor | None:
    return None if are_equal(own, wanted) else own.rows_of(wanted.keys)
