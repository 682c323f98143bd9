"""A 1 x 1 convolution as a product of rows with a packed matrix, for kernels to build on.

The outputs go in panels of whole vectors, as even as can be, so the later ones may be a vector
narrower. A panel is a row of biases, and then a row of weights for each input channel.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from skimconv.backends.llvm.tiles import Accumulators
from skimconv.backends.llvm.tiling import ceil_div, cycles_per_step
from skimconv.core.activation import Activation
from skimconv.core.layout import TensorSpec
from skimconv.core.machine import Machine, Tile
from skimconv.core.memory import wide_dtype
from skimconv.core.problem import Conv, ConvInputs
from skimconv.jit.builder import Builder
from skimconv.jit.kernel import CACHE_LINE
from skimconv.jit.memory import Pointer
from skimconv.jit.types import I64, Type
from skimconv.jit.values import Value, maximum, minimum

_TILE_CYCLES = 1.5  # for each accumulator: to start it, and to store it
_STEP_CYCLES = 0.25  # beside the multiply-adds of an input channel


class Shape(NamedTuple):
    tile: Tile
    is_uneven: bool
    activation: Activation
    has_residual: bool


class Matrix(NamedTuple):
    shape: Shape
    lanes: int
    depth: int
    outputs: int
    panels: int

    @classmethod
    def of(cls, conv: Conv, machine: Machine, rows: int, tiles: Sequence[Tile] = ()) -> "Matrix":
        """For `rows` at a time. A tile may be shorter, where that divides them better."""
        lanes, outputs = machine.lanes(conv.x.dtype), conv.out.shape[1]
        depth, vectors, found = conv.weight.elements // outputs, ceil_div(outputs, lanes), []
        for most, wide in tiles or machine.tiles_for(conv.x.dtype):
            panels = ceil_div(vectors, wide)
            for height in (most, most - 1, *(n for n in (4, 1) if rows <= n < most)):
                tile = Tile(height, ceil_div(vectors, panels))
                shape = Shape(tile, vectors % panels > 0, conv.activation, conv.has_residual)
                found.append(cls(shape, lanes, depth, outputs, panels))
        return min(found, key=lambda each: each.cycles(rows))

    @property
    def vectors(self) -> int:
        return ceil_div(self.outputs, self.lanes)

    @property
    def wide_panels(self) -> int:
        return self.vectors - self.panels * (self.shape.tile.vectors - 1)

    @property
    def elements(self) -> int:
        return self.vectors * self.lanes * (1 + self.depth)

    def cycles(self, rows: int) -> float:
        tile, wide = self.shape.tile, self.wide_panels
        narrow = tile._replace(vectors=tile.vectors - 1)
        step = wide * cycles_per_step(tile) + (self.panels - wide) * cycles_per_step(narrow)
        ends = _TILE_CYCLES * tile.rows * self.vectors
        return ceil_div(rows, tile.rows) * (self.depth * (step + _STEP_CYCLES * self.panels) + ends)

    def arguments(self, name: str) -> dict[str, Any]:
        """Of a `Product`, but for its weights."""
        sizes = {"depth": self.depth, "outputs": self.outputs, "panels": self.panels}
        return {f"{name}_{key}": n for key, n in (sizes | {"wide": self.wide_panels}).items()}

    def packed(self, inputs: ConvInputs) -> Tensor:
        """The depth is in the weight's own order."""
        kept, key = inputs.packed, ("matrix", self.lanes, self.panels)
        assert kept is not None
        if key not in kept:
            weight, bias, width = inputs.weight.flatten(1), inputs.bias, self.shape.tile.vectors
            packed = weight.new_empty(self.elements, dtype=wide_dtype(weight))
            bias = weight.new_zeros(self.outputs) if bias is None else bias
            if missing := -self.outputs % self.lanes:
                weight, bias = F.pad(weight, (0, 0, 0, missing)), F.pad(bias, (0, missing))
            edge = self.wide_panels * width * self.lanes
            for own, vectors in (slice(0, edge), width), (slice(edge, None), max(width - 1, 1)):
                panels = packed.view(-1, 1 + self.depth)[own]
                panels = panels.view(-1, 1 + self.depth, columns := vectors * self.lanes)
                panels[:, 0] = bias[own].view(-1, columns)
                panels[:, 1:] = weight[own].reshape(-1, columns, self.depth).mT
            kept[key] = packed  # only now, or an interrupt would leave it half filled
        return kept[key]


def is_pointwise(conv: Conv) -> bool:
    """With dense weights that never change."""
    geometry = conv.geometry
    return (
        (conv.nonzeros, geometry.groups, geometry.transposed) == (None, 1, False)
        and all((a.kernel, a.before, a.input) == (1, 0, a.output) for a in geometry.axes)
        and all(a.stride == 1 or a.output == 1 for a in geometry.axes)
        and conv.has_fixed_weights
    )


def row_stride(x: TensorSpec) -> int | None:
    """From each pixel to the next, if that is always the same and their channels are adjacent."""
    dims = [dim for dim in (*range(len(x.shape) - 1, 1, -1), 0) if x.shape[dim] > 1]
    step = expected = x.strides[dims[0]] if dims else x.shape[1]
    for dim in dims:
        if x.strides[dim] != expected:
            return None
        expected *= x.shape[dim]
    return None if x.is_planar else step


def wide_bytes(dtype: torch.dtype) -> int:
    return max(dtype.itemsize, 4)


class Product:
    def __init__(self, b: Builder, name: str, DTYPE: Type, SHAPE: Shape) -> None:
        self._b, self._dtype, self._shape, self._lanes = b, DTYPE, SHAPE, b.lanes(DTYPE)
        self._weights = b.pointer(name, DTYPE.widened)
        self.depth, self._outputs, self.panels, self._wide = (
            b.integer(f"{name}_{key}") for key in ("depth", "outputs", "panels", "wide")
        )

    def _first_output(self, panel: Value) -> Value:
        return (panel * self._shape.tile.vectors - maximum(panel - self._wide, 0)) * self._lanes

    def weights(self, panel: Value) -> Pointer:
        return self._weights + self._first_output(panel) * (self.depth + 1)

    def tile(
        self,
        panel: Value,
        multiply: Callable[[Accumulators, Pointer], None],
        targets: Sequence[Pointer],
        residuals: Sequence[Pointer] = (),
        fetches: bool = True,
    ) -> None:
        """`multiply` adds the products with a panel's weights. Of equal targets the first wins."""
        b, (rows, most), first = self._b, self._shape.tile, self._first_output(panel)
        targets, residuals = ([each + first for each in given] for given in (targets, residuals))
        packed, one = self.weights(panel), b.constant(I64, 1)

        def compute(vectors: int) -> None:
            width = vectors * self._lanes
            for at in range(0, width if fetches else 0, CACHE_LINE // targets[0].element.size):
                for each in targets:
                    each.prefetch(at, write=True)
                for each in residuals:
                    each.prefetch(at)
            sums = Accumulators(b, self._dtype, rows, vectors)
            multiply(sums, packed + width)
            sums.add(packed)  # last, or a large bias would round every partial sum
            columns = minimum(self._outputs - first, width)
            if residuals:
                sums.add_from(residuals, columns, one)
            sums.activate(self._shape.activation)
            sums.store_columns(targets, columns, one)

        with b.when(panel < self._wide):
            compute(most)
        if self._shape.is_uneven:
            with b.when(panel >= self._wide):
                compute(most - 1)
