"""spconv's mutable tensor, and its passage to and from `skimconv.SparseTensor`."""

from __future__ import annotations

import copy
import enum
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from skimconv.compat.spconv.repeats import Repeats
from skimconv.core import copies
from skimconv.core.checks import check_strided
from skimconv.core.private import eager
from skimconv.operands.container import Container
from skimconv.operands.sites import Sites, checked_keys, checked_shape, has_repeats
from skimconv.operands.sparse import SparseTensor, at_sites, check_features
from skimconv.ops.arguments import integer


class ConvAlgo(enum.Enum):
    """Accepted wherever spconv accepts it, and without effect."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


@dataclass(frozen=True, eq=False)
class KnownSites:
    """Checked sites, which hold the neighbour maps, and a private copy of their indices.

    Programs assign `indices` and edit it in place, so every layer asks whether these still fit.
    """

    indices: Tensor
    sites: SparseTensor  # distinct, and without channels, so that no activation is kept alive
    repeats: Repeats | None = None

    @classmethod
    def of(cls, x: SparseTensor) -> KnownSites:
        return cls(x.coords.int(), x.with_features(x.features.new_empty(len(x.features), 0)))

    @classmethod
    @eager
    def checked(cls, x: SparseConvTensor) -> KnownSites:
        indices = x.indices.to(x.features.device, copy=True)
        keys, grid = checked_keys(indices, x.spatial_shape, x.batch_size)
        repeats = Repeats.among(keys, grid) if has_repeats(keys) else None
        sites = repeats.sites if repeats else Sites(keys, grid[0], grid[1:])
        return cls(indices.int(), at_sites(x.features.new_empty(len(sites), 0), sites), repeats)

    def to(self, device: torch.device) -> KnownSites:
        repeats = self.repeats and self.repeats.to(device)
        return KnownSites(self.indices.to(device), self.sites.to(device), repeats)

    def could_fit(self, x: SparseConvTensor) -> bool:
        return (
            (self.sites.batch_size, *self.sites.spatial_shape) == (x.batch_size, *x.spatial_shape)
            and self.indices.device == x.features.device == x.indices.device
            and self.indices.shape == x.indices.shape
        )


@dataclass(frozen=True, eq=False)
class IndiceData:
    """What a layer leaves under its `indice_key`."""

    source: KnownSites
    target: KnownSites
    ksize: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    is_subm: bool = False
    is_transposed: bool = False

    @property
    def indices(self) -> Tensor:
        return copies.noted_copy(self.source.indices)

    @property
    def out_indices(self) -> Tensor:
        return copies.noted_copy(self.target.indices)

    @property
    def spatial_shape(self) -> list[int]:
        return list(self.source.sites.spatial_shape)

    @property
    def out_spatial_shape(self) -> list[int]:
        return list(self.target.sites.spatial_shape)


class SparseConvTensor(Container):
    """Features `[n, C]` at int32 `indices` `[n, 1 + D]`. Neither is copied.

    As in spconv, the two may disagree for a while: the layers check them, not this class.
    """

    _LEAF = "_features"
    _FIELDS = (
        *("features", "indices", "spatial_shape", "batch_size"),
        *("grid", "voxel_num", "indice_dict", "benchmark", "force_algo"),
    )

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Iterable[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[str, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        check_strided("features", features)
        check_strided("indices", indices)
        self.spatial_shape = list(checked_shape(spatial_shape))
        if features.ndim != 2:
            raise ValueError(f"features has shape {list(features.shape)}, but must be [n, C]")
        if indices.shape[1:] != (1 + len(self.spatial_shape),):
            raise ValueError(
                f"indices has shape {list(indices.shape)}, but must be "
                f"[n, {1 + len(self.spatial_shape)}]: the batch index and the axes of spatial_shape"
            )
        if indices.dtype != torch.int32:
            raise TypeError(f"indices is {indices.dtype}, but must be torch.int32")
        self._features, self.indices = features, indices
        count = batch_size.item() if isinstance(batch_size, Tensor) else batch_size
        self.batch_size = integer("batch_size", count, 1)
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid: Tensor | None = torch.empty(0) if grid is None else grid
        self.voxel_num, self.force_algo = voxel_num, force_algo
        self.benchmark = benchmark
        self.benchmark_record: dict[str, Any] = {}
        self._known: KnownSites | None = None

    @classmethod
    def from_dense(cls, x: Tensor) -> SparseConvTensor:
        """The positions of channels-last `[B, *spatial, C]` with a non-zero channel, ascending."""
        check_strided("x", x)
        if x.ndim < 3:
            raise ValueError(f"x has shape {list(x.shape)}, but must be [B, *spatial, C]")
        found = SparseTensor.from_dense(x.movedim(-1, 1))
        return cls(found.features, found.coords.int(), found.spatial_shape, found.batch_size)

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, value: Tensor) -> None:
        raise ValueError("features cannot be assigned: write x = x.replace_feature(features)")

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    @property
    def is_quantized(self) -> bool:
        return self.features.dtype == torch.qint8

    def shadow_copy(self) -> SparseConvTensor:
        """A new object with the same members."""
        return copy.copy(self)

    def replace_feature(self, feature: Tensor) -> SparseConvTensor:
        """Other features, of any shape, with the same `indices` and `indice_dict`."""
        result = self.shadow_copy()
        result._features = feature
        return result

    def select_by_index(self, valid_indices: Tensor) -> SparseConvTensor:
        """These rows, without the keys of earlier layers."""
        result = self.replace_feature(self.features[valid_indices])
        result.indices, result.indice_dict = self.indices[valid_indices], {}
        return result

    def find_indice_pair(self, key: str | None) -> IndiceData | None:
        return None if key is None else self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        """Contiguous `[B, C, *spatial]` or `[B, *spatial, C]`. A site shows its last row."""
        dense = native(self, Repeats.lasts).to_dense(channels_last=not channels_first)
        return dense if channels_first else dense.movedim(1, -1)

    def minus(self) -> SparseConvTensor:
        return self.replace_feature(-self.features)

    def __add__(self, other: SparseConvTensor | Tensor) -> SparseConvTensor:
        """Row by row: the sites are not compared."""
        if not isinstance(other, SparseConvTensor):
            return self.replace_feature(self.features + other)
        # A lone row would otherwise be added to all the rows.
        check_features(other.features, len(self.features), None, "the tensor that it is added to")
        return self.replace_feature(self.features + other.features)

    __radd__ = __add__

    def __repr__(self) -> str:
        if not isinstance(self.features, Tensor):  # what a map over a pytree left there
            return f"SparseConvTensor[features={self.features!r}]"
        return f"SparseConvTensor[shape={self.features.shape}]"

    def _places(self) -> tuple[tuple[int, ...], Tensor]:
        return (self.batch_size, *self.spatial_shape), self.indices

    def _members_on(self, device: torch.device) -> dict[str, Any]:
        entries = {
            key: replace(entry, source=entry.source.to(device), target=entry.target.to(device))
            for key, entry in self.indice_dict.items()
        }
        return {"indices": self.indices.to(device), "indice_dict": entries, "_known": None}


def scatter_nd(indices: Tensor, updates: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros of `shape`, with `updates` assigned at `indices` `[..., k]` into its first `k` axes."""
    check_strided("indices", indices)
    check_strided("updates", updates)
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices is {indices.dtype}, but must be torch.int32 or torch.int64")
    if not indices.ndim or not 0 < indices.shape[-1] <= len(shape):
        raise ValueError(
            f"indices has shape {list(indices.shape)}, but its last size must be from 1 to "
            f"{len(shape)}, the length of shape"
        )
    rows = indices.reshape(-1, indices.shape[-1])
    indexed, rest = list(shape[: rows.shape[1]]), list(shape[rows.shape[1] :])
    if updates.numel() != len(rows) * math.prod(rest):
        raise ValueError(
            f"updates has shape {list(updates.shape)}, but must have the elements of "
            f"{[*indices.shape[:-1], *rest]}"
        )
    ends = rows.new_tensor(indexed, dtype=torch.int64)
    if len(outside := rows[((rows < -ends) | (rows >= ends)).any(1)]):
        raise ValueError(f"indices holds {outside[0].tolist()}, but must lie within {indexed}")
    result = updates.new_zeros(*indexed, *rest)
    return result.index_put_(rows.unbind(1), updates.reshape(len(rows), *rest))


