"""Whether the error of a stream with a tolerance grows over a long clip."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

import skimconv as sc
from benchmarks.devices import current
from benchmarks.workloads.clips import Video
from benchmarks.zoo.detections import Agreement, Detections
from benchmarks.zoo.footage import THRESHOLD, normalised, with_fade_and_cut, with_noise
from benchmarks.zoo.measure import capture_warnings
from benchmarks.zoo.networks import NETWORKS, Network
from benchmarks.zoo.outcome import Line, Outcome
from benchmarks.zoo.streams import check_stream, relative_error, work_left

TOLERANCES = (0.1,)
_COMPARED_EVERY = 10


@dataclass(frozen=True)
class DriftCase:
    clip: Video
    frames_in_a_stretch: int  # a multiple of the frames between comparisons
    size: tuple[int, int] = 256, 448
    network: Network = NETWORKS["detr"]


WHOLE_CLIP = DriftCase(Video("video/indoor.mp4", 0, 1394), 100)
SHORT_CLIP = DriftCase(Video("video/indoor.mp4", 160, 120), 20)


@dataclass
class Stretch:
    tolerance: float
    first_frame: int
    last_frame: int
    has_cut: bool
    work_left: list[float] = field(default_factory=list)  # of each frame
    errors: list[float] = field(default_factory=list)  # of each that was compared
    agreement: Agreement = field(default_factory=Agreement)


@dataclass(frozen=True)
class DriftOutcome(Outcome):
    stretches: list[Stretch]

    def lines(self) -> Iterator[Line]:
        for each in self.stretches:
            cut = " (cut)" if each.has_cut else ""
            yield {
                "tolerance": f"{each.tolerance:g}",
                "frames": f"{each.first_frame} to {each.last_frame}{cut}",
                "work left %": 100 * statistics.mean(each.work_left),
                "mean error %": 100 * statistics.mean(each.errors) if each.errors else None,
                "largest error %": 100 * max(each.errors) if each.errors else None,
                **each.agreement.cells(),
            }


def measure_drift(case: DriftCase, tolerances: Sequence[float]) -> DriftOutcome:
    current().start_torch()
    model = case.network.build()
    with capture_warnings() as not_captured, torch.no_grad():
        stretches = [stretch for each in tolerances for stretch in _stretches(case, model, each)]
    return DriftOutcome(stretches, not_captured=not_captured())


def _stretches(case: DriftCase, model: torch.nn.Module, tolerance: float) -> list[Stretch]:
    stream, clip = sc.Stream(model, THRESHOLD, tolerance=tolerance), case.clip
    end, cut = clip.start + clip.length, clip.start + clip.length // 2
    stretches = []
    for first in range(clip.start, end, case.frames_in_a_stretch):
        last = min(first + case.frames_in_a_stretch, end) - 1
        stretches.append(Stretch(tolerance, first, last, first <= cut <= last))
    frames = with_noise(with_fade_and_cut(clip.one_by_one(case.size), clip.length))
    for number, frame in enumerate(map(normalised, frames)):
        if number == 0:
            check_stream(stream, model, [frame])
        actual, stretch = stream(frame), stretches[number // case.frames_in_a_stretch]
        stretch.work_left.append(work_left(stream))
        # Never the first frame, which is exact and would flatter the first stretch.
        if (number + 1) % _COMPARED_EVERY == 0:
            results = actual, model(frame)
            encoded = (each["encoder_last_hidden_state"] for each in results)
            detected = (Detections.of_detr(each["logits"], each["pred_boxes"]) for each in results)
            stretch.errors.append(relative_error(*encoded))
            stretch.agreement += Agreement.between(*detected)
    return stretches
