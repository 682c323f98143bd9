"""What must hold of any one tensor before its memory is read."""

import torch
from torch import Tensor

from skimconv.operands.layout import span


def check_strided(name: str, given: object) -> None:
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} is a {type(given).__name__}, but must be a torch.Tensor")
    if given.layout != torch.strided or given.is_nested:
        kind = "nested" if given.is_nested else given.layout
        raise TypeError(f"{name} is a {kind} tensor, but must be an ordinary strided one")


def check_storage(name: str, given: Tensor) -> None:
    """A storage can be shrunk or freed under its views, and reading them would crash."""
    if elements := span(given.shape, given.stride()):
        needed = (given.storage_offset() + elements) * given.itemsize
        held = given.untyped_storage().nbytes() if given.data_ptr() or given.is_meta else 0
        if held < needed:
            raise ValueError(f"{name} needs {needed} bytes, but its storage holds {held}")
