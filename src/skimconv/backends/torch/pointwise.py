"""Work on each pixel by itself. Maps are [N, C, *spatial] of one shape and dtype, not empty."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from skimconv.backends.torch.region import chunks, read, write
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import Call, CallInputs, Pointwise, PointwiseInputs
from skimconv.core.region import Region

_CALLS_SECONDS, _ELEMENT_CYCLES = 35e-6, 6.0
_ROWS_SLOWNESS = 2.5  # gathering and scattering rows costs more than most functions
_MOST_GATHERED_SHARE = 0.25  # above it, gathering and scattering cost more than a whole pass
_LEAST_GATHERED_ELEMENTS = 1 << 16  # below it, so do their further calls


def finished(
    y: Tensor, residual: Tensor | None, activation: Activation, in_place: bool = True
) -> Tensor:
    if residual is not None:
        y, in_place = y.add_(residual) if in_place else y + residual, True
    if activation == IDENTITY:
        return y
    name, named = str(activation.kind), {}
    if name == "gelu_tanh":
        name, named = "gelu", {"approximate": "tanh"}
    name += "_" * in_place
    function = getattr(torch if hasattr(torch, name) else torch.ops.aten, name)
    result: Tensor = function(y, *activation.numbers, **named)
    return result


class Affine(Plan[Pointwise, PointwiseInputs, Tensor]):
    name, solves, route, reason = (
        "torch",
        Pointwise,
        "per-pixel",
        "no convolution before it can take it",
    )

    @staticmethod
    def estimate(problem: Pointwise, machine: Machine) -> Cost:
        whole = _CALLS_SECONDS + machine.seconds(_ELEMENT_CYCLES * problem.out.elements)
        return Cost(whole, 3 * whole, 0)

    def run(self, inputs: PointwiseInputs, out: Tensor | None, region: Region | None) -> Tensor:
        x, residual = inputs[:2]
        if out is None or region is None:
            y = self._mapped(inputs)
            return y if out is None else out.copy_(y)
        if (region.share or 0) > _MOST_GATHERED_SHARE or x.numel() < _LEAST_GATHERED_ELEMENTS:
            return torch.where(region.flags, self._mapped(inputs), out, out=out)
        for chunk in chunks(region, (len(x), *x.shape[2:]), 1, x.shape[1], x):
            added = None if residual is None else read(residual, chunk.place)
            rows = self._mapped(inputs._replace(x=read(x, chunk.place), residual=added))
            write(out, chunk.place, chunk.repeating(rows))
        return out

    def _mapped(self, inputs: PointwiseInputs) -> Tensor:
        """Of maps, or of rows [n, C]."""
        x, residual, scaling, slopes = inputs
        y = x
        if scaling is not None:
            scale, shift = (each.view(-1, *[1] * (x.ndim - 2)) for each in scaling)
            y = torch.addcmul(shift, x, scale)
        y = finished(y, residual, self.problem.activation, in_place=y is not x)
        return (y if slopes is None else F.prelu(y, slopes.to(y.dtype))).to(x.dtype)


class Whole(Plan[Call, CallInputs, Any]):
    """Nothing is known of a function's time, so it is the unit of its rivals' estimates."""

    name, solves, reason, skips = "torch", Call, "no kernel of our own", False

    @staticmethod
    def estimate(problem: Call, machine: Machine) -> Cost:
        return Cost.flat(1)

    def run(self, inputs: CallInputs, out: Tensor | None, region: Region | None) -> Any:
        result = inputs.function(*inputs.arguments)
        return result if out is None else out.copy_(result)


class OnRows(Plan[Call, CallInputs, Tensor]):
    """The function of the region's pixels alone. `out` is channels-last."""

    name, solves, reason = "torch_on_rows", Call, "per pixel, on the gathered region"

    @staticmethod
    def estimate(problem: Call, machine: Machine) -> Cost | None:
        return Cost(math.inf, 0, _ROWS_SLOWNESS) if problem.is_per_pixel else None

    def run(self, inputs: CallInputs, out: Tensor | None, region: Region | None) -> Tensor:
        assert out is not None
        assert region is not None
        self._fill(inputs, out, region)
        return out

    def _fill(self, inputs: CallInputs, out: Tensor, region: Region) -> None:
        rows = region.listed()
        picked = [x.movedim(1, -1).flatten(0, -2).index_select(0, rows) for x in inputs.arguments]
        result = _of_rows(inputs.function, picked, out)
        out.movedim(1, -1).view(-1, out.shape[1]).index_copy_(0, rows, result)


class OnChunks(OnRows):
    """The same in a few fixed shapes, for any device."""

    name = "torch_on_chunks"

    def _fill(self, inputs: CallInputs, out: Tensor, region: Region) -> None:
        channels = max(each.shape[1] for each in (out, *inputs.arguments))
        for chunk in chunks(region, (len(out), *out.shape[2:]), 1, channels, out):
            rows = _of_rows(inputs.function, [read(x, chunk.place) for x in inputs.arguments], out)
            write(out, chunk.place, chunk.repeating(rows))


def _of_rows(function: Callable[..., Tensor], rows: list[Tensor], out: Tensor) -> Tensor:
    return function(*(x.view(*x.shape, *[1] * (out.ndim - 2)) for x in rows)).flatten(1)
