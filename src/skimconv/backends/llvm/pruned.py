"""Launches the kernels for a pruned weight. Padding is zeros, and input and output are not empty."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from skimconv.backends.llvm import plan, pruned_plan, scatter
from skimconv.backends.llvm.jit import threads
from skimconv.backends.llvm.jit.kernel import Launch, planned, table
from skimconv.backends.llvm.jit.target import current_target
from skimconv.backends.llvm.jit.types import F32, TYPE_OF
from skimconv.backends.llvm.kernels import pruned as kernels
from skimconv.backends.llvm.kernels.patches import Adjacent, mark_tiles
from skimconv.backends.llvm.rows import ActiveRows
from skimconv.geometry import Axis, Geometry, Walk
from skimconv.operands import allocate
from skimconv.operands.activation import IDENTITY, Activation
from skimconv.operands.layout import Form, dense_form, form_of, is_channels_last
from skimconv.operands.pattern import Pattern

T = TypeVar("T")
# The activation and whether there is a residual; None for the gradient of the values.
_Finish: TypeAlias = tuple[Activation, bool] | None

_KEPT_PLANS = 24  # for each pattern; each is about as large as the pattern
_DENSIFY_CHUNK = 1 << 13
_PACKING_CYCLES = 150  # for each non-zero, which only the scatter kernel does without


def _kept(pattern: Pattern, key: Hashable, make: Callable[[], T]) -> T:
    found: T | None = pattern.cache.get(key)
    if found is None:
        if len(pattern.cache) >= _KEPT_PLANS:
            pattern.cache.clear()
        found = pattern.cache[key] = make()
    return found


def _out_channels(pattern: Pattern, geometry: Geometry) -> int:
    return pattern.shape[1] * geometry.groups if geometry.transposed else pattern.shape[0]


def _is_pointwise(geometry: Geometry) -> bool:
    return all(
        a.kernel == a.stride == 1 and a.before == 0 and a.input == a.output for a in geometry.axes
    )


def _flattened(tensor: Form) -> Form | None:
    """The same with its spatial axes as one, if they can be."""
    shape, strides, dtype = tensor
    axes = [(size, stride) for size, stride in zip(shape[2:], strides[2:], strict=True) if size > 1]
    if any(
        outer != size * inner for (_, outer), (size, inner) in zip(axes, axes[1:], strict=False)
    ):
        return None
    return Form(
        (*shape[:2], math.prod(shape[2:])), (*strides[:2], axes[-1][1] if axes else 1), dtype
    )


def _adjacent(tensor: Form, is_flat: bool) -> Adjacent:
    if is_flat:
        return Adjacent.LANES
    return Adjacent.CHANNELS if tensor.strides[1] == 1 and tensor.shape[1] > 1 else Adjacent.SLOTS


class _Step(NamedTuple):
    """One walk."""

    launch: Launch
    slices: int
    tiles: int
    lanes: int
    group_products: int
    mark: Callable[[], Launch]
    tables: object  # that the arguments point to

    def active_tiles(self, active: ActiveRows) -> ActiveRows:
        lanes = current_target().lanes(F32)
        flags = active.flags.new_empty(self.tiles + lanes)
        groups = plan.ceil_div(self.tiles, lanes)
        task_groups = plan.ceil_div(groups, plan.task_count(groups << 15, threads.count()))
        self.mark()(
            plan.ceil_div(groups, task_groups),
            mask=active.flags,
            flags=flags,
            task_groups=task_groups,
        )
        return ActiveRows(flags[: self.tiles])

    def split(self, active: ActiveRows | None, most_tasks: int) -> dict[str, Any]:
        """The arguments that depend on the mask."""
        listed = None if active is None else self.active_tiles(active)
        tiles = self.tiles if listed is None else listed.count
        groups = plan.ceil_div(tiles, self.lanes)
        tasks = min(plan.task_count(groups * self.group_products, threads.count()), most_tasks)
        return {
            "mask": None if active is None else active.flags,
            "listed": None if listed is None else listed.listed(),
            "tiles": tiles,
            "group_count": groups,
            "parts": min(plan.ceil_div(tasks, self.slices), groups),
        }


def _step(
    x: Form, out: Form, pattern: Pattern, geometry: Geometry, walk: Walk, finish: _Finish
) -> _Step:
    dtype, (batch, inputs), outputs = TYPE_OF[x.dtype], x.shape[:2], out.shape[1]
    lanes, entries = current_target().lanes(dtype), pruned_plan.entries_of(pattern, geometry, walk)
    is_flat = False
    if _is_pointwise(geometry) and (flat_x := _flattened(x)) and (flat_out := _flattened(out)):
        x, out, size = flat_x, flat_out, flat_x.shape[2]
        (walk,) = Geometry((Axis(size, size, 1, 1, 1, 0),)).walks()
        entries = entries._replace(shifts=entries.shifts[:, :1])
        is_flat = x.strides[2] == out.strides[2] == 1 and size >= 4 * lanes
    counts = inputs, outputs, len(entries.order), len(entries.shifts)
    tiling = pruned_plan.choose_tiling(walk, batch, lanes, is_flat, *counts)
    slots = pruned_plan.slots_of(walk, tiling, entries.shifts)
    tile_bytes = tiling.positions * current_target().vector_bytes
    slices = pruned_plan.slice_count(
        outputs, tile_bytes, plan.ceil_div(tiling.tiles, lanes), threads.count()
    )
    packing = _kept(
        pattern,
        (
            geometry.transposed,
            geometry.groups,
            walk.kernel_coordinates,
            slots.shape,
            slots.patch.tobytes(),
            slices,
            lanes,
            dtype.widened,
        ),
        lambda: pruned_plan.pack(
            entries, slots, inputs, outputs, slices, lanes, dtype.widened.size
        ),
    )
    origins, steps, starts, strides = zip(
        *((leg.origin, leg.step, leg.rows.start, leg.rows.step) for leg in walk.legs), strict=True
    )
    tile, ahead = slots.tile * strides + starts, tiling.positions * lanes
    mask = dense_form((batch, 1, *out.shape[2:]), False, torch.bool)

    def shared(lanes: int) -> tuple[dict[str, Any], object]:
        groups, tables = pruned_plan.describe_groups(walk, batch, tiling, lanes)
        return groups | pruned_plan.describe_patch("mask", mask, strides, tile, 0, lanes), tables

    arguments, tables = shared(lanes)
    arguments |= pruned_plan.describe_patch(
        "x", x, steps, slots.patch + origins, ahead * math.prod(steps), lanes
    )
    arguments |= pruned_plan.describe_patch(
        "out", out, strides, tile, ahead * math.prod(strides), lanes
    )
    adjacent = _adjacent(x, is_flat), _adjacent(out, is_flat)
    if finish is None:
        variant = kernels.pruned_gradient(dtype, slots.shape, adjacent)
        launch = variant.prepare(row_size=len(pattern.positions), **arguments, **packing)
    else:
        launch = kernels.pruned(dtype, slots.shape, adjacent, *finish).prepare(
            dump=outputs, **arguments, **packing
        )
    marks, mark_tables = shared(current_target().lanes(F32))
    mark = functools.cache(lambda: mark_tiles().prepare(listed=None, tiles=tiling.tiles, **marks))
    group_products = 16 * int(pruned_plan.cycles(tiling._replace(tiles=1), lanes, *counts[:3]))
    return _Step(
        launch,
        len(packing["slices"]) // 3 - 1,
        tiling.tiles,
        lanes,
        group_products,
        mark,
        (tables, mark_tables),
    )


def _steps(
    x: Form, out: Form, pattern: Pattern, geometry: Geometry, finish: _Finish
) -> list[_Step]:
    return _kept(
        pattern,
        (x, out, geometry, finish, current_target(), threads.count()),
        lambda: [_step(x, out, pattern, geometry, walk, finish) for walk in geometry.walks()],
    )


@planned
def _estimate(
    x: tuple[int, ...], dtype: torch.dtype, shape: tuple[int, ...], entries: int, geometry: Geometry
) -> tuple[float, bool]:
    """The cost over the dense convolution's, and whether the scatter kernel has the lower."""
    lanes, walks = current_target().lanes(TYPE_OF[dtype]), geometry.walks()
    outputs = shape[1] * geometry.groups if geometry.transposed else shape[0]
    # A pattern with fewer non-zeros than taps is a signal rather than a layer, and seldom reused.
    tiled = _PACKING_CYCLES * entries if entries < geometry.taps else 0.0
    for walk in walks:
        own = entries * walk.taps // geometry.taps
        counts = x[1], outputs, own, min(walk.taps, own)
        tiling = pruned_plan.choose_tiling(walk, x[0], lanes, False, *counts)
        tiled += pruned_plan.cycles(tiling, lanes, *counts[:3])
    scattered = scatter.cycles(x[0], entries, geometry)
    pairs = x[0] * sum(walk.rows * walk.taps for walk in walks)
    weights = math.prod(shape)
    dense = (
        pairs * shape[0] * shape[1] / (1.7 * lanes)
        + weights / 4
        + x[0] * (math.prod(x[1:]) + outputs * math.prod(geometry.output_shape)) / 4
    )
    return min(tiled, scattered) / dense, scattered < tiled


