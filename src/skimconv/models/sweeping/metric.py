"""The error of a result, where the user has no measure of their own."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skimconv.core import private

Metric = Callable[[Any, Any], float]

_ADVICE = "so it needs a metric: pass metric(result, reference) -> float, as metric= or --metric"


def relative_error(result: Any, reference: Any) -> float:
    """That of the worst tensor, so that large logits do not hide wrong boxes."""
    check_comparable(result, reference)
    return max(map(_error, _tensors(result), _tensors(reference)))


def check_comparable(result: Any, other: Any) -> None:
    ours, theirs = ([list(x.shape) for x in _tensors(each)] for each in (result, other))
    if ours != theirs:
        pairs = zip(ours, theirs, strict=False)
        sizes = next((f"{a} and {b}" for a, b in pairs if a != b), None)
        raise ValueError(
            f"the size of the model's result varies, as a detector's does "
            f"({sizes or f'{len(ours)} and {len(theirs)} tensors'}), {_ADVICE}"
        )


def _tensors(nested: Any) -> list[Tensor]:
    tensors = []
    for leaf in private.tree_leaves(nested):
        if isinstance(leaf, Tensor | int | float | np.ndarray | np.number):
            tensors.append(torch.as_tensor(leaf))
        elif not isinstance(leaf, str | None):
            raise TypeError(f"the model's result holds a {type(leaf).__name__}, {_ADVICE}")
    if not tensors:
        raise ValueError(f"the model's result holds no tensor, {_ADVICE}")
    return tensors


def _error(result: Tensor, reference: Tensor) -> float:
    """The norm of the difference over the reference's; for labels, the share that differ."""
    if not (reference.is_floating_point() or reference.is_complex()):
        return int((result != reference).count_nonzero()) / max(reference.numel(), 1)
    wide = torch.promote_types(reference.dtype, torch.float32)
    result, reference = result.to(wide), reference.to(wide)
    difference, size = _norm(result - reference), _norm(reference)
    if not math.isfinite(difference + size):
        # What both have alike, such as the -inf of a masked logit, is no error.
        is_alike = (result == reference) | (result.isnan() & reference.isnan())
        difference = _norm((result - reference).masked_fill(is_alike, 0))
        size = _norm(reference.masked_fill(~reference.isfinite(), 0))
    if not math.isfinite(difference):
        return math.inf
    return difference / size if size else float(difference > 0)


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x))
