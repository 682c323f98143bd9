"""The detectors of Z3: what each takes, how its results are compared, and its target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from benchmarks.zoo import footage
from benchmarks.zoo.detections import Agreement, CellAgreement, Detections
from benchmarks.zoo.networks import NETWORKS, Network


@dataclass(frozen=True)
class Detector:
    network: Network
    size: tuple[int, int]
    prepared: Callable[[Tensor], Tensor]  # from an RGB frame of 0 to 1
    threshold: float  # 0.02 of the pixel range, after that
    agreement: Callable[[Any, Any], Agreement]  # of a result with the one expected
    tolerances: tuple[float, ...]
    kept_share: float
    must: float
    goal: float


def _agreement_of_detr(*results: Any) -> Agreement:
    found = (Detections.of_detr(each["logits"], each["pred_boxes"]) for each in results)
    return Agreement.between(*found)


DETR = Detector(
    NETWORKS["detr"],
    (432, 768),
    footage.normalised,
    footage.THRESHOLD,
    _agreement_of_detr,
    tolerances=(0.0, 0.05, 0.1, 0.15, 0.2),
    kept_share=0.97,
    must=2.8,
    goal=6,
)
FASTESTDET = Detector(
    NETWORKS["fastestdet"],
    (352, 352),
    footage.as_bgr,
    0.02,
    CellAgreement.of_fastestdet,
    tolerances=(0.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3),
    kept_share=0.93,
    must=1.8,
    goal=4,
)
