"""Convolution along a link, for dense and for pruned weights, and its derivatives.

It is linear in each of the features, the weight and the output's gradient, so the product and its
weight gradient differentiate each other to any order.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from skimconv.core import private
from skimconv.core.checks import check_alike, check_memory, check_shape
from skimconv.core.precision import tf32_by, tf32_rule
from skimconv.operands.pattern import Pattern
from skimconv.operands.pruned import PrunedWeight
from skimconv.operands.sites import kept_in, unravel
from skimconv.ops.conv.rules import Shapes
from skimconv.ops.sparse.links import SiteLink
from skimconv.select import is_transformed, selector_for


class DenseProduct(NamedTuple):
    """With a weight [K, C / groups, taps], or [C, K / groups, taps] along a transposed link."""

    link: SiteLink
    in_channels: int
    out_channels: int
    weight_shape: tuple[int, ...]
    groups: int

    def adjoint(self) -> DenseProduct:
        channels = self.out_channels, self.in_channels
        return DenseProduct(self.link.adjoint(), *channels, self.weight_shape, self.groups)

    def multiply(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight = weight.flip(2) if self.link.is_mirrored else weight
        operands = features, weight, bias, self.groups, self.link.geometry.transposed
        return self.link.forward_twin().compute(lambda pairs: pairs.conv(*operands))

    def weight_gradient(self, grad: Tensor, features: Tensor) -> Tensor:
        link = self.link
        if link.geometry.transposed:
            link, grad, features = link.adjoint(), features, grad
        return link.compute(lambda pairs: pairs.weight_gradient(grad, features, self.groups))


class PrunedProduct(NamedTuple):
    """With values [nnz], of which `entries` gives the output channel, input channel and tap."""

    link: SiteLink
    in_channels: int
    out_channels: int
    entries: Tensor
    adjoint_entries: Tensor

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.entries.shape[1:]

    def adjoint(self) -> PrunedProduct:
        channels = self.out_channels, self.in_channels
        return PrunedProduct(self.link.adjoint(), *channels, self.adjoint_entries, self.entries)

    def multiply(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        operands = features, weight, self.entries, self.out_channels, bias
        return self.link.compute(lambda pairs: pairs.pruned_conv(*operands))

    def weight_gradient(self, grad: Tensor, features: Tensor) -> Tensor:
        return self.link.compute(lambda pairs: pairs.pruned_gradient(grad, features, self.entries))


Product: TypeAlias = DenseProduct | PrunedProduct


def checked(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Ready for a kernel. Saved tensors are checked again, since `.data` can be replaced."""
    check_shape(name, tensor, shape)
    check_memory(**{name: tensor})
    return tensor.resolve_neg()


