"""Pooling over windows and over whole samples, and the way back from the latter."""

# ruff: noqa: A002 - `input` is the name that callers know from MinkowskiEngine

from typing import ClassVar

import torch
from torch import Tensor

from skimconv.compat.minkowski.axes import Sizes
from skimconv.compat.minkowski.kernels import KernelGenerator, generator_for
from skimconv.compat.minkowski.layers import MinkowskiModuleBase, WindowLayer
from skimconv.compat.minkowski.rows import Rows, check_is
from skimconv.compat.minkowski.tensors import SparseTensor, at_key, sites_of
from skimconv.core.private import eager
from skimconv.operands.reduce import reduce_rows
from skimconv.ops.coordinates import Coordinates


class _Pooling(WindowLayer):
    _reduce: ClassVar[str]

    def __init__(
        self,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(generator_for(kernel_generator, kernel_size, stride, dilation, dimension))

    def _compute(self, features: Tensor, source: Coordinates, target: Coordinates) -> Tensor:
        return self.kernel_generator.pool(features, source, target, self._reduce)


class MinkowskiMaxPooling(_Pooling):
    _reduce = "max"


class MinkowskiAvgPooling(_Pooling):
    _reduce = "mean"


class MinkowskiSumPooling(_Pooling):
    _reduce = "sum"


class MinkowskiPoolingTranspose(WindowLayer):
    """Each site gets the sum of the coarse sites whose windows hold it."""

    is_transpose = True

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes,
        dilation: Sizes = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        kernel = generator_for(kernel_generator, kernel_size, stride, dilation, dimension)
        super().__init__(kernel, expand_coordinates)

    def _compute(self, features: Tensor, source: Coordinates, target: Coordinates) -> Tensor:
        return self.kernel_generator.unpool(features, source, target)


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """The mean of each sample, as a sparse tensor with one site for each, at tensor stride 0."""

    _reduce: ClassVar[str] = "mean"

    @eager
    def forward(self, input: Rows) -> SparseTensor:
        check_is("input", input)
        key = input.coordinate_manager.origin()
        samples = sites_of(input, key).coords[:, 0].contiguous()
        places = torch.searchsorted(samples, input.coordinates[:, 0].long())
        return at_key(reduce_rows(input.F, places, len(samples), self._reduce), input, key)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    pass


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    _reduce = "sum"


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    _reduce = "max"


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Gives each site of `input` its sample's row of a global pooling."""

    @eager
    def forward(self, input: SparseTensor, input_glob: SparseTensor) -> SparseTensor:
        check_is("input", input, SparseTensor)
        check_is("input_glob", input_glob, SparseTensor)
        sites, samples = sites_of(input), sites_of(input_glob).coords[:, 0]
        if len(distinct := samples.unique()) < len(samples):
            raise ValueError(
                f"input_glob has {len(samples)} rows in {len(distinct)} samples, but must have "
                "one in each"
            )
        count = max(sites.batch_size, input_glob.coordinate_manager.batch_size)
        rows = input_glob.F.new_zeros(count, input_glob.shape[1]).index_copy(
            0, samples, input_glob.F
        )
        spread = sites.tensor(input.F).broadcast(rows[: sites.batch_size]).features
        return input.with_features(self._combine(input.F, spread))

    def _combine(self, features: Tensor, spread: Tensor) -> Tensor:
        return spread


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    def _combine(self, features: Tensor, spread: Tensor) -> Tensor:
        return features + spread


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    def _combine(self, features: Tensor, spread: Tensor) -> Tensor:
        return features * spread


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    def _combine(self, features: Tensor, spread: Tensor) -> Tensor:
        return torch.cat([features, spread], 1)
