"""What the cases of `Stream` share: checking one, and reading its work and its error."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import skimconv as sc
from benchmarks.workloads.clips import held_frames
from benchmarks.zoo.measure import Check, check_elements
from benchmarks.zoo.outputs import tensors_of


def check_stream(
    stream: sc.Stream, model: nn.Module, frames: Sequence[Tensor], check: Check = check_elements
) -> None:
    """Against the model on the held frame. With a tolerance, only the first result is exact."""
    frames = frames[:1] if stream.tolerance else frames
    stream.reset()
    results = [stream(frame) for frame in frames]
    stream.reset()
    held, _ = deque(held_frames(frames, stream.threshold), maxlen=1)[0]
    with torch.no_grad():
        check(tensors_of(results[-1]), tensors_of(model(held)))


def work_left(stream: sc.Stream) -> float:
    """The share of its 2-D convolutions' multiply-adds that the latest call had to compute."""
    layers = [each for each in stream._recomputed() if each.flags.ndim == 4]
    if not layers:
        return 1.0  # nothing was captured, so the model ran in full
    computed = sum(each.multiply_adds * float(each.flags.float().mean()) for each in layers)
    return computed / sum(each.multiply_adds for each in layers)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Of root mean squares."""
    return float((actual - expected).norm() / expected.norm())
