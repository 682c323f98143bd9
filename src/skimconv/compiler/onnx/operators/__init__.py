"""ONNX's operators in PyTorch. Each module enters its own in the table as it is imported."""

from skimconv.compiler.onnx.operators import (  # noqa: F401
    convolution,
    elementwise,
    indexing,
    norms,
    pooling,
    reductions,
    resize,
    shapes,
)
from skimconv.compiler.onnx.operators.table import OPERATORS as OPERATORS
