"""What flows between nodes. Shapes and small constants stay on the host, as NumPy arrays.

A capture or an export cannot see those, so they may be read freely.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

Array: TypeAlias = np.ndarray[Any, Any]
Operand: TypeAlias = Tensor | Array

# By the numbers of `TensorProto.DataType`. PyTorch has little arithmetic for the others.
DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    11: torch.float64,
    16: torch.bfloat16,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


class Place(NamedTuple):
    """Where `Module.to` has taken a model."""

    device: torch.device
    floats: Mapping[torch.dtype, torch.dtype]  # what each of the file's has become

    def dtype(self, code: int) -> torch.dtype:
        return self.floats.get(DTYPES[code], DTYPES[code])

    def tensor(self, value: Any) -> Any:
        """Of an operand, or of each in a sequence."""
        if isinstance(value, list):
            return [*map(self.tensor, value)]
        if not isinstance(value, np.ndarray):
            return value
        x = torch.from_numpy(value.copy())  # whoever gets it may write to it
        dtype = self.floats.get(x.dtype, x.dtype)
        return x if (x.dtype, x.device) == (dtype, self.device) else x.to(self.device, dtype)


HOST = Place(torch.device("cpu"), {})


def is_on_host(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(is_on_host, value))
    return not isinstance(value, Tensor)


def to_host(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(map(to_host, value))
    has_array = isinstance(value, Tensor) and value.dtype != torch.bfloat16
    return value.numpy() if has_array else value


def number(value: Any) -> Any:
    """Of an attribute, or of an operand with one element."""
    return value.item() if isinstance(value, (Tensor, np.ndarray)) else value
