"""From a video's pixels to what a model takes."""

import argparse
from dataclasses import dataclass

import torch
from torch import Tensor

from skimconv.cli import arguments
from skimconv.cli.errors import CommandError

# Each channel as a mix of red, green and blue. Grey is the luma of BT.601, as in Pillow and OpenCV.
_MIXES: dict[str, list[list[float]]] = {
    "rgb": [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
    "bgr": [[0, 0, 1], [0, 1, 0], [1, 0, 0]],
    "gray": [[0.299, 0.587, 0.114]],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "normalisation", "The model gets (pixel - MEAN) / STD, for pixels from 0 to WHITE."
    )
    group.add_argument(
        "--channels", choices=_MIXES, default="rgb", help="their order (default: %(default)s)"
    )
    group.add_argument(
        "--white",
        type=arguments.positive,
        default=1.0,
        help="usually 1 or 255 (default: 1, or 255 for a model that takes integers)",
    )
    group.add_argument(
        "--mean",
        type=arguments.several(arguments.finite),
        default=[0.0],
        help="one number, or one for each channel, such as 0.485,0.456,0.406 (default: 0)",
    )
    group.add_argument(
        "--std",
        type=arguments.several(arguments.positive),
        default=[1.0],
        help="likewise (default: 1)",
    )


@dataclass(frozen=True)
class Normalisation:
    channels: str
    white: float
    mean: list[float]
    std: list[float]

    def __post_init__(self) -> None:
        for option, numbers in ("--mean", self.mean), ("--std", self.std):
            if len(numbers) not in (1, self.count):
                raise CommandError(
                    f"{option} has {len(numbers)} numbers, but must have one, or one for each "
                    f"channel of {self.channels}"
                )
        if max(self.mean) > self.white:
            raise CommandError(
                f"--mean has {max(self.mean):g}, but pixels run from 0 to {self.white:g}: "
                "add --white 255 if they should run to 255"
            )

    @property
    def count(self) -> int:
        """Of channels."""
        return len(_MIXES[self.channels])

    @property
    def pixel_range(self) -> float:
        """From black to white in the model's units, in the channel where that is least."""
        return self.white / max(self.std)

    def __call__(self, pixels: Tensor) -> Tensor:
        """From RGB bytes `[H, W, 3]` to floats `[1, C, H, W]`, channels-last."""
        mixed = pixels.float() @ torch.tensor(_MIXES[self.channels], dtype=torch.float32).T
        scaled = (mixed / (255 / self.white) - torch.tensor(self.mean)) / torch.tensor(self.std)
        return scaled[None].permute(0, 3, 1, 2)
