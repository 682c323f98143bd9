"""What a benchmark is: a workload, and the speed that it has to reach."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor

Outputs = tuple[Tensor, ...]
Call = Callable[[Any], Outputs]


class UnavailableError(Exception):
    """The workload needs something that this machine lacks, so its case is skipped."""


class Layout(str, Enum):
    CONTIGUOUS = "contiguous"
    CHANNELS_LAST = "channels-last"

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        """A tensor [N, C, *spatial] of any rank, stored in this layout."""
        if self is Layout.CONTIGUOUS:
            return torch.empty(shape)
        return torch.empty_permuted(shape, (0, *range(2, len(shape)), 1))


LAST = (Layout.CHANNELS_LAST,)


@dataclass(frozen=True)
class Work:
    """What any implementation has to do: arithmetic, and bytes read plus bytes written."""

    flops: int = 0
    traffic: int = 0

    def __add__(self, other: Work) -> Work:
        return Work(self.flops + other.flops, self.traffic + other.traffic)

    def with_gradients(self) -> Work:
        """Two more passes of arithmetic, which can share one more pass over the data."""
        return Work(3 * self.flops, 2 * self.traffic)


@dataclass(frozen=True)
class Trial:
    """A workload's calls on operands of one layout. Each takes what `Workload.draw` returned."""

    ours: Call
    peer: Call
    # What `ours` has to return next, where that is not the peer's result: a dense peer is timed
    # without the masking that makes the two comparable.
    expected: Call | None = None
    writes_in_place: bool = False
    # A right result at a lower precision than `expected`. Ours may be about as far off as it is.
    rounded: Call | None = None


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    """A description without tensors: cheap to list, and to send to another process."""

    layouts: tuple[Layout, ...] = tuple(Layout)

    @abstractmethod
    def prepare(self, layout: Layout) -> Trial:
        """Allocate the operands, and `place` them."""

    def draw(self, seed: int) -> Any:
        """The operand that changes from call to call, if any. Drawing it is not timed.

        Its tensors are on the CPU, as `work` takes them. A trial gets them through `place`.
        """
        return None

    @abstractmethod
    def work(self, drawn: Any) -> Work:
        """The work that one call needs."""

    @property
    @abstractmethod
    def memory_allowance(self) -> int:
        """The bytes that a call may use beyond its inputs and outputs."""

    @property
    def layer_count(self) -> int:
        """The layers in one call: first-call limits apply to each."""
        return 1

    @property
    def depth(self) -> int:
        """The layers through which a rounding error can grow."""
        return self.layer_count


@dataclass(frozen=True)
class Target:
    """A least ratio (the peer's time over ours), a least share of the limit, or both."""

    ratio: float | None = None
    share: float | None = None
    grace_seconds: float = 0.0  # what a call may take beyond the time that `ratio` allows

    def allowed_seconds(self, peer_seconds: float) -> float:
        return peer_seconds / self.ratio + self.grace_seconds if self.ratio else math.inf

    def is_met(self, ratio: float, share: float, our_seconds: float = math.inf) -> bool:
        least_ratio = (self.ratio or 0) * (1 - self.grace_seconds / our_seconds)
        return ratio >= least_ratio and share >= (self.share or 0)

    def __str__(self) -> str:
        if self.ratio and self.grace_seconds:
            return f"{1 / self.ratio:g} x peer + {self.grace_seconds * 1e6:g} µs"
        ratio = [] if self.ratio is None else [f"{self.ratio:g}"]
        share = [] if self.share is None else [f"{self.share:.0%} of limit"]
        return ", ".join(ratio + share)


@dataclass(frozen=True)
class Point:
    """A case's place in a sweep, whose times are plotted against `axis`."""

    axis: str
    curve: str
    value: float


@dataclass(frozen=True)
class Mean:
    """A target for the geometric mean of the ratios of a row's cases that share it."""

    label: str
    must: Target | None = None
    goal: Target | None = None


@dataclass(frozen=True)
class DotProduct:
    """A condition on the CPU: that it has an instruction for this type, or that it has none."""

    dtype: str
    is_present: bool = True


@dataclass(frozen=True)
class Case:
    row: str
    label: str
    workload: Workload
    must: Target | None = None
    goal: Target | None = None
    point: Point | None = None
    mean: Mean | None = None
    gpu_must: Target | None = None  # on an H100
    # Names a set of cases too many to list, of which a report gives a count and the worst.
    group: str | None = None
    judged_if: DotProduct | None = None  # on other CPUs the case is only reported

    def judged_with(self, dot_products: Collection[str]) -> Case:
        """With the targets that apply on a CPU with dot products for these types."""
        needed = self.judged_if
        if needed and (needed.dtype in dot_products) != needed.is_present:
            return replace(self, must=None, goal=None)
        return self

    @property
    def is_in_sweep(self) -> bool:
        return bool(self.point or self.group)

    @property
    def name(self) -> str:
        return f"{self.row} {self.label}"
