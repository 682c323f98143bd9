"""A 4-D pooling's forward and backward passes, against the same from two 2-D poolings."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import skimconv as sc
from benchmarks.case import Layout, Outputs, Trial, Work, Workload
from benchmarks.devices import place
from benchmarks.workloads.layer import FLOAT_BYTES, random
from benchmarks.workloads.training import with_gradients


@dataclass(frozen=True)
class Pooling4d(Workload):
    kind: Literal["max", "avg"]
    shape: tuple[int, ...]  # of at most 2^24 elements, so that float32 can tell all apart
    kernel: int
    stride: int
    padding: int = 0

    @property
    def output_shape(self) -> tuple[int, ...]:
        reach = 2 * self.padding - self.kernel
        return (*self.shape[:2], *((n + reach) // self.stride + 1 for n in self.shape[2:]))

    def prepare(self, layout: Layout) -> Trial:
        # No two inputs are equal: which of them got a tied maximum's gradient would be a choice.
        ranks = torch.randperm(math.prod(self.shape), generator=torch.Generator().manual_seed(0))
        x = place(layout.empty(self.shape).copy_(ranks.view(self.shape)))
        x.mul_(2**-24).requires_grad_()
        upstream = random(self.output_shape, layout, seed=3)
        window = {"kernel_size": self.kernel, "stride": self.stride, "padding": self.padding}
        pool2d = functools.partial(getattr(F, f"{self.kind}_pool2d"), **window)

        def ours(_: None) -> Outputs:
            return with_gradients(getattr(sc, f"{self.kind}_pool")(x, **window), [x], upstream)

        def peer(_: None) -> Outputs:
            return with_gradients(pool_twice(x, pool2d, layout), [x], upstream)

        return Trial(ours, peer)

    def work(self, drawn: None) -> Work:
        """Read the input and the upstream gradient; write the output and the input's gradient."""
        return Work(0, 2 * FLOAT_BYTES * (math.prod(self.shape) + math.prod(self.output_shape)))

    @property
    def memory_allowance(self) -> int:
        return FLOAT_BYTES * math.prod(self.shape)


def pool_twice(x: Tensor, pool2d: Callable[[Tensor], Tensor], layout: Layout) -> Tensor:
    """Pool the last two axes, then the first two. Every reshaping is a view in either layout."""
    batch, channels, first, second, *last = x.shape
    if layout is Layout.CONTIGUOUS:
        inner = pool2d(x.view(batch, -1, *last))
        planes = inner.view(batch * channels, first, second, -1)
        outer = pool2d(planes.movedim(-1, 1)).movedim(1, -1)
        return outer.view(batch, channels, *outer.shape[1:3], *inner.shape[2:])
    inner = pool2d(x.movedim(1, -1).view(-1, *last, channels).movedim(-1, 1))
    planes = inner.movedim(1, -1).view(batch, first, second, -1)
    outer = pool2d(planes.movedim(-1, 1)).movedim(1, -1)
    return outer.view(*outer.shape[:3], *inner.shape[2:], channels).movedim(-1, 1)
