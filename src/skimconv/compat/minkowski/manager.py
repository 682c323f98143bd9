"""`CoordinateManager`: the sets of sites of one input and all that is computed from it, by key."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from skimconv.compat.minkowski.axes import Sizes, as_int32, floored, reverse_axes, sizes
from skimconv.compat.minkowski.kernels import KernelGenerator, found_pairs
from skimconv.compat.minkowski.options import RegionType, SparseTensorOperationMode, member_of
from skimconv.core import private
from skimconv.core.private import eager
from skimconv.operands.reduce import first_rows
from skimconv.ops.arguments import integer
from skimconv.ops.coordinates import Coordinates
from skimconv.ops.coordinates.points import cells_of


@dataclass(frozen=True, init=False)
class CoordinateMapKey:
    tensor_stride: tuple[int, ...]
    string_id: str

    def __init__(self, tensor_stride: Sequence[int], string_id: str = "") -> None:
        vars(self).update(tensor_stride=tuple(tensor_stride), string_id=string_id)

    def get_tensor_stride(self) -> list[int]:
        return list(self.tensor_stride)

    def get_key(self) -> tuple[list[int], str]:
        return list(self.tensor_stride), self.string_id

    def get_coordinate_size(self) -> int:
        return 1 + len(self.tensor_stride)


class CoordinateManager:
    """Each key has one `Coordinates`, with reversed axes, which holds its neighbour maps."""

    def __init__(
        self,
        D: int,
        num_threads: int = -1,
        coordinate_map_type: object = None,
        allocator_type: object = None,
        minkowski_algorithm: object = None,
    ) -> None:
        self.D = integer("D", D, 1)
        self.batch_size = 0
        self._sets: dict[CoordinateMapKey, Coordinates] = {}
        self._fields: dict[CoordinateMapKey, Tensor] = {}
        self._unions: dict[tuple[CoordinateMapKey, ...], CoordinateMapKey] = {}
        self._transformed: set[CoordinateMapKey] = set()
        self._origin: CoordinateMapKey | None = None
        self._samples: list[Tensor] = []  # batch indices that the origin has not seen yet

    def __repr__(self) -> str:
        return f"CoordinateManager(D={self.D}, sets={len(self._sets)})"

    @eager
    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: Sizes = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        """The key; for each site the first row of `coordinates` at it; and each row's site."""
        stride = sizes("tensor_stride", tensor_stride, self.D, least=0)
        coords = floored("coordinates", coordinates, self.D)
        steps = coords.new_tensor([max(step, 1) for step in stride])
        if (is_wrong := (coords[:, 0] < 0) | (coords[:, 1:] % steps).any(1)).any():
            row = int(is_wrong.nonzero()[0])
            raise ValueError(
                f"coordinates[{row}] is {coords[row].tolist()}, but must be a batch index of 0 or "
                f"more and then multiples of tensor_stride, {stride}"
            )
        coords = reverse_axes(coords)
        sites = Coordinates(coords, private.listed(steps.flip(0)))
        first = inverse = torch.arange(len(coords), device=coords.device)
        if len(sites) < len(coords):
            inverse = sites.rows_of(coords)
            first = first_rows(inverse, len(sites))
        return self.insert(sites, stride, string_id), (first, inverse)

    def insert(self, sites: Coordinates, stride: Sequence[int], name: str = "") -> CoordinateMapKey:
        """Sites that come from outside, and so may bring new samples."""
        self.batch_size = max(self.batch_size, sites.batch_size)
        self._samples.append(sites.coords[:, 0].unique_consecutive().cpu())
        return self._add(sites, stride, name)

    def _add(self, sites: Coordinates, stride: Sequence[int], name: str = "") -> CoordinateMapKey:
        key = _free_key(self._sets, stride, name)
        self._sets[key] = sites
        if private.has_transforms():
            self._transformed.add(key)
        return key

    def sites(self, key: CoordinateMapKey) -> Coordinates:
        sites = self._sets[_checked_key(self._sets, key)]
        if key in self._transformed and not private.has_transforms():
            # What `torch.func` made has no memory that a kernel could read, so it is copied.
            sites = self._sets[key] = sites.select(torch.arange(len(sites), device="cpu"))
            self._transformed.discard(key)
        return sites

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        return len(self.sites(coordinate_map_key))

    def get_coordinates(self, coords_key_or_tensor_strides: CoordinateMapKey) -> Tensor:
        coords = self.sites(coords_key_or_tensor_strides).coords
        return as_int32("the set of coordinates", reverse_axes(coords))

    def insert_field(self, coordinates: Tensor) -> CoordinateMapKey:
        key = _free_key(self._fields, [1] * self.D, "")
        self._fields[key] = coordinates
        if len(coordinates):
            self.batch_size = max(self.batch_size, int(coordinates[:, 0].detach().max()) + 1)
        self._samples.append(coordinates[:, 0].detach().long().unique_consecutive().cpu())
        return key

    def get_coordinate_field(self, key: CoordinateMapKey) -> Tensor:
        return self._fields[_checked_key(self._fields, key)]

    @eager
    def stride(
        self, coordinate_map_key: CoordinateMapKey, stride: Sizes, string_id: str = ""
    ) -> CoordinateMapKey:
        """The sites rounded down, unless a set of the same name is already at that stride."""
        sites, factors = self.sites(coordinate_map_key), sizes("stride", stride, self.D)
        coarser = [a * b for a, b in zip(coordinate_map_key.tensor_stride, factors, strict=True)]
        key = CoordinateMapKey(coarser, string_id or coordinate_map_key.string_id)
        if key not in self._sets:
            self._add(sites.strided(factors[::-1]), coarser, key.string_id)
        return key

    def expand(self, key: CoordinateMapKey, kernel: KernelGenerator) -> CoordinateMapKey:
        """Each site plus each offset, where that is a multiple of the coarser stride."""
        sites = self.sites(key)
        coarser = [a * b for a, b in zip(key.tensor_stride, kernel.kernel_stride, strict=True)]
        sites = sites.expanded(kernel.offsets(sites.stride))
        if not kernel.keeps_stride:
            coords = sites.coords
            is_kept = (coords == cells_of(coords, coarser[::-1])).all(1)
            sites = Coordinates(coords[is_kept], coarser[::-1])
        return self._add(sites, coarser)

    def transpose(
        self, key: CoordinateMapKey, kernel: KernelGenerator, generates: bool
    ) -> CoordinateMapKey:
        """The unnamed set at the finer stride, which is an encoder's; or all that are reached."""
        axes = list(zip(key.tensor_stride, kernel.kernel_stride, strict=True))
        if any(step % factor for step, factor in axes):
            raise ValueError(
                f"input has tensor stride {key.get_tensor_stride()}, but a transposed layer needs "
                f"a multiple of its stride, {kernel.kernel_stride}"
            )
        finer = tuple(step // factor for step, factor in axes)
        if not generates and (unnamed := CoordinateMapKey(finer)) in self._sets:
            return unnamed
        return self._add(self.sites(key).expanded(kernel.offsets(finer[::-1]), finer[::-1]), finer)

    def prune(self, key: CoordinateMapKey, keep: Tensor) -> CoordinateMapKey:
        return self._add(self.sites(key).select(keep), key.tensor_stride, "pruned")

    def union(self, first: CoordinateMapKey, second: CoordinateMapKey) -> CoordinateMapKey:
        """At the finer tensor stride. The rows of `first` lead."""
        if (first, second) in self._unions:
            return self._unions[first, second]
        stride = list(map(min, first.tensor_stride, second.tensor_stride))
        if stride != list(map(math.gcd, first.tensor_stride, second.tensor_stride)):
            raise ValueError(
                f"the operands have tensor strides {first.get_tensor_stride()} and "
                f"{second.get_tensor_stride()}, but the finer must divide the coarser"
            )
        left, right = self.sites(first), self.sites(second)
        if left.stride == right.stride:
            sites = left.union(right)
        else:
            sites = Coordinates(
                torch.cat([left.coords, right.coords.to(left.device)]), stride[::-1]
            )
        # `stride` finds sets by name, so no other union may have this one.
        self._unions[first, second] = self._add(sites, stride, f"merge-{len(self._sets)}")
        return self._unions[first, second]

    def origin(self) -> CoordinateMapKey:
        """One site at 0 for each sample that was ever inserted, ascending, at tensor stride 0."""
        if self._origin is None or self._samples:
            known = [] if self._origin is None else [self.sites(self._origin).coords[:, 0]]
            samples = torch.cat([torch.arange(0, device="cpu"), *known, *self._samples]).unique()
            self._samples = []
            if self._origin is None or len(samples) > len(known[0]):
                coords = torch.nn.functional.pad(samples[:, None], (0, self.D))
                self._origin = self._add(Coordinates(coords), [0] * self.D)
        return self._origin

    @eager
    def kernel_map(
        self,
        in_key: CoordinateMapKey,
        out_key: CoordinateMapKey,
        stride: Sizes = 1,
        kernel_size: Sizes = 3,
        dilation: Sizes = 1,
        region_type: int = RegionType.HYPER_CUBE,
        region_offset: Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """For each tap that joins any, int32 `[2, pairs]`: input rows, then output rows."""
        kernel = KernelGenerator(
            kernel_size, stride, dilation, False, region_type, region_offset, dimension=self.D
        )
        keys = (out_key, in_key) if is_transpose else (in_key, out_key)
        fine, coarse = map(self.sites, keys)
        coarse = coarse.to(fine.device)
        if is_pool and kernel.is_tiling:
            taps = [found_pairs(coarse.rows_of(cells_of(fine.coords, coarse.stride))).flip(0)]
        else:
            taps = list(kernel.pairs(fine, coarse))
        return {
            number: (pairs.flip(0) if is_transpose else pairs).int()
            for number, pairs in enumerate(taps)
            if pairs.numel()
        }


def _free_key(
    taken: Collection[CoordinateMapKey], stride: Sequence[int], name: str
) -> CoordinateMapKey:
    numbered = (f"{name or 'map'}-{number}" for number in itertools.count(len(taken)))
    keys = (CoordinateMapKey(stride, each) for each in itertools.chain([name], numbered))
    return next(key for key in keys if key not in taken)


def _checked_key(known: Collection[CoordinateMapKey], key: CoordinateMapKey) -> CoordinateMapKey:
    if not isinstance(key, CoordinateMapKey):
        raise TypeError(f"the key is a {type(key).__name__}, but must be a CoordinateMapKey")
    if key not in known:
        raise ValueError(f"the key is {key}, but must be one that this coordinate manager made")
    return key


@dataclass
class _Sharing:
    mode: SparseTensorOperationMode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
    manager: CoordinateManager | None = None


_sharing = _Sharing()


def set_sparse_tensor_operation_mode(operation_mode: int) -> None:
    _sharing.mode = member_of(SparseTensorOperationMode, "operation_mode", operation_mode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _sharing.mode


def clear_global_coordinate_manager() -> None:
    """The shared manager keeps every input's sites until this is called."""
    _sharing.manager = None


def manager_for_input(rank: int) -> CoordinateManager:
    if _sharing.mode is SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(rank)
    _sharing.manager = _sharing.manager or CoordinateManager(rank)
    return _sharing.manager
