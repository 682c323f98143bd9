"""A pruned kernel, prepared for one pattern and one phase."""

import itertools
import math
import sys
from typing import Any

import numpy as np
import torch

from skimconv.backends.llvm.plan import Work
from skimconv.backends.llvm.pruned import blocking, kernel, packing
from skimconv.backends.llvm.pruned.blocking import describe_groups, describe_patch
from skimconv.backends.llvm.pruned.patches import Adjacent
from skimconv.backends.llvm.region import LlvmRegion
from skimconv.backends.llvm.rows import over_rows
from skimconv.backends.llvm.tiling import ceil_div, task_count
from skimconv.core.cache import lazy
from skimconv.core.layout import TensorSpec, dense_spec
from skimconv.core.machine import Machine
from skimconv.core.problem import Conv
from skimconv.core.region import Region
from skimconv.geometry import Axis, Geometry, Phase
from skimconv.jit.kernel import Launch
from skimconv.jit.types import TYPE_OF
from skimconv.operands.pattern import Pattern

_MOST_ENTRIES, _MOST_PACKINGS = 8, 32  # for each pattern; each is about as large as it
_GROUPS_WORTH_PACKING = 4  # for each thread
_MARK_PRODUCTS = 1 << 15  # the time of marking one group's tiles


def _is_pointwise(geometry: Geometry) -> bool:
    return all(
        a.kernel == a.stride == 1 and a.before == 0 and a.input == a.output for a in geometry.axes
    )


def _flattened(tensor: TensorSpec) -> TensorSpec | None:
    """The same with its spatial axes as one, if they can be."""
    shape, strides, dtype = tensor
    axes = [(size, stride) for size, stride in zip(shape[2:], strides[2:], strict=True) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)):
        return None
    return TensorSpec(
        (*shape[:2], math.prod(shape[2:])), (*strides[:2], axes[-1][1] if axes else 1), dtype
    )


def _adjacent(tensor: TensorSpec, is_flat: bool) -> Adjacent:
    if is_flat:
        return Adjacent.LANES
    return Adjacent.CHANNELS if tensor.strides[1] == 1 and tensor.shape[1] > 1 else Adjacent.SLOTS


