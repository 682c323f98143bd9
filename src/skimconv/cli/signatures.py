"""What a model's file says of its inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

_FRAME_AXES = 4
_COLOURS = 1, 3


class Input(NamedTuple):
    shape: tuple[int | None, ...] | None  # None for a dynamic axis, or for an unknown rank
    dtype: torch.dtype
    is_example: bool = False  # whether other sizes with as many axes will do

    @property
    def whole_shape(self) -> tuple[int, ...] | None:
        """None unless every size is known."""
        if self.shape is None or None in self.shape:
            return None
        return tuple(size or 0 for size in self.shape)

    @property
    def may_be_frame(self) -> bool:
        return self.shape is None or len(self.shape) == _FRAME_AXES

    @property
    def is_nhwc(self) -> bool:
        """Files do not name their axes, but only colours come in ones and threes."""
        if self.shape is None or len(self.shape) != _FRAME_AXES:
            return False
        return self.shape[3] in _COLOURS and self.shape[1] not in _COLOURS

    def takes(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        pairs = zip(self.shape, shape, strict=True)
        return self.is_example or all(own in (None, size) for own, size in pairs)

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        if self.shape is None:
            return f"{dtype} of any shape"
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{dtype} [{sizes}]{' or other sizes' if self.is_example else ''}"


Signature = tuple[Input, ...]
"""One way of calling a model."""


def takes(signature: Signature, shapes: Sequence[Sequence[int]]) -> bool:
    return len(signature) == len(shapes) and all(map(Input.takes, signature, shapes))


def describe(*signatures: Signature) -> str:
    return "; or ".join(" and ".join(map(str, each)) or "no input" for each in signatures)
