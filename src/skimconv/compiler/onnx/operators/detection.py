"""Operators that sample at computed positions, and the choice among boxes."""

import math
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from skimconv.compiler.onnx.operators.padding import extents, paired
from skimconv.compiler.onnx.operators.table import cast, operator
from skimconv.compiler.onnx.values import Array, Operand, Place, number

_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    own = _GRID_MODES.get(mode, mode)
    return F.grid_sample(x, cast(grid, x.dtype), own, padding_mode, bool(align_corners))


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: list[int], *, align_corners: int = 0) -> Tensor:
    return F.affine_grid(theta, size, bool(align_corners))


@operator("DeformConv")
def deformable_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    offset_group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    if x.ndim != 4:
        raise ValueError(f"its input has {x.ndim} axes, but must have 4")
    (batch, _, *sizes), counts, kernel = x.shape, offset.shape[2:], weight.shape[2:]
    offset = offset.reshape(batch * offset_group, *kernel, 2, *counts)
    gaps, places = dilations or [1, 1], []
    for axis, (before, _) in enumerate(paired(pads or [0] * 4)):
        taps = np.arange(0, extents(kernel, gaps)[axis], gaps[axis])
        starts = np.arange(counts[axis]) * (strides or [1, 1])[axis] - before
        regular = torch.from_numpy(np.add.outer(taps, starts)).to(x.device, x.dtype)
        regular = regular[None, :, None, :] if axis else regular[:, None, :, None]
        places.append((2 * (regular + offset[:, :, :, axis]) + 1) / sizes[axis] - 1)
    grid = torch.stack(places[::-1], -1).flatten(1, 3)
    columns = F.grid_sample(x.reshape(len(grid), -1, *sizes), grid, align_corners=False)
    if mask is not None:
        columns = columns * mask.reshape(len(grid), 1, -1, counts[1])
    flat = weight.flatten(1)[..., None, None]
    return F.conv2d(columns.reshape(batch, -1, *counts), flat, bias, groups=group)


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: list[int],
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Tensor:
    is_centred = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    pooled = [x.new_zeros(0, x.shape[1], output_height, output_width)]
    boxes = (rois * spatial_scale - 0.5 * is_centred).tolist()
    for image, (left, top, right, bottom) in zip(batch_indices, boxes, strict=True):
        lengths = [each if is_centred else max(each, 1) for each in (bottom - top, right - left)]
        axes = zip((top, left), lengths, (output_height, output_width), x.shape[2:], strict=True)
        bins = [_samples(*axis, sampling_ratio, x) for axis in axes]
        (rows, of_rows), (columns, of_columns) = bins
        # As [channel, row, its samples, column, its samples].
        terms = x[image][:, rows[..., None, None], columns] * of_rows[..., None, None] * of_columns
        if mode == "max":
            pooled.append(terms.amax((2, 4))[None])
        else:
            pooled.append(terms.mean((2, 4))[None] * 4)  # each sample is a sum of four terms
    return torch.cat(pooled)


def _samples(
    start: float, length: float, bins: int, size: int, ratio: int, like: Tensor
) -> tuple[Tensor, Tensor]:
    """For each bin along one axis, the two neighbours of every sample, and their weights."""
    count = ratio or math.ceil(np.float32(length) / np.float32(bins))
    at = start + (np.arange(bins * max(count, 1)) + 0.5) * length / (bins * max(count, 1))
    is_inside, at = (at >= -1) & (at <= size) & (count > 0), at.clip(0, size - 1)
    indices = np.stack([np.floor(at), np.minimum(np.floor(at) + 1, size - 1)], 1).astype(np.int64)
    weights = np.stack([1 - at % 1, at % 1], 1) * is_inside[:, None]
    return (
        torch.from_numpy(indices.reshape(bins, -1)).to(like.device),
        torch.from_numpy(weights.reshape(bins, -1)).to(like.device, like.dtype),
    )


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Operand | None = None,
    iou_threshold: Operand | None = None,
    score_threshold: Operand | None = None,
    *,
    center_point_box: int = 0,
    place: Place,
) -> Tensor:
    most, overlap = number(max_output_boxes_per_class) or 0, number(iou_threshold) or 0
    least = -math.inf if score_threshold is None else number(score_threshold)
    all_boxes, all_scores = (each.detach().float().cpu().numpy() for each in (boxes, scores))
    one, other = all_boxes[..., :2], all_boxes[..., 2:]
    if center_point_box:
        one, other = one - other / 2, one + other / 2
    low, high = np.minimum(one, other), np.maximum(one, other)
    chosen = [
        (image, kind, box)
        for image, kind in np.ndindex(all_scores.shape[:2])
        for box in _best(low[image], high[image], all_scores[image, kind], most, overlap, least)
    ]
    return torch.tensor(chosen, dtype=torch.int64, device=place.device).reshape(-1, 3)


def _best(
    low: Array, high: Array, scores: Array, most: int, overlap: float, least: float
) -> list[int]:
    left = np.flatnonzero(scores > least)
    left = left[np.argsort(-scores[left], kind="stable")]
    areas, kept = (high - low).prod(1), list[int]()
    while len(left) and len(kept) < most:
        best, left = left[0], left[1:]
        kept.append(int(best))
        sides = np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])
        shared = sides.clip(0).prod(1)
        with np.errstate(divide="ignore", invalid="ignore"):
            left = left[~(shared / (areas[left] + areas[best] - shared) > overlap)]
    return kept
