"""Pooling of a `SparseTensor`, which looks at active sites only."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from skimconv.core.checks import check_alike
from skimconv.core.memory import wide_dtype
from skimconv.core.private import eager
from skimconv.geometry import Axis, Geometry
from skimconv.operands.reduce import reduce_rows
from skimconv.operands.sites import check_readable
from skimconv.operands.sparse import SparseTensor, at_sites, check_rows
from skimconv.ops.arguments import Ints, Padding
from skimconv.ops.pool.rules import sliding_windows
from skimconv.ops.sparse.links import SiteLink, link_from
from skimconv.ops.sparse.products import checked
from skimconv.select import is_transformed

# A pooling's kernel_size, stride, padding, dilation, ceil_mode and ndim.
Options: TypeAlias = tuple[Ints, Ints | None, Padding, Ints, bool, int | None]


@eager
def max_pool(
    x: SparseTensor, options: Options, return_indices: bool
) -> SparseTensor | tuple[SparseTensor, Tensor]:
    link = _link(x, options)
    y, winners = _run(_MaxPool, _maxima, link, x.features)
    pooled = at_sites(y, link.target)
    return (pooled, x.sites.keys[winners] % x.sites.cells) if return_indices else pooled


@eager
def avg_pool(x: SparseTensor, options: Options, divisor: int | None) -> SparseTensor:
    link = _link(x, options)
    wide = x.features.to(wide_dtype(x.features))
    count = _sums(link, wide.new_ones(len(wide), 1)) if divisor is None else divisor
    return at_sites((_run(_SumPool, _sums, link, wide) / count).to(x.dtype), link.target)


@eager
def global_pool(x: SparseTensor, reduce: str) -> Tensor:
    _check_input(x)
    return reduce_rows(x.features, x.sites.keys // x.sites.cells, x.batch_size, reduce)


def _check_input(x: SparseTensor) -> None:
    check_rows(x)
    check_readable("x", x.features)
    check_alike(x.features)


def _link(x: SparseTensor, options: Options) -> SiteLink:
    _check_input(x)
    output, kernel, stride, dilation, before, _ = sliding_windows(x.dense_shape, *options)
    if len(output) != x.rank:
        raise ValueError(f"the arguments give {len(output)} spatial axes, but x has {x.rank}")
    axes = map(Axis, x.spatial_shape, output, kernel, stride, dilation, before)
    return link_from(x.sites, Geometry(tuple(axes)))


def _run(recorded: Any, plain: Callable[..., Any], link: SiteLink, features: Tensor) -> Any:
    return plain(link, features) if is_transformed() else recorded.apply(link, features)


def _sums(link: SiteLink, features: Tensor) -> Tensor:
    if not features.shape[1]:
        return features.new_zeros(len(link.target), 0)
    return link.neighbours().sum_pool(features)


def _maxima(link: SiteLink, features: Tensor) -> tuple[Tensor, Tensor]:
    if not features.shape[1]:
        y = features.new_zeros(len(link.target), 0)
        return y, y.int()
    return link.neighbours().max_pool(features)


def _rows(name: str, features: Tensor, count: int) -> Tensor:
    return checked(name, features, (count, features.shape[1]))


class _SumPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: SiteLink, features: Tensor) -> Tensor:
        ctx.link = link
        return _sums(link, _rows("x", features, len(link.source)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _SumPool.apply(ctx.link.adjoint(), grad)  # type: ignore[no-untyped-call]


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: SiteLink, features: Tensor) -> tuple[Tensor, Tensor]:
        y, winners = _maxima(link, _rows("x", features, len(link.source)))
        ctx.link = link
        ctx.save_for_backward(winners)
        return y, winners

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[None, Tensor]:
        return None, _MaxPoolGradient.apply(ctx.link, grad, *ctx.saved_tensors)  # type: ignore[no-untyped-call]


class _MaxPoolGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: SiteLink, grad: Tensor, winners: Tensor) -> Tensor:
        ctx.save_for_backward(winners)
        if not grad.shape[1]:
            return grad.new_zeros(len(link.source), 0)
        grad = checked("grad", grad, winners.shape)
        return link.adjoint().neighbours().max_pool_gradient(grad, winners)

    @staticmethod
    def backward(ctx: Any, along: Tensor) -> tuple[None, Tensor, None]:
        return None, along.gather(0, ctx.saved_tensors[0].long()), None
