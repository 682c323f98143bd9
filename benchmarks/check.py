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
# By the order of a norm, how many times a right result's error is allowed. In the first norm,
# runtimes reach 0.9 to 1 on int8 ResNet-50, and a tap missing from one layer gives 1.2 to 7.
ROUNDING_FACTORS = {"root mean square": (2, 1.2), "largest": (math.inf, 2.0)}


class WrongResultError(Exception):
    """Our result is not the peer's."""


def check_trial(trial: Trial, drawn: Any, depth: int = 1) -> None:
    """Run both sides once and compare them."""
    expected = (trial.expected or trial.peer)(drawn)
    if trial.rounded:
        check_rounding(trial.ours(drawn), expected, trial.rounded(drawn))
    else:
        check_outputs(trial.ours(drawn), expected, depth)


def check_rounding(actual: Outputs, exact: Outputs, rounded: Outputs) -> None:
    """`actual` must be about as near to `exact` as `rounded` is.

    In a deep network one flipped rounding flips others, so two right results differ everywhere.
    """
    _check_kinds(actual, rounded)
    for number, (ours, truth, theirs) in enumerate(zip(actual, exact, rounded, strict=True)):
        for name, (order, factor) in ROUNDING_FACTORS.items():
            error, usual = (relative_error(each, truth, order) for each in (ours, theirs))
            if not error <= factor * usual:  # also at a NaN
                raise WrongResultError(
                    f"output {number} has a {name} error of {error:.3%}, "
                    f"over {factor:g} times the {usual:.3%} that rounding explains"
                )


def relative_error(actual: Tensor, exact: Tensor, order: float = 2) -> float:
    norm = torch.linalg.vector_norm
    return float(norm(actual.detach().float() - exact, order) / norm(exact, order))


def check_outputs(
    actual: Outputs, expected: Outputs, depth: int = 1, tolerance: float | None = None
) -> None:
    """Compare every element. `tolerance` replaces the device's, and is meant as bfloat16's is."""
    _check_kinds(actual, expected)
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        _check_output(f"output {number}", ours.detach(), theirs.detach(), depth, tolerance)


def _check_kinds(actual: Outputs, expected: Outputs) -> None:
    if len(actual) != len(expected):
        raise WrongResultError(f"got {len(actual)} outputs, expected {len(expected)}")
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise WrongResultError(
                f"output {number} is {ours.dtype} {list(ours.shape)}, "
                f"expected {theirs.dtype} {list(theirs.shape)}"
            )


def _check_output(
    name: str, actual: Tensor, expected: Tensor, depth: int, tolerance: float | None
) -> None:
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
