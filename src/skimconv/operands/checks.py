"""What must hold of any one tensor before its memory is read."""

import numpy as np
import torch
from torch import Tensor

from skimconv.operands.layout import span

_FROM_SPARSE = ": use its to_dense(), SparseTensor.from_sparse or PrunedWeight.from_sparse"


def check_strided(name: str, given: object) -> None:
    if not isinstance(given, Tensor):
        advice = ": use torch.from_numpy" if isinstance(given, np.ndarray) else ""
        raise TypeError(f"{name} is a {type(given).__name__}, but must be a torch.Tensor{advice}")
    if given.layout != torch.strided or given.is_nested:
        kind = "nested" if given.is_nested else given.layout
        advice = "" if given.is_nested else _FROM_SPARSE
        raise TypeError(f"{name} is a {kind} tensor, but must be an ordinary strided one{advice}")


def check_storage(name: str, given: Tensor) -> None:
    """A storage can be shrunk or freed under its views, and reading them would crash."""
    if elements := span(given.shape, given.stride()):
        needed = (given.storage_offset() + elements) * given.itemsize
        held = given.untyped_storage().nbytes() if given.data_ptr() or given.is_meta else 0
        if held < needed:
            raise ValueError(f"{name} needs {needed} bytes, but its storage holds {held}")
