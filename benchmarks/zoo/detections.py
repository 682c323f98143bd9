"""Detections, and how many of them two results share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

# A detection that scores over the first needs a partner that scores over the second.
_SURE, _LIKELY = 0.9, 0.7
_OVERLAP = 0.7
_SURE_CELL, _LIKELY_CELL = 0.65, 0.6


class Detections(NamedTuple):
    boxes: Tensor  # [n, 4]: left, top, right, bottom
    scores: Tensor
    labels: Tensor

    @classmethod
    def of_detr(cls, logits: Tensor, boxes: Tensor) -> Detections:
        """Its last class means no object, and its boxes are centres and sizes."""
        scores, labels = logits[0].softmax(1)[:, :-1].max(1)
        centres, sizes = boxes[0].chunk(2, 1)
        return cls(torch.cat([centres - sizes / 2, centres + sizes / 2], 1), scores, labels)


@dataclass(frozen=True)
class Agreement:
    """Counts of sure detections."""

    heading: ClassVar[str] = "both ways %"
    axis: ClassVar[str] = "detections kept, both ways (%)"

    expected: int = 0
    kept: int = 0  # of those expected
    found: int = 0
    confirmed: int = 0  # of those found

    @classmethod
    def between(cls, actual: Detections, expected: Detections) -> Agreement:
        return cls(*_sure_and_matched(expected, actual), *_sure_and_matched(actual, expected))

    def __add__(self, other: Agreement) -> Agreement:
        return type(self)(*(count + vars(other)[name] for name, count in vars(self).items()))

    @property
    def share(self) -> float | None:
        """The lower of the two ways; None if neither side detected anything."""
        ways = (self.kept, self.expected), (self.confirmed, self.found)
        return min((matched / sure for matched, sure in ways if sure), default=None)

    def cells(self) -> dict[str, str | float | None]:
        return {
            "dense's kept": f"{self.kept} of {self.expected}",
            "ours confirmed": f"{self.confirmed} of {self.found}",
            self.heading: self.share and 100 * self.share,
        }


class CellAgreement(Agreement):
    """Counts of the sure cells of a grid. Only the share that is kept is judged."""

    heading, axis = "kept %", "cells kept (%)"

    @classmethod
    def of_fastestdet(cls, actual: Tensor, expected: Tensor) -> CellAgreement:
        """Its channels are objectness, four of the box, and the classes' shares."""
        ours, true = (each[:, 0] ** 0.6 * each[:, 5:].amax(1) ** 0.4 for each in (actual, expected))
        return cls(*_sure_and_likely(true, ours), *_sure_and_likely(ours, true))

    @property
    def share(self) -> float | None:
        return self.kept / self.expected if self.expected else None


def _sure_and_likely(scores: Tensor, others: Tensor) -> tuple[int, int]:
    is_sure = scores > _SURE_CELL
    return int(is_sure.sum()), int((is_sure & (others > _LIKELY_CELL)).sum())


def _sure_and_matched(these: Detections, others: Detections) -> tuple[int, int]:
    is_sure = these.scores > _SURE
    partners = (
        (others.scores > _LIKELY)
        & (these.labels[:, None] == others.labels)
        & (_intersection_over_union(these.boxes[:, None], others.boxes) > _OVERLAP)
    )
    return int(is_sure.sum()), int((is_sure & partners.any(1)).sum())


def _intersection_over_union(a: Tensor, b: Tensor) -> Tensor:
    shared = _area(a[..., :2].maximum(b[..., :2]), a[..., 2:].minimum(b[..., 2:]))
    return shared / (_area(*a.chunk(2, -1)) + _area(*b.chunk(2, -1)) - shared)


def _area(low: Tensor, high: Tensor) -> Tensor:
    return (high - low).clamp(min=0).prod(-1)
