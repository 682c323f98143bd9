"""Prepared launches of the pruned kernels, one for each phase, kept with the pattern."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm import tiling as plan
from skimconv.backends.llvm.pruned import blocking
from skimconv.backends.llvm.pruned import kernel as kernels
from skimconv.backends.llvm.pruned import packing as pruned_packing
from skimconv.backends.llvm.pruned.blocking import describe_groups, describe_patch
from skimconv.backends.llvm.pruned.kernel import mark_tiles
from skimconv.backends.llvm.pruned.patches import Adjacent
from skimconv.backends.llvm.region import ActiveRows
from skimconv.core.activation import Activation
from skimconv.core.layout import TensorSpec, dense_spec
from skimconv.geometry import Axis, Geometry, Phase
from skimconv.jit import threads
from skimconv.jit.kernel import Launch
from skimconv.jit.target import current_target
from skimconv.jit.types import F32, TYPE_OF
from skimconv.operands.pattern import Pattern

T = TypeVar("T")
# The activation and whether there is a residual; None for the gradient of the values.
_Finish: TypeAlias = tuple[Activation, bool] | None

# For each pattern. Steps are small, and the others about as large as the pattern.
_MOST_KEPT = {"steps": 256, "entries": 8, "packings": 32, "densify": 2}
_GROUPS_WORTH_PACKING = 4  # for each thread
_MARK_PRODUCTS = 1 << 15  # the time of marking one group's tiles


def kept(pattern: Pattern, kind: str, key: Hashable, make: Callable[[], T]) -> T:
    known: dict[Hashable, T] | None = pattern.cache.get(kind)
    if known is None:
        known = pattern.cache[kind] = {}
    found = known.get(key)
    if found is None:
        found = known[key] = make()
        for oldest in list(known)[: -_MOST_KEPT[kind]]:
            known.pop(oldest, None)
    return found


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


class Step:
    def __init__(
        self,
        x: TensorSpec,
        out: TensorSpec,
        pattern: Pattern,
        geometry: Geometry,
        phase: Phase,
        finish: _Finish,
    ) -> None:
        dtype, (batch, inputs), outputs = TYPE_OF[x.dtype], x.shape[:2], out.shape[1]
        source = geometry.transposed, geometry.groups, phase.kernel_coordinates
        entries = kept(
            pattern, "entries", source, lambda: pruned_packing.entries_of(pattern, geometry, phase)
        )
        lanes, is_flat = current_target().lanes(dtype), False
        if _is_pointwise(geometry) and (flat_x := _flattened(x)) and (flat_out := _flattened(out)):
            x, out, size = flat_x, flat_out, flat_x.shape[2]
            (phase,) = Geometry((Axis(size, size, 1, 1, 1, 0),)).phases()
            entries = entries._replace(shifts=entries.shifts[:, :1])
            is_flat = x.strides[2] == out.strides[2] == 1 and size >= 4 * lanes
        counts = inputs, outputs, len(entries.order)
        tiling = blocking.choose_tiling(phase, batch, lanes, is_flat, *counts, len(entries.shifts))
        slots = blocking.slots_of(phase, tiling, entries.shifts)
        tile_bytes = tiling.positions * current_target().vector_bytes
        groups = plan.ceil_div(tiling.tiles, lanes)
        slices = pruned_packing.slice_count(outputs, tile_bytes, groups, threads.count(), is_flat)
        sizes = slices, lanes, dtype.widened.size
        packing = kept(
            pattern,
            "packings",
            (*source, len(slots.tile), len(slots.patch), slots.of_taps.tobytes(), *sizes),
            lambda: pruned_packing.pack(entries, slots, inputs, outputs, *sizes),
        )
        self._walk, self._tiling, self._lanes, self._slices = phase, tiling, lanes, packing.slices
        self._tile = slots.tile * np.array([leg.rows.step for leg in phase.legs]) + [
            leg.rows.start for leg in phase.legs
        ]
        self._mask = dense_spec((batch, 1, *out.shape[2:]), False, torch.bool)
        self._group_products = 16 * int(blocking.cycles(tiling._replace(tiles=1), lanes, *counts))
        self._reads_in_place = packing.values_are_adjacent and dtype == dtype.widened

        patch = slots.patch + np.array([leg.origin for leg in phase.legs], np.int64)
        steps = [leg.step for leg in phase.legs]
        arguments = packing.arguments | self._describe_groups(lanes)
        arguments |= describe_patch("x", x, steps, patch, tiling.positions, lanes)
        arguments |= self._describe_tile("out", out, lanes)
        fixed = dtype, slots.shape, (_adjacent(x, is_flat), _adjacent(out, is_flat))
        if finish is None:
            row_size = len(pattern.positions)
            self._launch = kernels.pruned_gradient(*fixed).prepare(row_size=row_size, **arguments)
        else:
            self._launch = kernels.pruned(*fixed, *finish).prepare(dump=outputs, **arguments)
        self._most_tasks = 4 * threads.count() if finish is None else sys.maxsize
        self._unmasked = self._split(tiling.tiles) | {"mask": None, "listed": None}
        self._launch_unmasked = self._launch.fixing(**self._unmasked)

    def _describe_tile(self, name: str, tensor: TensorSpec, lanes: int) -> dict[str, Any]:
        steps = [leg.rows.step for leg in self._walk.legs]
        return describe_patch(name, tensor, steps, self._tile, self._tiling.positions, lanes)

    def _describe_groups(self, lanes: int) -> dict[str, Any]:
        arguments = describe_groups(self._walk, self._mask.shape[0], self._tiling, lanes)
        return arguments | self._describe_tile("mask", self._mask, lanes)

    @functools.cached_property
    def _mark(self) -> Launch:
        arguments = self._describe_groups(current_target().lanes(F32))
        return mark_tiles().prepare(listed=None, tiles=self._tiling.tiles, **arguments)

    def active_tiles(self, active: ActiveRows) -> ActiveRows:
        lanes, tiles = current_target().lanes(F32), self._tiling.tiles
        flags, groups = active.flags.new_empty(tiles + lanes), plan.ceil_div(tiles, lanes)
        task_groups = plan.ceil_div(
            groups, plan.task_count(groups * _MARK_PRODUCTS, threads.count())
        )
        self._mark(
            plan.ceil_div(groups, task_groups),
            mask=active.flags,
            flags=flags,
            task_groups=task_groups,
        )
        return ActiveRows(flags[:tiles])

    def _split(self, tiles: int) -> dict[str, Any]:
        groups = plan.ceil_div(tiles, self._lanes)
        tasks = min(
            plan.task_count(groups * self._group_products, threads.count()), self._most_tasks
        )
        return {
            "tiles": tiles,
            "group_count": groups,
            "parts": min(plan.ceil_div(tasks, self._slices), groups),
            "in_place": int(
                self._reads_in_place and groups < _GROUPS_WORTH_PACKING * threads.count()
            ),
        }

    def split(self, active: ActiveRows | None) -> dict[str, Any]:
        """The arguments that depend on the mask, among them the number of `parts`."""
        if active is None:
            return self._unmasked
        tiles = self.active_tiles(active)
        return self._split(tiles.count) | {"mask": active.flags, "listed": tiles.listed()}

    def run(self, split: dict[str, Any], **tensors: Tensor | None) -> None:
        if split is self._unmasked:
            self._launch_unmasked(self._slices * split["parts"], **tensors)
        else:
            self._launch(self._slices * split["parts"], **tensors, **split)


def steps_of(
    x: TensorSpec, out: TensorSpec, pattern: Pattern, geometry: Geometry, finish: _Finish
) -> list[Step]:
    return kept(
        pattern,
        "steps",
        (x, out, geometry, finish, current_target(), threads.count()),
        lambda: [Step(x, out, pattern, geometry, phase, finish) for phase in geometry.phases()],
    )
