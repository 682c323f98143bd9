"""Convolutions for PyTorch that skip work.

The names in `__all__` are the public interface. Every other name and module is private.
"""

from skimconv.core.collector import without_collections

with without_collections():
    from skimconv import nn
    from skimconv.backends import backend
    from skimconv.compiler.onnx import load_onnx
    from skimconv.models.convert import convert, dense_state_dict
    from skimconv.models.masked import Masked
    from skimconv.models.optimized import optimize
    from skimconv.models.profiling.measure import profile
    from skimconv.models.quantizing import quantize
    from skimconv.models.saving import load, save
    from skimconv.models.stream import Stream
    from skimconv.operands.pruned import PrunedWeight
    from skimconv.operands.sparse import SparseTensor
    from skimconv.ops.blocks import Blocks
    from skimconv.ops.conv import conv, conv_transpose
    from skimconv.ops.coordinates import Coordinates, conv_between, interpolate, pool_between, splat
    from skimconv.ops.pool import (
        adaptive_avg_pool,
        adaptive_max_pool,
        avg_pool,
        global_pool,
        max_pool,
    )
    from skimconv.ops.voxelize import voxelize

__version__ = "0.1.0"

__all__ = [
    "Blocks",
    "Coordinates",
    "Masked",
    "PrunedWeight",
    "SparseTensor",
    "Stream",
    "__version__",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "backend",
    "conv",
    "conv_between",
    "conv_transpose",
    "convert",
    "dense_state_dict",
    "global_pool",
    "interpolate",
    "load",
    "load_onnx",
    "max_pool",
    "nn",
    "optimize",
    "pool_between",
    "profile",
    "quantize",
    "save",
    "splat",
    "voxelize",
]
