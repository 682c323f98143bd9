"""Video for `sc.Stream`: frames [T, 3, H, W] from 0 to 1, channels-last as decoders give them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from benchmarks.case import Layout, UnavailableError
from benchmarks.workloads.layer import random
from benchmarks.workloads.masks import data_file


class Clip(Protocol):
    @property
    def length(self) -> int: ...

    def frames(self, size: tuple[int, ...]) -> Tensor: ...


@dataclass(frozen=True)
class Video:
    name: str
    start: int
    length: int

    def frames(self, size: tuple[int, ...]) -> Tensor:
        return torch.cat([frame.movedim(1, -1) for frame in self.one_by_one(size)]).movedim(-1, 1)

    def one_by_one(self, size: tuple[int, ...]) -> Iterator[Tensor]:
        """Each as a batch of one, decoded when it is asked for."""
        try:
            import av
        except ImportError as error:
            raise UnavailableError("needs av, from the bench extra") from error
        with av.open(str(data_file(self.name))) as container:
            chosen = itertools.islice(
                container.decode(video=0), self.start, self.start + self.length
            )
            for frame in chosen:
                pixels = frame.to_ndarray(format="rgb24", height=size[0], width=size[1])
                yield torch.from_numpy(pixels)[None].movedim(-1, 1) / 255


@dataclass(frozen=True)
class Noise:
    length: int

    def frames(self, size: tuple[int, ...]) -> Tensor:
        return random((self.length, 3, *size), Layout.CHANNELS_LAST, seed=0).abs_()


def back_and_forth(frames: Tensor) -> Iterator[Tensor]:
    """The frames without end and without a cut, each as a batch of one."""
    singles = frames.split(1)
    return itertools.cycle([*singles, *singles[-2:0:-1]])


def held_frames(frames: Iterable[Tensor], threshold: float) -> Iterator[tuple[Tensor, Tensor]]:
    """What a stream holds after each frame, and which pixels [1, 1, H, W] it replaced."""
    held = torch.tensor(torch.inf)
    for frame in frames:
        changed = ((frame - held).abs() > threshold).any(1, keepdim=True)
        held = torch.where(changed, frame, held)
        yield held, changed
