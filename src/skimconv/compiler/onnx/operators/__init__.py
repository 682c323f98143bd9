"""ONNX's operators in PyTorch. Each module enters its own in the table as it is imported."""

from skimconv.compiler.onnx.operators import (  # noqa: F401
    attention,
    convolution,
    detection,
    elementwise,
    indexing,
    norms,
    padding,
    pooling,
    quantized,
    reductions,
    resize,
    sequences,
    shapes,
)
from skimconv.compiler.onnx.operators.table import OPERATORS as OPERATORS
