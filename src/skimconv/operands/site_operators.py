"""Sites as operators see them: a tensor of keys, which a trace cannot look into."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.core.checks import check_storage
from skimconv.operands.sites import Sites, checked_shape, union, unravel

_library = torch.library.Library("skimconv", "FRAGMENT")
# Sites that lend their own keys, by the identity of those.
_lenders: "weakref.WeakValueDictionary[int, Sites]" = weakref.WeakValueDictionary()
# For other keys, checked copies. They and their maps last as long as the original's memory.
_copies: "weakref.WeakKeyDictionary[torch.UntypedStorage, Sites]" = weakref.WeakKeyDictionary()


def keys_of(sites: Sites) -> Tensor:
    """As an argument."""
    if not torch.compiler.is_compiling():
        _lenders[id(sites.keys)] = sites
    return sites.keys


def as_result(sites: Sites) -> Tensor:
    keys = sites.keys.clone()
    _copies[keys.untyped_storage()] = sites
    return keys


def sites_of(keys: Tensor, grid: Sequence[int]) -> Sites:
    """What an argument stands for."""
    if (lender := _lenders.get(id(keys))) is not None and lender.grid == tuple(grid):
        return lender
    if keys.dtype != torch.int64 or keys.ndim != 1:
        raise TypeError(f"keys is {keys.dtype} {list(keys.shape)}, but must be int64 [n]")
    check_storage("keys", keys)
    # Compiled code reuses memory without a sign, so only the values tell.
    known = _copies.get(storage := keys.untyped_storage())
    if known is None or known.grid != tuple(grid) or not torch.equal(known.keys, keys):
        shape = checked_shape(grid[1:])
        coords = torch.stack(unravel(keys, (grid[0], *shape)), 1)
        known = _copies[storage] = Sites.from_coords(coords, shape, grid[0])
    return known


def unknown_keys(like: Tensor) -> Tensor:
    """In a trace, as many as the data will give."""
    return like.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _defined(schema: str, run: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"skimconv::{name}", fake, lib=_library)
    return getattr(torch.ops.skimconv, name).default


checked_site_keys = _defined(
    "sparse_keys(Tensor coords, SymInt[] grid) -> Tensor",
    lambda coords, grid: as_result(Sites.from_coords(coords, grid[1:], grid[0])),
    lambda coords, grid: coords.new_empty(coords.shape[0], dtype=torch.int64),
)
united_keys = _defined(
    "sparse_union(Tensor[] keys, SymInt[] grid) -> Tensor",
    lambda keys, grid: as_result(union([sites_of(each, grid) for each in keys])),
    lambda keys, grid: unknown_keys(keys[0]),
)
rows_with_keys = _defined(
    "sparse_rows(Tensor keys, Tensor wanted, SymInt[] grid) -> Tensor",
    lambda keys, wanted, grid: sites_of(keys, grid).rows_of(wanted.contiguous()),
    lambda keys, wanted, grid: wanted.new_empty(wanted.shape),
)
