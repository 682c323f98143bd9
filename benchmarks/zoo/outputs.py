"""A network's outputs as plain tensors, and whether two sets of detections are the same."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.case import Outputs
from benchmarks.check import WrongResultError

# Rounding may move a score past the last that is kept, or an overlap past the suppression's limit.
_MATCHED_SHARE = 0.98
_PIXELS, _OF_SCORE = 0.05, 1e-3


def tensors_of(result: Any) -> Outputs:
    return tuple(leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))


def check_detections(actual: Outputs, expected: Outputs) -> None:
    """Boxes, scores and labels, in any order, since rounding swaps scores that nearly tie."""
    (boxes, scores, labels), (true_boxes, true_scores, true_labels) = actual, expected
    same = (
        ((boxes[:, None] - true_boxes).abs() <= _PIXELS).all(2)
        & torch.isclose(scores[:, None], true_scores, rtol=_OF_SCORE)
        & (labels[:, None] == true_labels)
    )
    matched = min(int(same.any(0).sum()), int(same.any(1).sum()))
    if matched < _MATCHED_SHARE * max(same.shape):
        raise WrongResultError(
            f"{matched} of {len(boxes)} detections are among the {len(true_boxes)} expected"
        )
