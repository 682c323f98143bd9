"""Z3: `Stream` on trained DETR, its speed against the detections that it keeps."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

import skimconv as sc
from benchmarks.devices import current
from benchmarks.timing import Budget, time_call
from benchmarks.workloads.clips import Video
from benchmarks.workloads.runtimes import let_workers_sleep
from benchmarks.zoo.detections import Agreement, Detections
from benchmarks.zoo.footage import THRESHOLD, normalised, with_noise
from benchmarks.zoo.measure import (
    Calls,
    Samples,
    capture_warnings,
    check_elements,
    checked_peers,
    fastest,
    race,
)
from benchmarks.zoo.networks import NETWORKS, Network
from benchmarks.zoo.outcome import Line, Outcome
from benchmarks.zoo.outputs import tensors_of
from benchmarks.zoo.peers import PEERS
from benchmarks.zoo.streams import check_stream, work_left
from benchmarks.zoo.targets import Target

TOLERANCES = 0.0, 0.05, 0.1, 0.15, 0.2
KEPT_SHARE, MUST, GOAL = 0.97, 2.8, 6
OPTIMIZE = "optimize"
_CHECKED_FRAMES = 4
_FRAMES_IN_A_TURN = 10
_HEAT, _ONE_TURN = Budget(0, 2, 2), Budget(0, 1, 1)


@dataclass(frozen=True)
class VideoCase:
    clip: Video
    is_still: bool = False  # its first frame over and over, with noise; not timed
    has_target: bool = False
    size: tuple[int, int] = 432, 768
    network: Network = NETWORKS["detr"]

    def frames(self, length: int) -> list[Tensor]:
        clip = Video(self.clip.name, self.clip.start, 1 if self.is_still else length)
        real = list(clip.one_by_one(self.size))
        return list(map(normalised, with_noise(real * length) if self.is_still else real))


VIDEO_CASES = {
    "indoor": VideoCase(Video("video/indoor.mp4", 160, 80), has_target=True),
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
        faithful = [each for each in self.settings if (each.agreement.share or 0) >= KEPT_SHARE]
        best = max(faithful, key=self.speed_up, default=None)
        which = f"tolerance {best.tolerance:g}" if best else "no tolerance"
        name = f"{case} over the best peer, {which} keeping {KEPT_SHARE:.0%}"
        yield Target(name, self.speed_up(best) if best else 0, MUST, GOAL, is_judged=self.is_whole)


def measure_video(case: VideoCase, tolerances: Sequence[float], length: int) -> VideoOutcome:
    current().start_torch()
    frames, model = case.frames(length), case.network.build()
    streams = {each: sc.Stream(model, THRESHOLD, tolerance=each) for each in tolerances}
    with capture_warnings() as not_captured:
        for stream in streams.values():
            check_stream(stream, model, frames[:_CHECKED_FRAMES])
    with torch.no_grad():
        expected = [_detections(model, frame) for frame in frames[1:]]
    # A pass of its own, which also compiles every kernel that the timed one needs.
    settings = {stream: _followed(stream, frames, expected) for stream in streams.values()}
    if case.is_still:
        return VideoOutcome([*settings.values()], not_captured=not_captured())
    dense, left_out = _dense_sides(model, frames[0])
    return VideoOutcome(
        [*settings.values()],
        _take_turns(settings, dense, frames),
        case.has_target,
        is_whole=length == case.clip.length,
        not_captured=not_captured(),
        left_out=left_out,
    )


def _detections(detector: nn.Module, frame: Tensor) -> Detections:
    result = detector(frame)
    return Detections.of_detr(result["logits"], result["pred_boxes"])


def _followed(
    stream: sc.Stream, frames: Sequence[Tensor], expected: Sequence[Detections]
) -> Setting:
    stream(frames[0])
    agreement, work = Agreement(), []
    for frame, true in zip(frames[1:], expected, strict=True):
        agreement += Agreement.between(_detections(stream, frame), true)
        work.append(work_left(stream))
    return Setting(stream.tolerance, statistics.mean(work), agreement)


def _dense_sides(model: nn.Module, frame: Tensor) -> tuple[Calls, dict[str, str]]:
    """Each in the way that wins a short heat, and the ways that were left out."""
    with torch.no_grad():
        expected = tensors_of(model(frame))
    calls, left_out = checked_peers(model, (frame.contiguous(),), expected)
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
