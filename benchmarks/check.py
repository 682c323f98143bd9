"""Refuse to time a wrong result."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Outputs, Trial
from benchmarks.devices import current

# Of an element, or of a typical one. Rounding to bfloat16 moves a value by up to 0.4%, and
# PyTorch rounds some partial sums too.
BFLOAT16_TOLERANCE = 0.03


class WrongResultError(Exception):
    """Our result is not the peer's."""


def check_trial(trial: Trial, drawn: Any, depth: int = 1) -> None:
    """Run both sides once and compare them."""
    expected = (trial.expected or trial.peer)(drawn)
    check_outputs(trial.ours(drawn), expected, depth)


def check_outputs(
    actual: Outputs, expected: Outputs, depth: int = 1, tolerance: float | None = None
) -> None:
    """Compare every element. `tolerance` replaces the device's, and is meant as bfloat16's is."""
    if len(actual) != len(expected):
        raise WrongResultError(f"got {len(actual)} outputs, expected {len(expected)}")
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        _check_output(f"output {number}", ours.detach(), theirs.detach(), depth, tolerance)


def _check_output(
    name: str, actual: Tensor, expected: Tensor, depth: int, tolerance: float | None
) -> None:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise WrongResultError(
            f"{name} is {actual.dtype} {list(actual.shape)}, "
            f"expected {expected.dtype} {list(expected.shape)}"
        )
    if expected.dtype == torch.bfloat16:
        actual, expected, tolerance = actual.float(), expected.float(), BFLOAT16_TOLERANCE
    non_zeros = max(int(expected.count_nonzero()), 1)
    typical = float(torch.linalg.vector_norm(expected)) / math.sqrt(non_zeros)
    if tolerance:
        allowed = tolerance * expected.abs().clamp_(min=typical)
    else:
        allowed = current().allowed_error(expected, typical, depth)
    close = (actual - expected).abs_() <= allowed  # False at a NaN
    if not close.all():
        first = tuple(map(int, torch.unravel_index(close.byte().argmin(), close.shape)))
        raise WrongResultError(
            f"{name} differs in {int((~close).sum())} of {close.numel()} elements; "
            f"at {list(first)} it is {actual[first]:.6g}, expected {expected[first]:.6g}"
        )
