"""Pooling of a `SparseTensor`, which looks at active sites only."""

from typing import TypeAlias

import torch
from torch import Tensor

from skimconv.core.checks import check_alike
from skimconv.core.memory import wide_dtype
from skimconv.geometry import Axis, Geometry
from skimconv.operands.reduce import reduce_rows
from skimconv.operands.sites import check_readable
from skimconv.operands.sparse import SparseTensor, at_sites, check_rows, check_same_grid
from skimconv.ops.arguments import Ints, Padding
from skimconv.ops.pool.rules import sliding_windows
from skimconv.ops.sparse.direct import Runner, Window
from skimconv.ops.sparse.running import with_runner

# A pooling's kernel_size, stride, padding, dilation, ceil_mode and ndim.
Options: TypeAlias = tuple[Ints, Ints | None, Padding, Ints, bool, int | None]


@with_runner
def max_pool(
    runner: Runner,
    x: SparseTensor,
    sites: SparseTensor | None,
    options: Options,
    return_indices: bool,
) -> SparseTensor | tuple[SparseTensor, Tensor]:
    features = _features_of(runner, x)
    target, y, winners = runner.maxima(_window(x, sites, options), features)
    if not return_indices:
        return at_sites(y, target)
    cells = torch.cat([x.sites.keys % x.sites.cells, x.sites.keys.new_full((1,), -1)])
    return at_sites(y, target), cells[winners]


@with_runner
def avg_pool(
    runner: Runner,
    x: SparseTensor,
    sites: SparseTensor | None,
    options: Options,
    divisor: int | None,
) -> SparseTensor:
    wide, window = _features_of(runner, x).to(wide_dtype(x.features)), _window(x, sites, options)
    target, sums = runner.sums(window, wide)
    if divisor is not None:
        return at_sites((sums / divisor).to(x.dtype), target)
    reaching = Window(window.source, target, window.geometry)  # old Dynamo refuses `_replace`
    _, counts = runner.sums(reaching, wide.new_ones(wide.shape[0], 1))
    return at_sites((sums / counts.clamp(min=1)).to(x.dtype), target)


@with_runner
def global_pool(runner: Runner, x: SparseTensor, reduce: str) -> Tensor:
    return reduce_rows(_features_of(runner, x), x.sites.keys // x.sites.cells, x.batch_size, reduce)


def _features_of(runner: Runner, x: SparseTensor) -> Tensor:
    check_rows(x)
    check_readable("x", features := runner.readable(x.features))
    check_alike(features)
    return features


def _window(x: SparseTensor, sites: SparseTensor | None, options: Options) -> Window:
    output, kernel, stride, dilation, before, _ = sliding_windows(x.dense_shape, *options)
    if len(output) != x.rank:
        raise ValueError(f"the arguments give {len(output)} spatial axes, but x has {x.rank}")
    if sites is not None:
        check_same_grid("sites", sites, (x.batch_size, *output), x.device)
    axes = map(Axis, x.spatial_shape, output, kernel, stride, dilation, before)
    return Window(x.sites, None if sites is None else sites.sites, Geometry(tuple(axes)))
