"""Computes a checked operation on sparse input. Subclasses trace, fuse or time it instead."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from skimconv.geometry import Geometry
from skimconv.operands.pruned import PrunedWeight
from skimconv.operands.sites import Sites
from skimconv.ops.conv.rules import Shapes
from skimconv.ops.sparse import reductions
from skimconv.ops.sparse.links import SiteLink, link_from
from skimconv.ops.sparse.products import DenseProduct, Product, convolve, pruned_product, used_taps

R = TypeVar("R")


class Window(NamedTuple):
    """Without a `target`, it leads to every output that holds a source."""

    source: Sites
    target: Sites | None
    geometry: Geometry


class Runner:
    def enter(self, operation: Callable[..., R], *arguments: Any, **named: Any) -> R:
        """Call a public operation, which takes its runner first."""
        return operation(self, *arguments, **named)

    def readable(self, x: Tensor) -> Tensor:
        """An operand with its values, where a runner has put off computing them."""
        return x

    def link(self, window: Window, taps: tuple[int, ...] | None = None) -> SiteLink:
        return link_from(window.source, window.geometry, window.target, taps)

    def product(
        self, window: Window, shapes: Shapes, weight: Tensor | PrunedWeight
    ) -> tuple[Product, Tensor]:
        """And the tensor that it takes as its weight."""
        if isinstance(weight, PrunedWeight):
            return pruned_product(self.link(window, used_taps(shapes, weight)), shapes, weight)
        flat, channels = weight.flatten(2), (shapes.in_channels, shapes.out_channels)
        return DenseProduct(self.link(window), *channels, flat.shape, shapes.geometry.groups), flat

    def conv(
        self,
        window: Window,
        shapes: Shapes,
        features: Tensor,
        weight: Tensor | PrunedWeight,
        bias: Tensor | None,
    ) -> tuple[Sites, Tensor]:
        product, values = self.product(window, shapes, weight)
        return product.link.target, convolve(product, features, values, bias)

    def sums(self, window: Window, features: Tensor) -> tuple[Sites, Tensor]:
        link = self.link(window)
        return link.target, reductions.sums(link, features)

    def maxima(self, window: Window, features: Tensor) -> tuple[Sites, Tensor, Tensor]:
        link = self.link(window)
        return link.target, *reductions.maxima(link, features)


DIRECT = Runner()
