"""The size, axes and dtype in which a model gets a video's frames."""

import argparse
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from skimconv.cli.errors import CommandError
from skimconv.cli.normalisation import Normalisation
from skimconv.cli.signatures import Input
from skimconv.cli.user_model import UserModel

_BYTES_WHITE = 255.0


@dataclass(frozen=True)
class Feed:
    size: tuple[int, int]  # width and height
    normalise: Normalisation
    like: Tensor  # for the dtype and device
    is_nhwc: bool
    layout: torch.memory_format

    def __call__(self, pixels: Tensor) -> Tensor:
        x = self.normalise(pixels)
        x = (x if self.like.is_floating_point() else x.round()).to(self.like)
        if self.is_nhwc:
            return x.permute(0, 2, 3, 1).contiguous()
        return x.contiguous(memory_format=self.layout)


def feed_for(
    model: UserModel, args: argparse.Namespace, normalise: Normalisation, own_size: tuple[int, int]
) -> Feed:
    """As the flags say, or else as the model's file does, or else as the video is."""
    layout = torch.channels_last if args.channels_last else torch.contiguous_format
    size = args.size or own_size
    if not model.signatures:
        return Feed(size, normalise, model.typical_weight(), is_nhwc=False, layout=layout)
    taken = _frame_input(model, size)
    channels, height, width = _channels_and_size(taken)
    if channels not in (None, normalise.count):
        advice = {1: ": add --channels gray", 3: ": use --channels rgb or bgr"}.get(channels, "")
        raise CommandError(
            f"{model.what_it_takes()}, but {normalise.channels} frames have {normalise.count} "
            f"channel{'s' * (normalise.count > 1)}{advice}"
        )
    size = args.size or (width or size[0], height or size[1])
    if not taken.dtype.is_floating_point:
        normalise = _for_integers(model, taken.dtype, normalise)
    return Feed(size, normalise, torch.empty(0, dtype=taken.dtype), taken.is_nhwc, layout)


def _frame_input(model: UserModel, size: tuple[int, int]) -> Input:
    """Of several, one of this size, and for a batch of one."""
    found = [each[0] for each in model.signatures if len(each) == 1 and each[0].may_be_frame]
    if not found:
        raise CommandError(
            f"{model.what_it_takes()}, but must take one frame, as [1, C, H, W] or [1, H, W, C]"
        )

    def misfit(taken: Input) -> tuple[bool, bool]:
        is_batched = taken.shape is not None and taken.shape[0] != 1 and not taken.is_example
        return is_batched, _channels_and_size(taken)[1:] != size[::-1]

    return min(found, key=misfit)


def _channels_and_size(taken: Input) -> tuple[int | None, ...]:
    _, *sizes = taken.shape or (None,) * 4
    return (sizes[2], *sizes[:2]) if taken.is_nhwc else (*sizes,)


def _for_integers(model: UserModel, dtype: torch.dtype, normalise: Normalisation) -> Normalisation:
    """Whole numbers from 0 to 1 would show nothing, so these run to 255 by default."""
    if normalise.white == 1:
        normalise = replace(normalise, white=_BYTES_WHITE)
    ends = normalise(torch.tensor([[[0] * 3, [255] * 3]])).round()
    low, high = int(ends.min()), int(ends.max())
    if dtype == torch.bool or dtype.is_complex:
        raise CommandError(f"{model.what_it_takes()}, but must take floats or whole numbers")
    if low < (limits := torch.iinfo(dtype)).min or high > limits.max:
        raise CommandError(
            f"{model.what_it_takes()}, from {limits.min} to {limits.max}, but --white, --mean "
            f"and --std give {low} to {high}"
        )
    return normalise
