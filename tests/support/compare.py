"""Elementwise comparisons with the reference. No summary score, which could hide a wrong border."""

import numpy as np
import torch

from support.reference import as_array


def assert_exact(actual, expected):
    """Equal in shape and in every element, NaN included."""
    np.testing.assert_array_equal(as_array(actual), as_array(expected), strict=True)


def is_evidence(expected):
    """Whether enough values are non-zero that a kernel which computes nothing would be caught."""
    values = as_array(expected)
    return values.size > 0 and np.count_nonzero(values) >= values.size / 4


def assert_within_rounding(actual, expected, magnitude, terms, roundings=1):
    """Each element is a sum of at most `terms` products whose absolute values add to `magnitude`.

    In any order of summation such a sum errs by at most `terms * u / (1 - terms * u) * magnitude`,
    where u is the unit roundoff of the accumulator; the float64 reference is allowed the same.
    Storing the result rounds once more. A route that stores partial sums has more `roundings`.
    """
    stored = torch.finfo(actual.dtype)
    unit = min(stored.eps, torch.finfo(torch.float32).eps) / 2 + np.finfo(np.float64).eps / 2
    bound = terms * unit / (1 - terms * unit) * magnitude
    bound += stored.eps / 2 * (np.abs(expected) + bound + (roundings - 1) * magnitude)
    bound += stored.eps * stored.tiny * (magnitude > 0)  # the step between subnormals
    assert actual.shape == expected.shape
    assert bound.sum() < np.abs(expected).sum() / 4, "the bound is too loose to show anything"
    error = np.abs(as_array(actual) - expected)
    wrong = np.argwhere(~(error <= bound))
    assert not len(wrong), (
        f"{len(wrong)} elements are out of bounds; at {wrong[0]} the error is "
        f"{error[tuple(wrong[0])]}, but at most {bound[tuple(wrong[0])]} is rounding"
    )


def assert_layout(tensor, channels_last):
    """Dense in that order of axes."""
    ordered = tensor.movedim(1, -1) if channels_last else tensor
    assert ordered.is_contiguous(), f"shape {list(tensor.shape)} has strides {tensor.stride()}"
