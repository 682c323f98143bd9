"""The base classes of layers and networks, and how a layer with a window finds its output sites."""

from __future__ import annotations

from typing import ClassVar, TypeAlias

from torch import Tensor, nn

from skimconv.compat.minkowski.kernels import KernelGenerator
from skimconv.compat.minkowski.manager import CoordinateMapKey
from skimconv.compat.minkowski.rows import check_is, check_same_manager
from skimconv.compat.minkowski.tensors import SparseTensor, at_key, sites_of
from skimconv.core.private import eager
from skimconv.ops.coordinates import Coordinates

OutputSites: TypeAlias = SparseTensor | CoordinateMapKey | Tensor | None


class MinkowskiModuleBase(nn.Module):
    """Marks a layer that takes whole sparse tensors, rather than their features."""


class MinkowskiNetwork(nn.Module):
    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D


class WindowLayer(MinkowskiModuleBase):
    is_transpose: ClassVar[bool] = False

    def __init__(self, kernel_generator: KernelGenerator, expand_coordinates: bool = False) -> None:
        super().__init__()
        self.kernel_generator, self.expand_coordinates = kernel_generator, expand_coordinates
        self.dimension = kernel_generator.dimension

    @eager
    def forward(self, input: SparseTensor, coordinates: OutputSites = None) -> SparseTensor:  # noqa: A002
        """`coordinates` fixes the output's sites. As a plain tensor it has tensor stride 1."""
        check_is("input", input, SparseTensor)
        if self.dimension != input.D:
            raise ValueError(
                f"input has {input.D} spatial axes, but the layer's dimension is {self.dimension}"
            )
        key = self._output_key(input, coordinates)
        return at_key(self._compute(input.F, sites_of(input), sites_of(input, key)), input, key)

    def _compute(self, features: Tensor, source: Coordinates, target: Coordinates) -> Tensor:
        raise NotImplementedError

    def _output_key(self, x: SparseTensor, given: OutputSites) -> CoordinateMapKey:
        manager, key, kernel = x.coordinate_manager, x.coordinate_map_key, self.kernel_generator
        if 0 in key.tensor_stride:
            raise ValueError(
                f"input has tensor stride {x.tensor_stride}, as after a global pooling, but a "
                "window needs a positive one: make a new SparseTensor with tensor_stride="
            )
        if isinstance(given, SparseTensor):
            check_same_manager("coordinates", given, x)
            return given.coordinate_map_key
        if isinstance(given, Tensor):
            return manager.insert_and_map(given)[0]
        if given is not None:
            return given
        if self.is_transpose:
            return manager.transpose(key, kernel, self.expand_coordinates)
        if self.expand_coordinates:
            return manager.expand(key, kernel)
        return key if kernel.keeps_stride else manager.stride(key, kernel.kernel_stride)

    def extra_repr(self) -> str:
        return self.kernel_generator.summary()