def _scatters(x: Tensor, pattern: Pattern, geometry: Geometry) -> bool:
    return _estimate(x.shape, x.dtype, pattern.shape, pattern.positions.shape[0], geometry)[1]


def relative_cost(
    x: Tensor, pattern: Pattern, geometry: Geometry, active: ActiveRows | None
) -> float:
    """An estimate of `conv`'s time over that of the unmasked dense convolution."""
    cost, scatters = _estimate(
        x.shape, x.dtype, pattern.shape, pattern.positions.shape[0], geometry
    )
    if active is None or scatters:
        return cost
    out = dense_form(
        (len(x), _out_channels(pattern, geometry), *geometry.output_shape),
        is_channels_last(x),
        x.dtype,
    )
    return (
        cost
        * _steps(form_of(x), out, pattern, geometry, (IDENTITY, False))[0]
        .active_tiles(active)
        .share
    )


def conv(
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    bias: Tensor | None,
    geometry: Geometry,
    active: ActiveRows | None,
    out: Tensor,
    activation: Activation = IDENTITY,
    residual: Tensor | None = None,
) -> None:
    """Write the active positions of `out`. The rest is as in the dense `conv`."""
    values = values.contiguous()
    is_plain = activation is IDENTITY and residual is None
    if is_plain and _scatters(x, pattern, geometry):
        y = scatter.conv(x, values, pattern, geometry, out.shape[1])
        if bias is not None:
            y += bias.view(-1, *[1] * geometry.rank)
        out.copy_(y if active is None else torch.where(active.flags, y, out))
        return
    bias = None if bias is None else bias.contiguous()
    for step in _steps(
        form_of(x), form_of(out), pattern, geometry, (activation, residual is not None)
    ):
        split = step.split(active, most_tasks=1 << 30)
        step.launch(
            step.slices * split["parts"],
            x=x,
            out=out,
            values=values,
            bias=bias,
            residual=residual,
            **split,
        )


