"""Z3: `Stream` on trained detectors, its speed against the detections that it keeps."""

from __future__ import annotations

import operator
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import skimconv as sc
from benchmarks.devices import current
from benchmarks.timing import Budget, time_call
from benchmarks.workloads.clips import Video
from benchmarks.workloads.runtimes import let_workers_sleep
from benchmarks.zoo.detections import Agreement
from benchmarks.zoo.detectors import DETR, FASTESTDET, Detector
from benchmarks.zoo.footage import with_noise
from benchmarks.zoo.measure import (
    Calls,
    Samples,
    capture_warnings,
    check_elements,
    checked_peers,
    fastest,
    race,
)
from benchmarks.zoo.outcome import Line, Outcome
from benchmarks.zoo.outputs import tensors_of
from benchmarks.zoo.peers import PEERS
from benchmarks.zoo.streams import check_stream, work_left
from benchmarks.zoo.targets import Target

OPTIMIZE = "optimize"
_CHECKED_FRAMES = 4
_FRAMES_IN_A_TURN = 10
_HEAT, _ONE_TURN = Budget(0, 2, 2), Budget(0, 1, 1)


@dataclass(frozen=True)
class VideoCase:
    clip: Video
    is_still: bool = False  # its first frame over and over, with noise; not timed
    has_target: bool = False
    detector: Detector = DETR

    def frames(self, length: int) -> list[Tensor]:
        clip = Video(self.clip.name, self.clip.start, 1 if self.is_still else length)
        real = list(clip.one_by_one(self.detector.size))
        frames = with_noise(real * length) if self.is_still else real
        return list(map(self.detector.prepared, frames))


_WALKING = Video("video/indoor.mp4", 160, 80)
VIDEO_CASES = {
    "indoor": VideoCase(_WALKING, has_target=True),
    "fastestdet": VideoCase(_WALKING, has_target=True, detector=FASTESTDET),
    "still": VideoCase(Video("video/indoor.mp4", 170, 24), is_still=True),
    "dashcam": VideoCase(Video("video/dashcam.mp4", 0, 80)),
}


@dataclass(frozen=True)
class Setting:
    """One tolerance, over every frame but the first."""

    tolerance: float
    work_left: float
    agreement: Agreement
    seconds: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class VideoOutcome(Outcome):
    settings: list[Setting]
    dense: Samples = field(default_factory=dict)  # empty where nothing was timed
    has_target: bool = False
    is_whole: bool = True
    title: str = DETR.network.title
    kept_share: float = DETR.kept_share
    must_and_goal: tuple[float, float] = DETR.must, DETR.goal

    def speed_up(self, setting: Setting, *sides: str) -> float:
        """Over the fastest of `sides`, which are by default the peers."""
        return fastest(self.dense, *(sides or PEERS)) / statistics.mean(setting.seconds)

    def lines(self) -> Iterator[Line]:
        for each in self.settings:
            line: Line = {"tolerance": f"{each.tolerance:g}", "work left %": 100 * each.work_left}
            line |= each.agreement.cells()
            if self.dense:
                line |= {
                    "mean ms": 1e3 * statistics.mean(each.seconds),
                    "best peer ms": 1e3 * fastest(self.dense, *PEERS),
                    "optimize ms": 1e3 * fastest(self.dense, OPTIMIZE),
                    "over best peer": self.speed_up(each),
                    "over optimize": self.speed_up(each, OPTIMIZE),
                }
            yield line

    def targets(self, case: str) -> Iterator[Target]:
        if not self.has_target:
            return
        kept = self.kept_share
        faithful = [each for each in self.settings if (each.agreement.share or 0) >= kept]
        best = max(faithful, key=self.speed_up, default=None)
        which = f"tolerance {best.tolerance:g}" if best else "no tolerance"
        name = f"{case} over the best peer, {which} keeping {kept:.0%}"
        speed_up = self.speed_up(best) if best else 0
        yield Target(name, speed_up, *self.must_and_goal, is_judged=self.is_whole)


def measure_video(case: VideoCase, tolerances: Sequence[float], length: int) -> VideoOutcome:
    current().start_torch()
    detector = case.detector
    frames, model = case.frames(length), detector.network.build()
    streams = {each: sc.Stream(model, detector.threshold, tolerance=each) for each in tolerances}
    with capture_warnings() as not_captured:
        for stream in streams.values():
            check_stream(stream, model, frames[:_CHECKED_FRAMES])
    with torch.no_grad():
        expected = [model(frame) for frame in frames[1:]]
    # A pass of its own, which also compiles every kernel that the timed one needs.
    settings = {
        stream: _followed(detector, stream, frames, expected) for stream in streams.values()
    }
    if case.is_still:
        return VideoOutcome([*settings.values()], not_captured=not_captured())
    dense, left_out = _dense_sides(model, frames[0], detector.network.onnx_file)
    return VideoOutcome(
        [*settings.values()],
        _take_turns(settings, dense, frames),
        case.has_target,
        is_whole=length == case.clip.length,
        title=detector.network.title,
        kept_share=detector.kept_share,
        must_and_goal=(detector.must, detector.goal),
        not_captured=not_captured(),
        left_out=left_out,
    )


def _followed(
    detector: Detector, stream: sc.Stream, frames: Sequence[Tensor], expected: Sequence[Any]
) -> Setting:
    stream(frames[0])
    agreements, work = [], []
    for frame, true in zip(frames[1:], expected, strict=True):
        agreements.append(detector.agreement(stream(frame), true))
        work.append(work_left(stream))
    return Setting(stream.tolerance, statistics.mean(work), reduce(operator.add, agreements))


def _dense_sides(
    model: nn.Module, frame: Tensor, original: Path | None
) -> tuple[Calls, dict[str, str]]:
    """Each in the way that wins a short heat, and the ways that were left out."""
    with torch.no_grad():
        expected = tensors_of(model(frame))
    calls, left_out = checked_peers(model, (frame.contiguous(),), expected, original=original)
    optimized = calls[OPTIMIZE, "channels-last"] = partial(sc.optimize(model), frame)
    check_elements(tensors_of(optimized()), expected)
    heat = race(calls, _HEAT)
    winners = [(side, min(ways, key=lambda way: min(ways[way]))) for side, ways in heat.items()]
    return {winner: calls[winner] for winner in winners}, left_out


def _take_turns(
    settings: Mapping[sc.Stream, Setting], dense: Calls, frames: Sequence[Tensor]
) -> Samples:
    """Fills in each setting's seconds, and returns the dense sides'."""
    for stream in settings:
        stream.reset()
        stream(frames[0])
    samples: Samples = {side: {way: []} for side, way in dense}
    for start in range(1, len(frames), _FRAMES_IN_A_TURN):
        for stream, setting in settings.items():
            let_workers_sleep()
            turn = frames[start : start + _FRAMES_IN_A_TURN]
            setting.seconds.extend(time_call(stream, frame) for frame in turn)
        timed = race(dense, _ONE_TURN)
        for side, way in dense:
            samples[side][way] += timed[side][way]
    return samples
