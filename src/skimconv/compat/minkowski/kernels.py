"""`KernelGenerator`: where a layer's taps lie, and the native calls that follow them."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from skimconv.compat.minkowski.axes import Sizes, sizes
from skimconv.compat.minkowski.options import RegionType, member_of
from skimconv.operands.reduce import reduce_rows
from skimconv.ops.arguments import check_rank, integer
from skimconv.ops.coordinates import Coordinates, conv_between, pool_between


class KernelGenerator:
    """A box of taps, or a cross. Whether it is transposed or expands is up to the layer."""

    def __init__(
        self,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        is_transpose: bool = False,
        region_type: int = RegionType.HYPER_CUBE,
        region_offsets: Tensor | None = None,
        expand_coordinates: bool = False,
        axis_types: object = None,
        dimension: int | None = -1,
    ) -> None:
        self.dimension = integer("dimension", dimension, 1)
        check_rank("dimension", self.dimension)
        self.kernel_size = sizes("kernel_size", kernel_size, self.dimension)
        self.kernel_stride = sizes("stride", stride, self.dimension)
        self.kernel_dilation = sizes("dilation", dilation, self.dimension)
        self.region_type = member_of(RegionType, "region_type", region_type)
        unsupported = {
            "region_type is CUSTOM": self.region_type is RegionType.CUSTOM,
            "region_offsets is given": region_offsets is not None and len(region_offsets) > 0,
            "axis_types is given": axis_types is not None,
        }
        for fact, holds in unsupported.items():
            if holds:
                raise ValueError(f"{fact}, but the region must be a cube or a cross")
        if self.region_type is RegionType.HYPER_CUBE:
            self.kernel_volume = math.prod(self.kernel_size)
        elif all(size % 2 for size in self.kernel_size):
            self.kernel_volume = 1 + sum(size - 1 for size in self.kernel_size)
        else:
            raise ValueError(f"kernel_size is {self.kernel_size}, but that of a cross must be odd")

    @property
    def keeps_stride(self) -> bool:
        return max(self.kernel_stride) == 1

    @property
    def is_tiling(self) -> bool:
        """A pooling then takes each site to its rounded-down parent, even with an odd kernel."""
        return self.kernel_size == self.kernel_stride

    def offsets(self, stride: tuple[int, ...]) -> Tensor:
        """`[K, D]` by tap number, between sites at `stride`. Both have their axes reversed."""
        if self.region_type is RegionType.HYPER_CUBE:
            starts = [-(size // 2) if size % 2 else 0 for size in self.kernel_size]
            axes = [range(at, at + size) for at, size in zip(starts, self.kernel_size, strict=True)]
            cells = torch.tensor(list(itertools.product(*reversed(axes))), device="cpu")
        else:
            cells = torch.zeros(self.kernel_volume, self.dimension, dtype=torch.int64, device="cpu")
            for axis, taps in enumerate(self._arms()):
                cells[taps, -1 - axis] = torch.arange(len(taps), device="cpu") - len(taps) // 2
        return cells * cells.new_tensor(self.kernel_dilation[::-1]) * cells.new_tensor(stride)

    def _arms(self) -> Iterator[list[int]]:
        """For each axis of a cross, the tap numbers from its low end to its high end."""
        first = 1
        for size in self.kernel_size:
            middle, stop = first + size // 2, first + size - 1
            yield [*range(middle, stop), 0, *range(first, middle)]
            first = stop

    def __repr__(self) -> str:
        return f"KernelGenerator({self.summary()})"

    def summary(self) -> str:
        cross = "" if self.region_type is RegionType.HYPER_CUBE else ", region_type=HYPER_CROSS"
        return (
            f"kernel_size={self.kernel_size}, stride={self.kernel_stride}, "
            f"dilation={self.kernel_dilation}{cross}"
        )

    def convolve(
        self,
        features: Tensor,
        source: Coordinates,
        target: Coordinates,
        weight: Tensor,
        bias: Tensor | None,
        groups: int,
        transposed: bool,
    ) -> Tensor:
        """`weight` is PyTorch's with the taps flattened."""

        def apply(taps: Tensor, shape: list[int], bias: Tensor | None) -> Tensor:
            return conv_between(
                *(features, source, target, taps.unflatten(2, shape[::-1]), bias),
                dilation=self.kernel_dilation[::-1],
                groups=groups,
                transposed=transposed,
            )

        if self.region_type is RegionType.HYPER_CUBE:
            return apply(weight, self.kernel_size, bias)
        # One line for each axis, rather than a cube of zeros. The first has the centre and bias.
        padded, total = torch.nn.functional.pad(weight, (0, 1)), None
        for axis, taps in enumerate(self._arms()):
            shape = [len(taps) if each == axis else 1 for each in range(self.dimension)]
            if total is None:
                total = apply(weight[..., taps], shape, bias)
            elif len(taps) > 1:
                total = total + apply(padded[..., [tap or -1 for tap in taps]], shape, None)
        assert total is not None
        return total

    def pool(
        self, features: Tensor, source: Coordinates, target: Coordinates, reduce: str
    ) -> Tensor:
        operands = features, source, target, self.kernel_size[::-1], reduce
        if self.is_tiling:
            return pool_between(*operands, padding=0)
        if self.region_type is RegionType.HYPER_CUBE:
            return pool_between(*operands, dilation=self.kernel_dilation[::-1])
        inputs, outputs = torch.cat(list(self.pairs(source, target)), 1)
        return reduce_rows(features.index_select(0, inputs), outputs, len(target), reduce)

    def unpool(self, features: Tensor, source: Coordinates, target: Coordinates) -> Tensor:
        """The adjoint of a sum pooling."""
        channels = features.shape[1]
        if self.is_tiling:
            ones = features.new_ones(channels, 1, *self.kernel_size[::-1])
            operands = features, source, target, ones
            return conv_between(*operands, padding=0, groups=channels, transposed=True)
        ones = features.new_ones(channels, 1, self.kernel_volume)
        return self.convolve(features, source, target, ones, None, channels, transposed=True)

    def pairs(self, source: Coordinates, target: Coordinates) -> Iterator[Tensor]:
        """For each tap, `[2, pairs]`: rows of `source`, and the rows of `target` that read them."""
        coords = target.coords
        for offset in torch.nn.functional.pad(self.offsets(source.stride), (1, 0)):
            yield found_pairs(source.rows_of(coords + offset.to(coords.device)))


def found_pairs(rows: Tensor) -> Tensor:
    """`[2, pairs]`: each of `rows` that is not -1, and its place."""
    places = (rows >= 0).nonzero().flatten()
    return torch.stack([rows[places], places])


def generator_for(
    given: KernelGenerator | None,
    kernel_size: Sizes,
    stride: Sizes,
    dilation: Sizes,
    dimension: int | None,
) -> KernelGenerator:
    if given is None:
        return KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
    if not isinstance(given, KernelGenerator):
        raise TypeError(
            f"kernel_generator is a {type(given).__name__}, but must be a KernelGenerator"
        )
    if dimension not in (None, -1, given.dimension):
        raise ValueError(f"dimension is {dimension}, but kernel_generator has {given.dimension}")
    return given
