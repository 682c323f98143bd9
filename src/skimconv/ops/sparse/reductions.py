"""Sums and maxima along a link, and their derivatives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from skimconv.ops.sparse.links import SiteLink
from skimconv.ops.sparse.products import checked
from skimconv.select import is_transformed


def sums(link: SiteLink, features: Tensor) -> Tensor:
    y: Tensor = _run(_SumPool, _sums, link, features)
    return y


def maxima(link: SiteLink, features: Tensor) -> tuple[Tensor, Tensor]:
    """With the source row of each; 0 and -1 where a window is empty."""
    found: tuple[Tensor, Tensor] = _run(_MaxPool, _maxima, link, features)
    return found


def _run(recorded: Any, plain: Callable[..., Any], link: SiteLink, features: Tensor) -> Any:
    return plain(link, features) if is_transformed() else recorded.apply(link, features)


def _sums(link: SiteLink, features: Tensor) -> Tensor:
    if not features.shape[1]:
        return features.new_zeros(len(link.target), 0)
    return link.compute(lambda pairs: pairs.sum_pool(features))


def _maxima(link: SiteLink, features: Tensor) -> tuple[Tensor, Tensor]:
    if not features.shape[1]:
        y = features.new_zeros(len(link.target), 0)
        return y, y.int()
    return link.compute(lambda pairs: pairs.max_pool(features))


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
        return link.adjoint().compute(lambda pairs: pairs.max_pool_gradient(grad, winners))

    @staticmethod
    def backward(ctx: Any, along: Tensor) -> tuple[None, Tensor, None]:
        padded = torch.cat([along.new_zeros(1, along.shape[1]), along])  # for empty windows
        return None, padded.gather(0, ctx.saved_tensors[0].long() + 1), None