class TileLaunch:
    """The convolution, or `for_values` the gradient of its values."""

    def __init__(
        self, conv: Conv, machine: Machine, pattern: Pattern, phase: Phase, for_values: bool
    ) -> None:
        x, out, geometry = conv.x, conv.out, conv.geometry
        dtype, (batch, inputs), outputs = TYPE_OF[x.dtype], x.shape[:2], out.shape[1]
        source = geometry.transposed, geometry.groups, phase.kernel_coordinates
        entries = pattern.kept("entries", _MOST_ENTRIES).obtain(
            source, lambda: packing.entries_of(pattern, geometry, phase)
        )
        lanes, is_flat = machine.lanes(x.dtype), False
        if _is_pointwise(geometry) and (flat_x := _flattened(x)) and (flat_out := _flattened(out)):
            x, out, size = flat_x, flat_out, flat_x.shape[2]
            (phase,) = Geometry((Axis(size, size, 1, 1, 1, 0),)).phases()
            entries = entries._replace(shifts=entries.shifts[:, :1])
            is_flat = x.strides[2] == out.strides[2] == 1 and size >= 4 * lanes
        counts = inputs, outputs, len(entries.order)
        tiling = blocking.choose_tiling(phase, batch, lanes, is_flat, *counts, len(entries.shifts))
        slots = blocking.slots_of(phase, tiling, entries.shifts)
        tile_bytes, groups = tiling.positions * machine.vector_bytes, ceil_div(tiling.tiles, lanes)
        slices = packing.slice_count(outputs, tile_bytes, groups, machine, is_flat)
        layout = len(slots.tile), len(slots.patch), slots.of_taps.tobytes()
        packed = pattern.kept("packings", _MOST_PACKINGS).obtain(
            (*source, *layout, slices, lanes, machine.vector_bytes),
            lambda: packing.pack(entries, slots, inputs, outputs, slices, lanes, machine),
        )
        self._machine, self._phase, self._tiling = machine, phase, tiling
        self._lanes, self._slices = lanes, packed.slices
        self._tile = slots.tile * np.array([leg.rows.step for leg in phase.legs]) + [
            leg.rows.start for leg in phase.legs
        ]
        self._mask = dense_spec(out.mask_shape, False, torch.bool)
        self._group_products = 16 * int(blocking.cycles(tiling._replace(tiles=1), lanes, *counts))
        self._reads_in_place = packed.values_are_adjacent and dtype == dtype.widened

        patch = slots.patch + np.array([leg.origin for leg in phase.legs], np.int64)
        steps = [leg.step for leg in phase.legs]
        arguments = packed.arguments | self._describe_groups(lanes)
        arguments |= describe_patch("x", x, steps, patch, tiling.positions, lanes)
        arguments |= self._describe_tile("out", out, lanes)
        fixed = dtype, slots.shape, (_adjacent(x, is_flat), _adjacent(out, is_flat))
        if for_values:
            self._launch = kernel.pruned_gradient(*fixed).prepare(row_size=pattern.nnz, **arguments)
        else:
            variant = kernel.pruned(*fixed, conv.activation, conv.has_residual)
            self._launch = variant.prepare(dump=outputs, **arguments)
        self._most_tasks = 4 * machine.threads if for_values else sys.maxsize
        self._whole_split = self._split(tiling.tiles)
        self._whole = self._launch.fixing(
            **self._whole_split, tiles=tiling.tiles, mask=None, listed=None
        )

    def _describe_tile(self, name: str, tensor: TensorSpec, lanes: int) -> dict[str, Any]:
        steps = [leg.rows.step for leg in self._phase.legs]
        return describe_patch(name, tensor, steps, self._tile, self._tiling.positions, lanes)

    def _describe_groups(self, lanes: int) -> dict[str, Any]:
        arguments = describe_groups(self._phase, self._mask.shape[0], self._tiling, lanes)
        return arguments | self._describe_tile("mask", self._mask, lanes)

    @lazy
    def _mark(self) -> Launch:
        arguments = self._describe_groups(self._machine.lanes(torch.float32))
        return kernel.mark_tiles().prepare(listed=None, tiles=self._tiling.tiles, **arguments)

    def touched(self, region: Region) -> Region:
        """The tiles with any active output."""
        if (found := region.derived.get(key := (self._phase, self._tiling))) is None:
            lanes, tiles = self._machine.lanes(torch.float32), self._tiling.tiles
            flags, groups = region.flags.new_empty(tiles + lanes), ceil_div(tiles, lanes)
            each = ceil_div(groups, task_count(groups * _MARK_PRODUCTS, self._machine.threads))
            assert isinstance(region, LlvmRegion)
            region.launch(
                self._mark, ceil_div(groups, each), mask=region.flags, flags=flags, task_groups=each
            )
            found = region.derived[key] = region.of_flags(flags[:tiles])
        return found

    def _split(self, tiles: int) -> dict[str, int]:
        groups, threads = ceil_div(tiles, self._lanes), self._machine.threads
        tasks = min(task_count(groups * self._group_products, threads), self._most_tasks)
        return {
            "parts": min(ceil_div(tasks, self._slices), groups),
            "in_place": int(self._reads_in_place and groups < _GROUPS_WORTH_PACKING * threads),
        }

    def parts(self, region: Region | None) -> int:
        """Into how many the tiles are cut."""
        split = self._whole_split if region is None else self._split(self.touched(region).count)
        return split["parts"]

    def work(self, region: Region | None, tensors: dict[str, Any]) -> Work:
        if region is None:
            return self._whole, self._slices * self._whole_split["parts"], tensors
        tiles = self.touched(region)
        tasks, listed = over_rows(self._tasks, self._tiling.tiles, tiles, "tiles", "listed")
        return self._launch, tasks, tensors | listed | {"mask": region.flags}

    def _tasks(self, tiles: int) -> tuple[int, dict[str, int]]:
        split = self._split(tiles)
        return self._slices * split["parts"], split
