"""Detect objects in a video with a trained DETR, recomputing only what moves.

Install the `examples` extra and run `python examples/detect_on_video.py clip.mp4 boxes.mp4`. The
first run downloads DETR (Carion et al., 2020) from the Hugging Face hub. A fixed camera gains most.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import av
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

import skimconv as sc

MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
THRESHOLD = 0.02 / 0.226  # 2% of the pixel range, in the units of the normalised frames
SHORTER_SIDE = 432
LOWEST_SCORE = 0.9


def normalised(frame: av.VideoFrame) -> Tensor:
    scale = min(1, SHORTER_SIDE / min(frame.width, frame.height))
    width, height = round(scale * frame.width), round(scale * frame.height)
    pixels = torch.from_numpy(frame.to_ndarray(format="rgb24", width=width, height=height))
    return ((pixels / 255 - MEAN) / DEVIATION).permute(2, 0, 1)[None]


def with_boxes(frame: av.VideoFrame, result: Any, names: Mapping[int, str]) -> av.VideoFrame:
    picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
    pen = ImageDraw.Draw(picture)
    scores, labels = result.logits[0].softmax(1)[:, :-1].max(1)  # the last class is "no object"
    boxes = result.pred_boxes[0] * torch.tensor(picture.size * 2)
    for number in (scores > LOWEST_SCORE).nonzero().flatten():
        x, y, width, height = boxes[number].tolist()
        left, top = x - width / 2, y - height / 2
        pen.rectangle((left, top, left + width, top + height), outline="lime", width=2)
        pen.text((left + 4, top + 3), f"{names[int(labels[number])]} {scores[number]:.0%}", "lime")
    return av.VideoFrame.from_image(picture)  # type: ignore[no-any-return, no-untyped-call]


def timed(model: nn.Module, x: Tensor, seconds: list[float]) -> Any:
    start = time.perf_counter()
    result = model(x)
    seconds.append(time.perf_counter() - start)
    return result


def annotate(
    model: nn.Module,
    names: Mapping[int, str],
    clip: Path,
    output: Path,
    tolerance: float,
    frames: int | None = None,
) -> None:
    stream = sc.Stream(model, THRESHOLD, tolerance=tolerance)
    dense = sc.optimize(model)  # only to compare times with
    seconds: dict[str, list[float]] = {"Stream": [], "optimize": []}
    with av.open(clip) as source, av.open(output, "w") as target:
        video = source.streams.video[0]
        encoder = target.add_stream("h264", video.average_rate)
        encoder.width, encoder.height = video.width // 2 * 2, video.height // 2 * 2  # H.264's rule
        for number, frame in enumerate(itertools.islice(source.decode(video), frames)):
            x = normalised(frame)
            result = timed(stream, x, seconds["Stream"])
            if number % 10 < 2:
                timed(dense, x, seconds["optimize"])
            target.mux(encoder.encode(with_boxes(frame, result, names)))
        target.mux(encoder.encode())
    for name, (_, *warm) in seconds.items():  # the first call compiles
        if warm:
            print(f"{name:8} {1e3 * statistics.mean(warm):7.1f} ms a frame")


if __name__ == "__main__":
    from transformers import DetrForObjectDetection

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path, help="the video to read")
    parser.add_argument("output", type=Path, help="the video to write, such as boxes.mp4")
    parser.add_argument("--tolerance", type=float, default=0.1, help="more is faster and rougher")
    parser.add_argument("--frames", type=int, help="stop after this many; all by default")
    options = parser.parse_args()
    if not options.clip.is_file():
        parser.error(f"there is no file {options.clip}")
    if options.output.resolve() == options.clip.resolve():
        parser.error("the output would overwrite the clip")
    detr: Any = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    annotate(
        detr, detr.config.id2label, options.clip, options.output, options.tolerance, options.frames
    )
