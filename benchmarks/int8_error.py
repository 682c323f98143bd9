"""What int8 costs a trained ResNet-18: `python -m benchmarks.int8_error`.

The model is calibrated on frames from the first half of each video, and its logits on frames from
the second half are compared with its own in float32. The first run downloads timm's weights.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import skimconv as sc
from benchmarks.case import UnavailableError
from benchmarks.check import relative_error
from benchmarks.workloads import int8_files, runtimes
from benchmarks.workloads.clips import Video
from examples.pruned_resnet import pretrained

CLIPS = Video("video/indoor.mp4", 0, 1394), Video("video/dashcam.mp4", 0, 221)
SIZE = 224, 224
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
CALIBRATION_FRAMES = 16  # of each clip

Classifier = Callable[[Tensor], Tensor]


def frames(measured: int) -> tuple[list[Tensor], list[Tensor]]:
    """To calibrate on and to measure on, each spread evenly and normalised as for ImageNet."""
    samples, others = [], []
    for clip in CLIPS:
        half = clip.length // 2
        early = {index * half // CALIBRATION_FRAMES for index in range(CALIBRATION_FRAMES)}
        late = {half + index * half // measured for index in range(measured)}
        for index, frame in enumerate(clip.one_by_one(SIZE)):
            if index in early or index in late:
                chosen = samples if index in early else others
                chosen.append(((frame - MEAN) / DEVIATION).contiguous())
    return samples, others


def in_int8(model: nn.Module, samples: Sequence[Tensor]) -> Iterator[tuple[str, Classifier]]:
    exported, fed = int8_files.quantized_onnx(model, samples), torch.empty_like(samples[0])
    run = runtimes.in_onnx_runtime(exported, (fed,))

    def in_onnx_runtime(x: Tensor) -> Tensor:
        fed.copy_(x)
        return run()[0]

    yield "ONNX Runtime on its file", in_onnx_runtime
    yield "skimconv on that file", sc.optimize(int8_files.loaded(exported))
    yield "skimconv on sc.quantize", sc.optimize(sc.quantize(model, samples))


@torch.no_grad()
def errors(
    model: nn.Module, samples: Sequence[Tensor], others: Sequence[Tensor]
) -> Iterator[tuple[str, float, int]]:
    """For each way: the relative error of all logits, and the frames that keep their top class."""
    expected = torch.cat([model(x) for x in others])
    for name, classifier in in_int8(model, samples):
        found = torch.cat([classifier(x) for x in others])
        same = found.argmax(1) == expected.argmax(1)
        yield name, relative_error(found, expected), int(same.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=100, help="to measure in each clip")
    count = max(parser.parse_args().frames, 1)
    table = Table("int8 ResNet-18", "Relative error", "Same top class")
    try:
        samples, others = frames(count)
        for name, error, same in errors(pretrained().eval(), samples, others):
            table.add_row(name, f"{error:.2%}", f"{same} of {len(others)}")
    except (UnavailableError, ImportError) as error:
        parser.exit(1, f"{error}\n")
    Console().print(table)


if __name__ == "__main__":
    main()