def check_is_spconv_tensor(name: str, value: object) -> None:
    if not isinstance(value, SparseConvTensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a SparseConvTensor")


@eager
def known_sites(x: SparseConvTensor) -> KnownSites:
    """The sites that `x` has now. They are checked when they are new, and then remembered."""
    check_is_spconv_tensor("input", x)
    check_features(x.features, len(x.indices), None, "indices")
    # A tensor that is built anew around an earlier `indice_dict` shares that layer's maps.
    candidates = [x._known, *(entry.target for entry in x.indice_dict.values())]
    possible = [each for each in candidates if each and each.could_fit(x)]
    known = next((k for k in possible if copies.is_unedited_copy(x.indices, k.indices)), None)
    if known is None:
        known = next((each for each in possible if torch.equal(each.indices, x.indices)), None)
        known = known or KnownSites.checked(x)
        copies.note_copy(x.indices, known.indices)
    x._known = known
    return known


def native(
    x: SparseConvTensor, merge: Callable[[Repeats, Tensor], Tensor] = Repeats.sums
) -> SparseTensor:
    """With one row for each site."""
    known = known_sites(x)
    return known.sites.with_features(
        merge(known.repeats, x.features) if known.repeats else x.features
    )


@eager
def moved(x: SparseConvTensor, features: Tensor, target: KnownSites) -> SparseConvTensor:
    """`x` at other sites, given one row of features for each of those."""
    result = x.replace_feature(target.repeats.spread(features) if target.repeats else features)
    result.indices, result._known = copies.noted_copy(target.indices), target
    result.spatial_shape = list(target.sites.spatial_shape)
    return result
