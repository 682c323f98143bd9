"""torchao's `quantized_decomposed` operators as our two, which give the same bits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.compiler.capture.aliasing import aten
from skimconv.compiler.capture.operators import by_name, name_of
from skimconv.core import private
from skimconv.ops.quantization import DEQUANTIZE, INTEGER_DTYPES, QUANTIZE

_OURS = {"quantize_per_tensor": QUANTIZE, "quantize_per_channel": QUANTIZE}
_OURS |= {"dequantize_per_tensor": DEQUANTIZE, "dequantize_per_channel": DEQUANTIZE}

Record = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def as_ours(
    target: Any, positional: Sequence[Any], named: dict[str, Any], record: Record
) -> Tensor | None:
    """The result, by calls of `record`; or None if the operator must stay as it is."""
    if target.namespace != "quantized_decomposed" or name_of(target) not in _OURS:
        return None
    ours, given = _OURS[name_of(target)], by_name(target, positional, named)
    x, dtype, bounds = given["input"], given["dtype"], (given["quant_min"], given["quant_max"])
    if dtype not in INTEGER_DTYPES or given.get("out_dtype") not in (None, torch.float32):
        return None
    if "scales" in given:
        scale, zero, shape = given["scales"], given["zero_points"], [*given["scales"].shape]
    else:
        scale, zero, shape = given["scale"], given["zero_point"], []
    limits = torch.iinfo(dtype)
    if isinstance(bounds[0], Tensor) or (
        type(zero) is int and not limits.min <= zero <= limits.max
    ):
        return None

    def operand(numbers: Any, dtype: torch.dtype) -> Any:
        """As nodes, so that the recordings of all sizes come to the very same constant."""
        if not isinstance(numbers, Tensor):
            kind = {"dtype": dtype, "device": x.device}
            return record(aten.full.default, (shape, numbers or 0), kind)
        if [*numbers.shape] != shape:
            numbers = record(aten.reshape.default, (numbers, shape), {})
        if (numbers.dtype, numbers.device) == (dtype, x.device):
            return numbers
        return record(private.to_copy, (numbers,), {"dtype": dtype, "device": x.device})

    operands = x, operand(scale, torch.float32), operand(zero, dtype), given.get("axis", 0)
    result: Tensor = record(ours, (*operands, *bounds, False) if ours is QUANTIZE else operands, {})
    return result
