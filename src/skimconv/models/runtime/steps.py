"""A step is a node with its route chosen and all but its tensors and its region bound."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from skimconv.backends.llvm import conv as gather
from skimconv.backends.llvm import depthwise, pixels, pruned
from skimconv.backends.torch.padding import pad
from skimconv.models.graph import Affine, Call, Conv, Hold, Node, PerPixel, Pool
from skimconv.models.runtime import plain
from skimconv.models.runtime.regions import Region
from skimconv.operands.pruned import PrunedWeight
from skimconv.ops import conv_costs
from skimconv.ops.conv_rules import Problem

_MOST_PRUNED_DENSITY = 0.6  # above it no shape gains, so the pattern is not even built
_MOST_GATHERED_SHARE = 0.4  # gathering and scattering rows costs more than most operations
_VECTOR_CHANNELS = 8


def _share(region: Region) -> float:
    return 1.0 if region is None else region.share


class Step:
    """Call it with its region, its buffer and the node's inputs, for the node's result."""

    # Whether it writes the region, and only that, into a buffer. Otherwise it computes everything.
    fills: ClassVar[bool] = True
    route, reason = "", ""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __call__(self, region: Region, out: Any, *inputs: Any) -> Any:
        raise NotImplementedError

    @property
    def constants(self) -> tuple[Tensor | None, ...] | None:
        """What its kernels read beside the inputs, if a call in full is nothing but launches."""
        return None

    def computed_share(self, region: Region) -> float:
        """Of the output's pixels, in the call just made with `region`."""
        return _share(region) if self.fills and self.route != "torch" else 1.0


class Whole(Step):
    fills = False

    def __init__(self, node: Node, function: Callable[..., Any], route: str, reason: str) -> None:
        self.node, self._function, self.route, self.reason = node, function, route, reason

    def __call__(self, region: Region, out: None, *inputs: Any) -> Any:
        return self._function(*inputs)


class Gathered(Step):
    """A per-pixel operation of PyTorch on the rows of the region. `out` is channels-last."""

    node: PerPixel
    route, reason = "torch", "per pixel, on the gathered region"

    def __call__(self, region: Region, out: Tensor, *inputs: Tensor) -> Tensor:
        if region is None or region.share > _MOST_GATHERED_SHARE:
            return out.copy_(self.node.function(*inputs))
        rows, ones = region.listed(), [1] * (out.ndim - 2)
        picked = (x.movedim(1, -1).flatten(0, -2).index_select(0, rows) for x in inputs)
        result = self.node.function(*(x.view(*x.shape, *ones) for x in picked))
        out.movedim(1, -1).view(-1, out.shape[1]).index_copy_(0, rows, result.flatten(1))
        return out

    def computed_share(self, region: Region) -> float:
        return 1.0 if region is None or region.share > _MOST_GATHERED_SHARE else region.share


class Pixels(Step):
    node: Affine
    route, reason = "per-pixel", "no convolution before it can take it"

    def __call__(self, region: Region, out: Tensor, *inputs: Tensor) -> Tensor:
        node, residual = self.node, inputs[1] if len(inputs) > 1 else None
        if region is None and inputs[0].stride(-1) == out.stride(-1) == 1 and out.shape[-1] > 1:
            return out.copy_(plain.affine(node, *inputs))  # the kernel's vectors are of channels
        pixels.affine(inputs[0], region, out, node.scaling, residual, node.slopes, node.activation)
        return out


def _laid_out_like(out: Tensor, region: Region, residual: Tensor) -> Tensor:
    if residual.stride() == out.stride():
        return residual
    copy = out.new_empty_strided(out.shape, out.stride())
    if region is None:
        return copy.copy_(residual)
    pixels.affine(residual, region, copy)
    return copy


class Dense(Step):
    node: Conv
    route, reason = "gather", "dense weight"

    @property
    def constants(self) -> tuple[Tensor | None, ...]:
        return self.node.weight, self.node.bias

    def __call__(self, region: Region, out: Tensor, *inputs: Tensor) -> Tensor:
        node = self.node
        residual = _laid_out_like(out, region, inputs[1]) if len(inputs) > 1 else None
        gather.conv(
            inputs[0], node.weight, node.bias, node.geometry, region, out, node.activation, residual
        )
        return out


