"""Numbers as 8-bit integers. Inside a model, activations are unsigned and weights are signed."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

MOST_PRODUCTS = (2**31 - 1) // (2 * 255 * 128)  # of one sum, which then stays within int32


class Steps(NamedTuple):
    """A byte `n`, from `low` to `high`, stands for `(n - zero) * scale`."""

    scale: float
    zero: int
    low: int = 0
    high: int = 255


class Requantization(NamedTuple):
    """The steps of a convolution's tensors. None is for float32."""

    x: Steps
    sums: Steps | None = None  # to which they are rounded before a residual is added
    residual: Steps | None = None
    out: Steps | None = None


@dataclass(frozen=True, eq=False)
class IntegerWeight:
    integers: Tensor  # int8
    scales: Tensor  # float32, along `axis`
    axis: int  # of the outputs

    dtype = torch.float32

    @property
    def shape(self) -> torch.Size:
        return self.integers.shape

    @property
    def ndim(self) -> int:
        return self.integers.ndim

    def to_dense(self) -> Tensor:
        return self.integers * self.scales.view(-1, *[1] * (self.integers.ndim - 1 - self.axis))
