"""Frames [1, 3, H, W] for detectors: real, or with noise, a fade and a cut added."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_MEAN, _DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
# 0.02 of the pixel range, after `normalised`. The channels' deviations differ, but so little that
# in each this lies between 5 and 6 levels of 255, as 0.02 does.
THRESHOLD = 0.02 / float(_DEVIATION.mean())
_NOISE_LEVELS = 3
_LAST_BRIGHTNESS = 0.6


def normalised(frame: Tensor) -> Tensor:
    standardised: Tensor = (frame - _MEAN) / _DEVIATION
    return standardised.contiguous(memory_format=torch.channels_last)


def as_bgr(frame: Tensor) -> Tensor:
    return frame.flip(1).contiguous(memory_format=torch.channels_last)


def with_noise(frames: Iterable[Tensor]) -> Iterator[Tensor]:
    """Gaussian, and rounded to 8 bits as a camera's is."""
    generator = torch.Generator().manual_seed(0)
    for frame in frames:
        noise = _NOISE_LEVELS * torch.randn(frame.shape, generator=generator)
        yield (255 * frame + noise).round().clamp(0, 255) / 255


def with_fade_and_cut(frames: Iterable[Tensor], length: int) -> Iterator[Tensor]:
    """They darken steadily, and the second half is a mirror image."""
    for number, frame in enumerate(frames):
        brightness = 1 - (1 - _LAST_BRIGHTNESS) * number / length
        yield brightness * (frame.flip(-1) if number >= length // 2 else frame)