class DenseOrTorch(Dense):
    """For the shapes and types at which PyTorch may win by more than fusion saves."""

    def __call__(self, region: Region, out: Tensor, *inputs: Tensor) -> Tensor:
        x, share = inputs[0], _share(region)
        problem = Problem(self.node.geometry, len(x), x.shape[1], out.shape[1], tuple(out.shape))
        if conv_costs.choose(problem, x, share, "auto", False) is not conv_costs.Route.TORCH:
            self.route, self.reason = Dense.route, Dense.reason
            return super().__call__(region, out, *inputs)
        self.route, self.reason = "torch", "faster for narrow groups or this dtype"
        pixels.affine(plain.conv(self.node, *inputs), region, out)
        return out


class Depthwise(Step):
    node: Conv
    route, reason = "depthwise", "one input channel in each group"

    @property
    def constants(self) -> tuple[Tensor | None, ...]:
        return self.node.weight, self.node.bias

    def __call__(self, region: Region, out: Tensor, *inputs: Tensor) -> Tensor:
        node, x, geometry = self.node, inputs[0], self.node.geometry
        if geometry.padding_mode != "zeros":
            x, geometry = pad(x, geometry), geometry.padded()
        depthwise.conv(x, node.weight, node.bias, geometry, region, out, node.activation)
        return out


class Pruned(Dense):
    """Where a region is scattered over most tiles, the gather kernel skips more, unless forced."""

    def __init__(self, node: Conv, weight: PrunedWeight, is_forced: bool) -> None:
        self.node, self._weight, self._is_forced = node, weight, is_forced
        self.route, self.reason = self._own = "pruned", f"{1 - weight.density:.0%} zeros"

    @property
    def constants(self) -> tuple[Tensor | None, ...]:
        return self._weight.values, self.node.bias

    def __call__(self, region: Region, out: Tensor, *inputs: Tensor) -> Tensor:
        node, x, geometry = self.node, inputs[0], self.node.geometry
        values, pattern = self._weight.values, self._weight.pattern
        if geometry.padding_mode != "zeros":
            x, geometry = pad(x, geometry), geometry.padded()
        may_choose = region is not None and not self._is_forced
        if may_choose and pruned.relative_cost(x, pattern, geometry, region) > _share(region):
            self.route, self.reason = Dense.route, "the region is too scattered for tiles"
            return super().__call__(region, out, *inputs)
        self.route, self.reason = self._own
        residual = _laid_out_like(out, region, inputs[1]) if len(inputs) > 1 else None
        pruned.conv(x, values, pattern, node.bias, geometry, region, out, node.activation, residual)
        return out


def step_of(node: Node, backend: str, has_regions: bool) -> Step:
    """`backend` is "torch" unless every tensor is on the CPU."""
    if isinstance(node, Hold):
        return Whole(node, lambda x: x, "hold", f"threshold {node.threshold:.3g}")
    if isinstance(node, Call):
        if isinstance(node, PerPixel) and has_regions and backend != "torch":
            return Gathered(node)
        if isinstance(node, Pool) and backend != "torch":
            return Whole(node, node.function, "pool", "always the whole map")
        reason = "global or unknown operation" if node.is_global else "no kernel of our own"
        return Whole(node, node.function, "torch", reason)
    if backend == "torch":
        function: Any = plain.conv if isinstance(node, Conv) else plain.affine
        return Whole(node, functools.partial(function, node), "torch", "backend or device")
    return _convolution(node, backend) if isinstance(node, Conv) else Pixels(node)


def _convolution(node: Conv, backend: str) -> Step:
    x, geometry = node.inputs[0], node.geometry
    solved = geometry if geometry.padding_mode == "zeros" else geometry.padded()
    if node.is_depthwise and depthwise.suits(solved, x.shape[1]):
        node.weight = node.weight.contiguous()
        return Depthwise(node)
    density = int(node.weight.count_nonzero()) / node.weight.numel()
    if 0 < density <= _MOST_PRUNED_DENSITY:
        weight = PrunedWeight.from_dense(node.weight)
        like = torch.empty((*x.shape[:2], *solved.input_shape), dtype=x.dtype, device="meta")
        if backend == "llvm" or pruned.relative_cost(like, weight.pattern, solved, None) < 1:
            return Pruned(node, weight, backend == "llvm")
    is_narrow = geometry.groups > 1 and node.output.shape[1] < _VECTOR_CHANNELS * geometry.groups
    if backend == "auto" and (is_narrow or node.weight.itemsize < 4):
        return DenseOrTorch(node)
    step = Dense(node)
    if density < 0.99:
        step.reason = f"{1 - density:.0%} zeros do not repay the pruned kernel"
    return step
