"""The backward half of a training step."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from benchmarks.case import Outputs


def with_gradients(output: Tensor, operands: Iterable[Tensor | None], upstream: Tensor) -> Outputs:
    """`output`, and the gradient of each operand that is present."""
    present = [operand for operand in operands if operand is not None]
    return (output, *torch.autograd.grad(output, present, upstream))