def gradients(
    grad: Tensor,
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    geometry: Geometry,
    active: ActiveRows | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Those of `x`, `values` and the bias that are wanted."""
    for_x, for_values, for_bias = wanted
    grad_x = grad_values = None
    if active is not None:
        grad = torch.where(active.flags, grad, 0)
    if for_x:
        grad_x = allocate.empty(x, x.shape, is_channels_last(x))
        conv(grad, values, pattern, None, geometry.adjoint(), None, grad_x)
    if for_values:
        grad_values = _values_gradient(grad, x, pattern, geometry, active).to(x.dtype)
    return grad_x, grad_values, grad.sum([0, *range(2, grad.ndim)]) if for_bias else None


def _values_gradient(
    grad: Tensor, x: Tensor, pattern: Pattern, geometry: Geometry, active: ActiveRows | None
) -> Tensor:
    if _scatters(x, pattern, geometry):
        return scatter.values_gradient(grad, x, pattern, geometry)
    steps = _steps(form_of(x), form_of(grad), pattern, geometry, None)
    splits = [step.split(active, most_tasks=4 * threads.count()) for step in steps]
    parts = max(split["parts"] for split in splits)
    sums = x.new_zeros((parts, len(pattern.positions)), dtype=allocate.wide_dtype(x))
    for step, split in zip(steps, splits, strict=True):
        step.launch(step.slices * split["parts"], x=x, out=grad, sums=sums, **split)
    return sums[0] if parts == 1 else sums.sum(0)


def densify(values: Tensor, pattern: Pattern) -> Tensor:
    """The dense weight, contiguous. It may share the memory of `values`."""
    size, values = math.prod(pattern.shape), values.detach().contiguous()

    def prepare() -> Launch | bool:
        positions, order = pattern.positions.numpy(), None
        if not (np.diff(positions) > 0).all():
            order = np.argsort(positions)
            positions = positions[order]
        elif len(positions) == size:
            return False
        return kernels.densify(TYPE_OF[values.dtype]).prepare(
            starts=table(
                np.searchsorted(positions, np.arange(0, size + _DENSIFY_CHUNK, _DENSIFY_CHUNK))
            ),
            order=None if order is None else table(order),
            places=torch.from_numpy((positions % _DENSIFY_CHUNK).astype(np.int16)),
            size=size,
            chunk=_DENSIFY_CHUNK,
        )

    launch = _kept(pattern, ("densify", values.dtype, current_target()), prepare)
    if isinstance(launch, bool):
        return values.view(pattern.shape)
    dense = values.new_empty(pattern.shape)
    launch(plan.ceil_div(size, _DENSIFY_CHUNK), values=values, dense=dense)
    return dense
