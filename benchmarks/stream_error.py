"""Speed against error of `sc.Stream` for trained models: `python -m benchmarks.stream_error`.

Errors are against the dense model on the true frames, in the first output (UltraFace's features,
P-Net's probabilities), as shares of its largest value. Layer thresholds are tuned on the frames
before those that are measured.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import skimconv as sc
from benchmarks.case import UnavailableError
from benchmarks.workloads.clips import Video
from benchmarks.workloads.detectors import DETECTORS, trained

CLIPS = {"indoor.mp4": (90, (432, 768)), "dashcam.mp4": (0, (540, 960))}  # first frame and size
TUNING_FRAMES = 10
# The threshold, and the error allowed to layer thresholds as a share of the largest output.
SETTINGS = (0, 0), (0.01, 0), (0.02, 0), (0.05, 0), (0.02, 0.05), (0.02, 0.2)


def _timed(model: Callable[[Tensor], Any], frame: Tensor) -> tuple[float, Tensor]:
    started = perf_counter()
    result = model(frame)
    return perf_counter() - started, result[0] if isinstance(result, tuple) else result


def rows(model: nn.Module, frames: Sequence[Tensor]) -> Iterator[list[str]]:
    samples, measured = frames[:TUNING_FRAMES], frames[TUNING_FRAMES:]
    largest = float(_timed(model, samples[-1])[1].abs().max())
    for threshold, allowed in SETTINGS:
        video = sc.Stream(model, threshold)
        if allowed:
            video.tune(samples, allowed * largest)
        for frame in frames:  # an algorithm is prepared when it is first chosen
            video(frame)
        video.reset()
        for frame in samples:
            video(frame)
        ours, dense, worst, typical = [], [], [], []
        for frame in measured:
            (our_time, result), (dense_time, expected) = _timed(video, frame), _timed(model, frame)
            error = (result - expected).abs() / largest
            ours.append(our_time)
            dense.append(dense_time)
            worst.append(float(error.max()))
            typical.append(float(error.mean()))
        yield [
            f"{threshold:g}",
            f"{allowed:.0%}" if allowed else "none",
            f"{1e3 * statistics.mean(ours):.1f}",
            f"{sum(dense) / sum(ours):.1f}",
            f"{statistics.mean(typical):.3%}",
            f"{max(worst):.3%}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=40, help="to measure in each clip")
    count = max(parser.parse_args().frames, 1)
    headings = "Threshold", "Layer budget", "Mean ms", "Speed-up", "Mean error", "Max error"
    try:
        for name, (start, size) in CLIPS.items():
            frames = Video(f"video/{name}", start, TUNING_FRAMES + count).frames(size).split(1)
            for kind in DETECTORS:
                table = Table(*headings, title=f"{kind.__name__} on {name}, beside eager PyTorch")
                for row in rows(trained(kind).to(memory_format=torch.channels_last), frames):
                    table.add_row(*row)
                Console().print(table)
    except UnavailableError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
