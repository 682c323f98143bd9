"""`SparseTensor`: a batch of grids, stored as the features of its active sites."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from skimconv.core import private
from skimconv.core.checks import check_strided
from skimconv.core.private import uncoalesced_indices
from skimconv.core.tracing import untraceable
from skimconv.operands import combining, masks, rowwise, samples
from skimconv.operands.container import Container
from skimconv.operands.reduce import check_reduce, reduce_rows
from skimconv.operands.site_operators import sites_at
from skimconv.operands.sites import (
    Sites,
    check_readable,
    checked_keys,
    first_appearances,
    row_numbers,
    unravel,
)

if TYPE_CHECKING:
    from skimconv.operands.combining import Operand

# What an operation takes, and gives back in kind.
Map = TypeVar("Map", Tensor, "SparseTensor")


class SparseTensor(Container):
    """Stands for a tensor `[N, C, *spatial]` that is 0 except at some sites.

    Args:
        features: `[n, C]`, one row for each site. It is kept, not copied.
        coords: `[n, 1 + D]` of any integer dtype, the batch index first. It is copied.
        spatial_shape: The `D` sizes of the grid.
        batch_size: By default, one more than the highest batch index.
        reduce: `"sum"`, `"mean"` or `"max"` merges duplicate sites, each where it first appears.
            Otherwise they raise.
    """

    _LEAF, _FIELDS = "features", ("features", "coords", "spatial_shape", "batch_size")

    features: Tensor
    sites: Sites

    def __init__(
        self,
        features: Tensor,
        coords: Tensor,
        spatial_shape: Iterable[int],
        batch_size: int | None = None,
        *,
        reduce: str | None = None,
    ) -> None:
        check_strided("coords", coords)
        if coords.ndim == 2:
            check_features(features, coords.shape[0], None, "coords")
            check_readable("coords", coords)
            coords = coords.to(features.device)
        if reduce is not None:
            features, sites = _merged(features, coords, spatial_shape, batch_size, reduce)
        else:
            sites = sites_at(coords, spatial_shape, batch_size)
        _fill(self, features, sites)

    @classmethod
    def from_dense(cls, x: Tensor, mask: Tensor | None = None) -> SparseTensor:
        """The positions of `[N, C, *spatial]` in `mask`, or with a non-zero channel, ascending."""
        return _from_dense(x, mask, masks.marked_sites)

    @classmethod
    def from_patches(cls, x: Tensor, visible: Tensor) -> SparseTensor:
        """As `from_dense`, with one flag for each of the equal patches that tile the grid."""
        return _from_dense(x, visible, masks.patch_sites)

    @classmethod
    def from_sparse(cls, x: Tensor) -> SparseTensor:
        """From a PyTorch COO tensor `[N, *spatial, C]` with one dense axis; duplicates add up."""
        return _from_sparse(x)

    @property
    def coords(self) -> Tensor:
        """int64 `[n, 1 + D]`, as a fresh tensor."""
        return self.sites.coords.clone()

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        return self.sites.spatial_shape

    @property
    def batch_size(self) -> int:
        return self.sites.batch_size

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.sites.spatial_shape)

    @property
    def dense_shape(self) -> tuple[int, ...]:
        """`(N, C, *spatial)`."""
        return (self.batch_size, self.features.shape[1], *self.spatial_shape)

    @property
    def shape(self) -> torch.Size:
        """`dense_shape`, so that code for dense tensors finds samples first, and never rows."""
        return torch.Size(self.dense_shape)

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return 2 + self.rank

    @property
    def dtype(self) -> torch.dtype:
        return self.features.dtype

    @property
    def device(self) -> torch.device:
        return self.features.device

    def dim(self) -> int:
        """That of `features`, which is what PyTorch's layers work on."""
        return 2

    def to_dense(self, *, channels_last: bool = False) -> Tensor:
        """`[N, C, *spatial]`, contiguous or channels-last. Gradients flow back to `features`."""
        check_rows(self)
        batch, channels, *spatial = self.dense_shape
        sample, cell = unravel(self.sites.keys, (batch, self.sites.cells))
        if channels_last:
            dense = self.features.new_zeros(batch, self.sites.cells, channels)
            dense[sample, cell] = self.features
            return dense.view(batch, *spatial, channels).movedim(-1, 1)
        dense = self.features.new_zeros(batch, channels, self.sites.cells)
        dense.transpose(1, 2)[sample, cell] = self.features
        return dense.view(batch, channels, *spatial)

    @untraceable("to_sparse", "use features and coords")
    def to_sparse(self) -> Tensor:
        """A coalesced PyTorch COO tensor `[N, *spatial, C]` whose last axis is dense."""
        check_rows(self)
        shape = (*self.sites.grid, self.features.shape[1])
        coo = torch.sparse_coo_tensor(self.coords.T, self.features, shape, check_invariants=False)
        return coo.coalesce()

    def with_features(self, features: Tensor) -> SparseTensor:
        """Other features at the same sites, sharing their neighbour maps."""
        return at_sites(features, self.sites)

    def to(self, *arguments: Any, **named: Any) -> SparseTensor:
        """On another device or with another dtype, as `Tensor.to`."""
        return self._following(self.features.to(*arguments, **named))

    def cpu(self) -> SparseTensor:
        return self.to("cpu")

    def cuda(self, device: Any = None, non_blocking: bool = False) -> SparseTensor:
        return self._following(self.features.cuda(device, non_blocking))

    def _following(self, features: Tensor) -> SparseTensor:
        return at_sites(features, self.sites.to(features.device))

    def float(self) -> SparseTensor:
        return self.to(torch.float32)

    def double(self) -> SparseTensor:
        return self.to(torch.float64)

    def half(self) -> SparseTensor:
        return self.to(torch.float16)

    def bfloat16(self) -> SparseTensor:
        return self.to(torch.bfloat16)

    def pin_memory(self) -> SparseTensor:
        """With features and sites in pinned memory. A `DataLoader` calls this."""
        sites = self.sites.with_keys(self.sites.keys.pin_memory())
        return at_sites(self.features.pin_memory(), sites)

    def new_empty(self, *size: Any, **named: Any) -> Tensor:
        """A plain tensor with this dtype and device, as `Tensor.new_empty`."""
        return self.features.new_empty(*size, **named)

    def detach(self) -> SparseTensor:
        return self.with_features(self.features.detach())

    def broadcast(self, rows: Tensor) -> SparseTensor:
        """These sites, each with the row of `[N, C]` that belongs to its sample."""
        return self.with_features(samples.spread(rows, self.sites))

    def select(self, rows: Tensor) -> SparseTensor:
        """The rows where booleans `[n]` are set, or those with the given numbers in that order."""
        check_rows(self)
        numbers = row_numbers(rows, self.sites, distinct=True)
        return at_sites(self.features[numbers], self.sites.with_keys(self.sites.keys[numbers]))

    def drop(self, rows: Tensor) -> SparseTensor:
        """Without the rows that `select` would keep."""
        kept = torch.ones_like(self.sites.keys, dtype=torch.bool)
        return self.select(kept.index_fill_(0, row_numbers(rows, self.sites), False))

    def at(self, sites: SparseTensor) -> SparseTensor:
        """These features at the sites of another tensor, in its row order, and 0 where absent."""
        check_same_grid("sites", sites, self.sites.grid, self.device)
        return at_sites(combining.features_at(self, sites.sites), sites.sites)

    @untraceable("sample", "select its rows with booleans")
    def sample(self, index: int) -> SparseTensor:
        """One sample as a batch of one, with its rows in their order."""
        if not -self.batch_size <= operator.index(index) < self.batch_size:
            raise ValueError(f"index is {index}, but the batch has {self.batch_size} samples")
        check_rows(self)
        rows = self.sites.rows_in_sample(operator.index(index) % self.batch_size)
        return self._as_sample(self.features[rows], self.sites.keys[rows])

    @untraceable("unbind", "select each sample's rows with booleans")
    def unbind(self) -> list[SparseTensor]:
        """Every sample as a batch of one."""
        check_rows(self)
        owners, rows = samples.sample_of_each_row(self.sites).sort(stable=True)
        counts = private.listed(owners.bincount(minlength=self.batch_size))
        features, keys = self.features[rows].split(counts), self.sites.keys[rows].split(counts)
        # A view would hold on to the whole batch, and autograd would refuse to change it in place.
        return list(map(self._as_sample, map(Tensor.clone, features), keys))

    def _as_sample(self, features: Tensor, keys: Tensor) -> SparseTensor:
        return at_sites(features, Sites(keys % self.sites.cells, 1, self.spatial_shape))

    def _places(self) -> tuple[tuple[int, ...], Tensor]:
        if private.is_exporting() and type(self.sites.keys) is not Tensor:
            raise RuntimeError(
                "an exported program cannot return a SparseTensor, whose sites would be those of "
                "the trace: return its features and coords"
            )
        return self.sites.grid, self.sites.keys

    def _members_on(self, device: torch.device) -> dict[str, Any]:
        return {"sites": self.sites.to(device)}

    def __add__(self, other: Operand) -> SparseTensor:
        return combining.combine(operator.add, self, other)

    def __radd__(self, other: Operand) -> SparseTensor:
        return combining.combine(operator.add, other, self)

    def __sub__(self, other: Operand) -> SparseTensor:
        return combining.combine(operator.sub, self, other)

    def __rsub__(self, other: Operand) -> SparseTensor:
        return combining.combine(operator.sub, other, self)

    def __mul__(self, other: Operand) -> SparseTensor:
        return combining.combine(operator.mul, self, other)

    def __rmul__(self, other: Operand) -> SparseTensor:
        return combining.combine(operator.mul, other, self)

    def __truediv__(self, other: Operand) -> SparseTensor:
        return combining.combine(operator.truediv, self, other)

    def div(self, other: Operand) -> SparseTensor:
        return self / other

    def __neg__(self) -> SparseTensor:
        return self.with_features(-self.features)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        named: dict[str, Any] | None = None,
    ) -> Any:
        return combining.torch_function(function, arguments, named or {})

    if not TYPE_CHECKING:  # or type checkers would accept every name

        def __getattr__(self, name):
            raise rowwise.missing_attribute(name)

        def __setattr__(self, name, value):
            if type(self) is SparseTensor or name in ("features", "sites"):
                raise dataclasses.FrozenInstanceError(
                    f"a SparseTensor is immutable, so {name} cannot be set: use with_features()"
                )
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return at_sites, (self.features, self.sites)

    def __repr__(self) -> str:
        if getattr(self.features, "ndim", None) != 2:  # what a map over a pytree left there
            return f"SparseTensor(sites={len(self.sites)}, features={self.features!r})"
        return (
            f"SparseTensor(sites={len(self.sites)}, dense_shape={list(self.dense_shape)}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )


def at_sites(features: Tensor, sites: Sites) -> SparseTensor:
    check_features(features, sites.count, sites.keys.device, "coords")
    tensor = object.__new__(SparseTensor)
    _fill(tensor, features, sites)
    return tensor


def without_channels(sites: Sites) -> SparseTensor:
    return at_sites(sites.keys.new_empty(len(sites), 0), sites)


def _fill(x: SparseTensor, features: Tensor, sites: Sites) -> None:
    object.__setattr__(x, "features", features)
    object.__setattr__(x, "sites", sites)


@untraceable("SparseTensor(reduce=)", "merge the rows beforehand")
def _merged(
    features: Tensor, coords: Tensor, shape: Iterable[int], batch_size: int | None, reduce: str
) -> tuple[Tensor, Sites]:
    check_reduce(reduce)
    check_readable("features", features)
    keys, grid = checked_keys(coords, shape, batch_size)
    keys, places = first_appearances(keys)
    return reduce_rows(features, places, len(keys), reduce), Sites(keys, grid[0], grid[1:])


def check_features(features: Tensor, rows: int, device: torch.device | None, of: str) -> None:
    check_strided("features", features)
    if features.ndim != 2:
        raise ValueError(f"features has shape {list(features.shape)}, but must be [{rows}, C]")
    if features.shape[0] != rows:
        raise ValueError(
            f"features has {len(features)} rows and {of} has {rows}, but they must match: "
            f"row {min(len(features), rows)} is the first that only one of them has"
        )
    if device is not None and features.device != device:
        raise ValueError(f"features is on {features.device}, but must be with {of} on {device}")


def check_rows(x: SparseTensor) -> None:
    """The features may have been resized since `x` was made, or replaced as a pytree's leaf."""
    check_features(x.features, x.sites.count, x.sites.keys.device, "coords")


def check_is_sparse(name: str, value: object) -> None:
    if not isinstance(value, SparseTensor):
        raise TypeError(
            f"{name} is a {type(value).__name__}, but must be a SparseTensor, such as the first "
            "result of skimconv.voxelize or that of SparseTensor.from_dense"
        )


def check_same_grid(
    name: str, other: SparseTensor, grid: tuple[int, ...], device: torch.device
) -> None:
    check_is_sparse(name, other)
    if other.sites.grid != grid:
        raise ValueError(
            f"{name} has batch size {other.batch_size} and grid {list(other.spatial_shape)}, but "
            f"must have batch size {grid[0]} and grid {list(grid[1:])}"
        )
    if other.sites.keys.device != device:
        raise ValueError(f"{name} is on {other.sites.keys.device}, but must be on {device}")


def _from_dense(x: Tensor, mask: Any, find_sites: Callable[[Tensor, Any], Sites]) -> SparseTensor:
    sites = find_sites(x, mask)
    return at_sites(samples.read_at(x, sites), sites)


@untraceable("from_sparse", "pass features and coords")
def _from_sparse(x: Tensor) -> SparseTensor:
    if not isinstance(x, Tensor) or x.layout != torch.sparse_coo:
        kind = f"{x.layout} tensor" if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"x is a {kind}, but must be a torch.sparse_coo tensor")
    if x.sparse_dim() < 2 or x.dense_dim() != 1:
        raise ValueError(
            f"x has {x.sparse_dim()} sparse and {x.dense_dim()} dense axes, but must be "
            "[N, *spatial, C] with only C dense"
        )
    checked_keys(uncoalesced_indices(x).T, x.shape[1:-1], len(x))  # PyTorch merges them unchecked
    x = x.coalesce()
    return SparseTensor(x.values(), x.indices().T, x.shape[1:-1], len(x))


def sum_of(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """`a + b + ...`, without a pass over the sum so far for each term."""
    sites = combining.all_sites(tensors)
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensors))
    widths = {each.features.shape[1] for each in tensors}
    if len(widths - {1}) > 1:
        raise ValueError(f"the operands have {sorted(widths)} channels, but must broadcast")
    total = tensors[0].features.new_zeros(len(sites), min(widths - {1}, default=1), dtype=dtype)
    for each in tensors:
        terms = each.features.to(dtype).expand(-1, total.shape[1])
        total.index_add_(0, sites.rows_of(each.sites.keys), terms)
    return at_sites(total, sites)
