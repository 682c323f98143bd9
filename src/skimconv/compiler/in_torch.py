"""Convolutions that a model leaves to PyTorch.

Its algorithms mix in inputs from beyond a window: Winograd's and the FFT by design, and some 16-bit
kernels by multiplying a neighbour with zero. So it is shown no value that must not spread.
"""

import math

import torch
from torch import Tensor

from skimconv.backends.engines import Engine
from skimconv.compiler import plain
from skimconv.compiler.graph import Conv
from skimconv.compiler.regions import Crossing, Mode, Region, is_empty
from skimconv.compiler.steps import Dense, Step
from skimconv.core.memory import wide_dtype
from skimconv.core.problem import MOST_CONTRAST


class InTorch(Step):
    """PyTorch's dense convolution, of which the region is kept."""

    node: Conv
    route = "torch"

    def __init__(self, node: Conv, engine: Engine, reason: str) -> None:
        self.node, self._engine, self.reason = node, engine, reason

    def __call__(self, region: Region, out: Tensor, *inputs: Tensor) -> Tensor:
        self._engine.pixels.affine(plain.conv(self.node, *inputs), region, out)
        return out


class _OnNeededPixels(InTorch):
    """The others hold what earlier calls left, or the bytes of another buffer."""

    def __init__(self, node: Conv, engine: Engine, reason: str) -> None:
        super().__init__(node, engine, reason)
        self._needed = Crossing(node, engine, backward=True)

    def __call__(self, region: Region, out: Tensor, *inputs: Tensor) -> Tensor:
        x, *residual = inputs
        if (needed := self._needed(region)) is not None:
            x = torch.where(needed.flags, x, 0)
        return super().__call__(region, out, x, *residual)


class _AroundOutliers(InTorch):
    """Leaves their windows to the gather kernel, since a stream recomputes only those later."""

    def __init__(self, node: Conv, engine: Engine, reason: str) -> None:
        super().__init__(node, engine, reason)
        self._reached, self._gather = Crossing(node, engine, backward=False), Dense(node, engine)

    def __call__(self, region: Region, out: Tensor, *inputs: Tensor) -> Tensor:
        x, *residual = inputs
        flags = _outliers(x)
        if flags is None or is_empty(outliers := self._engine.rows.ActiveRows(flags)):
            return super().__call__(region, out, *inputs)
        super().__call__(region, out, torch.where(flags, 0, x), *residual)
        reached = self._reached(outliers)
        return out if is_empty(reached) else self._gather(reached, out, *inputs)


def _outliers(x: Tensor) -> Tensor | None:
    """The pixels that are not finite, or far above the geometric mean of those that are not 0."""
    if x.is_meta or (_sums_directly(x) and x.sum(dtype=wide_dtype(x)).isfinite()):
        return None
    bits = x.abs().amax(1, keepdim=True).to(wide_dtype(x)).log2()
    usual = bits.where(bits.isfinite(), torch.nan).nanmean().nan_to_num(0)
    return ~(bits <= usual + math.log2(MOST_CONTRAST))


def _sums_directly(x: Tensor) -> bool:
    """As oneDNN does. Without it PyTorch may take NNPACK, which has Winograd's algorithm."""
    return x.is_cpu and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def in_torch(node: Conv, engine: Engine, mode: Mode, reason: str) -> Step:
    kinds = {Mode.WHOLE: InTorch, Mode.MASKED: _OnNeededPixels, Mode.STREAM: _AroundOutliers}
    return kinds[mode](node, engine, reason)