def convolve(product: Product, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if is_transformed():
        return _multiply(product, features, weight, bias)
    y: Tensor = _Convolve.apply(product, features, weight, bias)  # type: ignore[no-untyped-call]
    return y


def weight_gradient(product: Product, grad: Tensor, features: Tensor) -> Tensor:
    found: Tensor = _WeightGradient.apply(product, grad, features)  # type: ignore[no-untyped-call]
    return found


def _multiply(product: Product, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with private.without_autocast():
        if weight.numel():
            return product.multiply(features, weight, bias)
        y = features.new_zeros(len(product.link.target), product.out_channels)
        return y if bias is None else y + bias


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, product: Product, features: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.product, ctx.tf32_rule = product, tf32_rule()
        ctx.save_for_backward(features, weight)
        check_alike(features, weight=weight, bias=bias)
        features = checked("x", features, (len(product.link.source), product.in_channels))
        weight = checked("weight", weight, product.weight_shape)
        bias = None if bias is None else checked("bias", bias, (product.out_channels,))
        return _multiply(product, features, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight), product = ctx.saved_tensors, ctx.product
        _, for_features, for_weight, for_bias = ctx.needs_input_grad
        with tf32_by(ctx.tf32_rule):
            return (
                None,
                convolve(product.adjoint(), grad, weight, None) if for_features else None,
                weight_gradient(product, grad, features) if for_weight else None,
                grad.sum(0) if for_bias else None,
            )


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: Product, grad: Tensor, features: Tensor) -> Tensor:
        ctx.product, ctx.tf32_rule = product, tf32_rule()
        ctx.save_for_backward(grad, features)
        check_alike(features, grad=grad)
        grad = checked("grad", grad, (len(product.link.target), product.out_channels))
        features = checked("x", features, (len(product.link.source), product.in_channels))
        if 0 in product.weight_shape:
            return features.new_zeros(product.weight_shape)
        with private.without_autocast():
            return product.weight_gradient(grad, features)

    @staticmethod
    def backward(ctx: Any, along: Tensor) -> tuple[Tensor | None, ...]:
        (grad, features), product = ctx.saved_tensors, ctx.product
        _, for_grad, for_features = ctx.needs_input_grad
        with tf32_by(ctx.tf32_rule):
            return (
                None,
                convolve(product, features, along, None) if for_grad else None,
                convolve(product.adjoint(), grad, along, None) if for_features else None,
            )


# From this density within the taps in use, multiplying zeros in tiles beats walking the values.
_DENSE_FROM = 0.03


class _Usage(NamedTuple):
    taps: tuple[int, ...] | None  # flat kernel indices, or None for all
    compact_shape: tuple[int, int, int]  # of a dense weight with only those taps
    compact_positions: Tensor
    entries: Tensor  # [3, nnz]: each value's channel on the weight's first and second axis, and tap
    swapped_entries: Tensor


def used_taps(shapes: Shapes, weight: PrunedWeight) -> tuple[int, ...] | None:
    """Flat kernel indices, or None for all."""
    return _known_usage(weight.pattern, shapes.geometry.groups).taps


def pruned_product(link: SiteLink, shapes: Shapes, weight: PrunedWeight) -> tuple[Product, Tensor]:
    """The product over a link of the `used_taps`, and the tensor that it takes as its weight."""
    groups, channels = shapes.geometry.groups, (shapes.in_channels, shapes.out_channels)
    usage = _known_usage(weight.pattern, groups)
    size = math.prod(usage.compact_shape)
    if not selector_for(weight.values).is_forced and weight.nnz >= _DENSE_FROM * size:
        compact = weight.values.new_zeros(size).index_put((usage.compact_positions,), weight.values)
        product = DenseProduct(link, *channels, usage.compact_shape, groups)
        return product, compact.view(usage.compact_shape)
    if link.geometry.transposed:
        return PrunedProduct(link, *channels, usage.swapped_entries, usage.entries), weight.values
    return PrunedProduct(link, *channels, usage.entries, usage.swapped_entries), weight.values


def values_gradient(grad: Tensor, shapes: Shapes, weight: PrunedWeight) -> Tensor:
    """From that of the tensor which `pruned_product` gave."""
    usage = _known_usage(weight.pattern, shapes.geometry.groups)
    return grad if grad.ndim == 1 else grad.take(usage.compact_positions)


def _known_usage(pattern: Pattern, groups: int) -> _Usage:
    return kept_in(pattern.cache, ("sparse input", groups), lambda: _usage(pattern, groups))


def _usage(pattern: Pattern, groups: int) -> _Usage:
    outer, inner, volume = *pattern.shape[:2], math.prod(pattern.shape[2:])
    with torch.inference_mode(False):  # autograd saves the compact positions
        first, second, flat = unravel(pattern.positions, (outer, max(inner, 1), volume))
        used, tap = flat.unique(return_inverse=True)
        positions = (first * inner + second) * len(used) + tap
        second = second + first // max(outer // groups, 1) * inner
        entries = torch.stack([first, second, tap]), torch.stack([second, first, tap])
    taps = None if len(used) == volume else tuple(private.listed(used))
    return _Usage(taps, (outer, inner, len(used)), positions, *entries)
