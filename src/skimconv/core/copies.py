"""Tells without waiting for a device that a tensor still equals one that never changes.

It goes by PyTorch's count of edits, which misses those through `.data` or a raw address. On the
host it knows nothing: comparing values waits for nobody there, and sees NumPy's edits too.
"""

import weakref

import torch
from torch import Tensor

from skimconv.core import private

_noted: "weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[weakref.ref[Tensor], object]]"
_noted = weakref.WeakKeyDictionary()


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def hides_edits(tensor: Tensor) -> bool:
    """Whether only a wait for its device could show them."""
    return not is_on_host(tensor) and tensor.is_inference()


def _state(tensor: Tensor) -> object:
    """None where it would say nothing."""
    if is_on_host(tensor) or tensor.is_inference() or not private.has_storage(tensor):
        return None
    layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
    return private.version_of(tensor), layout


def note_copy(copy: Tensor, original: Tensor) -> None:
    """They are equal now."""
    if (state := _state(copy)) is not None:
        _noted[copy.untyped_storage()] = weakref.ref(original), state


def noted_copy(original: Tensor) -> Tensor:
    if is_on_host(original):
        return original.clone()
    with torch.inference_mode(False):  # whose tensors count no edits
        copy = original.clone()
    note_copy(copy, original)
    return copy


def is_unedited_copy(copy: Tensor, original: Tensor) -> bool:
    """False means that only their values can tell."""
    if (state := _state(copy)) is None or not (noted := _noted.get(copy.untyped_storage())):
        return False
    return noted[0]() is original and noted[1] == state
