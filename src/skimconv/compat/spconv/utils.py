"""spconv's voxelisers, which keep the first points of each voxel instead of merging them."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.types import Device

from skimconv.compat.spconv import tensorview
from skimconv.core.checks import check_strided
from skimconv.operands.sites import check_cells, first_appearances, ravel, unravel
from skimconv.ops.arguments import integer

__all__ = [
    "Point2VoxelCPU1d",
    "Point2VoxelCPU2d",
    "Point2VoxelCPU3d",
    "Point2VoxelCPU4d",
    "PointToVoxel",
    "gather_features_by_pc_voxel_id",
]


class PointToVoxel:
    """Groups a cloud's points by cell, as spconv does on the CPU, on the device of the points.

    The arguments are in x, y, z order; the attributes and the resulting indices in z, y, x order.
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: Device = "cpu",
    ) -> None:
        self.ndim, self.device = len(vsize_xyz), torch.device(device or "cpu")
        if not self.ndim or len(coors_range_xyz) != 2 * self.ndim:
            raise ValueError(
                f"coors_range_xyz is {coors_range_xyz!r}, but needs a minimum and a maximum for "
                f"each of the {self.ndim} axes of vsize_xyz"
            )
        # In float32, as in spconv: any other rounding moves points on a border to other cells.
        size = torch.tensor([*map(float, vsize_xyz)], dtype=torch.float32, device="cpu").flip(0)
        ends = size.new_tensor([*map(float, coors_range_xyz)]).view(2, -1).flip(1)
        counts = (((ends[1] - ends[0]) / size).double() + 0.5).floor()
        if not ((size > 0) & (counts > 0) & counts.isfinite()).all():
            raise ValueError(
                f"vsize_xyz is {vsize_xyz!r} and coors_range_xyz {coors_range_xyz!r}, but the "
                "sizes must be positive and the range must hold a voxel"
            )
        self.vsize: list[float] = size.tolist()
        self.coors_range: list[float] = ends.flatten().tolist()
        self.grid_size = [int(count) for count in counts]
        check_cells(1, self.grid_size)
        self.num_point_features = integer("num_point_features", num_point_features, self.ndim)
        self.max_num_voxels = integer("max_num_voxels", max_num_voxels, 1)
        self.max_num_points_per_voxel = integer(
            "max_num_points_per_voxel", max_num_points_per_voxel, 1
        )

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Voxels `[V, points, F]`, their cells, their point counts, and each point's voxel or -1.

        Unused slots are 0 whatever `clear_voxels` is, or with `empty_mean` the voxel's mean.
        """
        self._check_cloud(pc)
        cells, voxel_ids = self._assign(pc.detach())
        rows = (voxel_ids >= 0).nonzero().flatten()
        owners, order = voxel_ids[rows].sort(stable=True)
        counts = owners.bincount(minlength=len(cells))
        slots = torch.arange(len(owners), device=pc.device) - (counts.cumsum(0) - counts)[owners]
        room = self.max_num_points_per_voxel
        stored, counts = slots < room, counts.clamp(max=room)
        voxels = pc.new_zeros(len(cells), room, self.num_point_features)
        voxels[owners[stored], slots[stored]] = pc.detach()[rows[order[stored]]]
        if empty_mean:
            used = torch.arange(room, device=pc.device) < counts[:, None]
            means = voxels.sum(1, keepdim=True) / counts[:, None, None]
            voxels = torch.where(used[..., None], voxels, means)
        return voxels, cells.int(), counts.int(), voxel_ids

    def _check_cloud(self, pc: Tensor) -> None:
        check_strided("pc", pc)
        if pc.dtype != torch.float32:
            raise TypeError(f"pc is {pc.dtype}, but must be torch.float32")
        if pc.shape[1:] != (self.num_point_features,):
            raise ValueError(
                f"pc has shape {list(pc.shape)}, but must be [P, {self.num_point_features}]"
            )

    def _assign(self, pc: Tensor) -> tuple[Tensor, Tensor]:
        """The admitted cells in the order of their first points, and each point's row in them."""
        low, size = pc.new_tensor(self.coors_range[: self.ndim]), pc.new_tensor(self.vsize)
        cells = ((pc[:, : self.ndim].flip(1) - low) / size).floor()
        inside = ((cells >= 0) & (cells < torch.tensor(self.grid_size, device=pc.device))).all(1)
        keys, places = first_appearances(ravel(cells[inside].long().T, self.grid_size))
        voxel_ids = torch.full_like(inside, -1, dtype=torch.int64)
        voxel_ids[inside] = places.masked_fill(places >= self.max_num_voxels, -1)
        return torch.stack(unravel(keys[: self.max_num_voxels], self.grid_size), 1), voxel_ids


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """Each point's voxel's row, or `invalid_value` for a point without a voxel."""
    voxels = len(seg_res_features)
    if len(wrong := pc_voxel_id[(pc_voxel_id < -1) | (pc_voxel_id >= voxels)]):
        raise ValueError(
            f"pc_voxel_id holds {int(wrong[0])}, but each entry must be -1 or one of the {voxels} "
            "rows of seg_res_features"
        )
    invalid = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, invalid])[pc_voxel_id.to(invalid.device)]


class _Point2VoxelCPU:
    """`PointToVoxel` on `cumm.tensorview` tensors."""

    _ndim: ClassVar[int]

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        if len(vsize_xyz) != self._ndim:
            raise ValueError(f"vsize_xyz is {vsize_xyz!r}, but must have {self._ndim} entries")
        limits = num_point_features, max_num_voxels, max_num_points_per_voxel
        self._generator = PointToVoxel(vsize_xyz, coors_range_xyz, *limits)
        self.grid_size = self._generator.grid_size

    def point_to_voxel(
        self, points: tensorview.Tensor, clear_voxels: bool = True
    ) -> tuple[tensorview.Tensor, ...]:
        return self._generate(points, empty_mean=False)

    def point_to_voxel_empty_mean(
        self, points: tensorview.Tensor, clear_voxels: bool = True
    ) -> tuple[tensorview.Tensor, ...]:
        return self._generate(points, empty_mean=True)

    def _generate(
        self, points: tensorview.Tensor, *, empty_mean: bool
    ) -> tuple[tensorview.Tensor, ...]:
        if not hasattr(points, "numpy"):  # the real cumm's tensors serve as well
            raise TypeError(
                f"points is a {type(points).__name__}, but must come from tensorview.from_numpy"
            )
        results = self._generator(torch.from_numpy(points.numpy()), empty_mean=empty_mean)
        return tuple(tensorview.from_numpy(each.numpy()) for each in results)


class Point2VoxelCPU1d(_Point2VoxelCPU):
    _ndim = 1


class Point2VoxelCPU2d(_Point2VoxelCPU):
    _ndim = 2


class Point2VoxelCPU3d(_Point2VoxelCPU):
    _ndim = 3


class Point2VoxelCPU4d(_Point2VoxelCPU):
    _ndim = 4
