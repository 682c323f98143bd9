"""The operations between a model's convolutions in PyTorch: whole, or on a region's pixels."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from skimconv.backends.torch.functions import function_of
from skimconv.backends.torch.region import chunks, read, write
from skimconv.core.cache import lazy
from skimconv.core.machine import Machine
from skimconv.core.operations import Formula, GroupScaling, Pooled, is_per_pixel
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import Apply
from skimconv.core.region import Region

_CALL_SECONDS, _ELEMENT_CYCLES = 40e-6, 4.0
_ROWS_SLOWNESS = 2.5  # gathering and scattering rows costs more than most functions


def _seconds(problem: Apply, machine: Machine) -> float:
    operation = problem.operation
    steps = max(len({*operation.steps()}), 1) if isinstance(operation, Formula) else 1
    steps = 8 if isinstance(operation, GroupScaling) else steps
    return steps * (_CALL_SECONDS + machine.seconds(_ELEMENT_CYCLES * problem.elements))


class Whole(Plan[Apply, Sequence[Tensor], Tensor]):
    name, solves, skips, allocates = "torch", Apply, False, True
    reason = "no kernel of our own"

    @staticmethod
    def estimate(problem: Apply, machine: Machine) -> Cost | None:
        is_pool = isinstance(problem.operation, Pooled)
        return None if is_pool else Cost.flat(_seconds(problem, machine))

    @lazy
    def _function(self) -> Callable[..., Tensor]:
        return function_of(self.problem.operation, self.problem.out.shape)

    def run(self, inputs: Sequence[Tensor], out: Tensor | None, region: Region | None) -> Tensor:
        y = self._function(*inputs).to(self.problem.out.dtype)
        if out is None:
            return y
        if region is None or not isinstance(self.problem.operation, Formula):
            return out.copy_(y)
        return torch.where(region.flags, y, out, out=out)  # which may be the user's


class OnChunks(Whole):
    """The function of the region's pixels alone, gathered in a few fixed shapes."""

    name, skips, reason = "torch_on_chunks", True, "per pixel, on the gathered region"

    @staticmethod
    def estimate(problem: Apply, machine: Machine) -> Cost | None:
        out = problem.out
        if len(out.shape) < 3 or not is_per_pixel(problem.operation):
            return None
        for x in problem.inputs:
            is_map = len(x.shape) == len(out.shape)
            if is_map and x.mask_shape != out.mask_shape and max(x.mask_shape) > 1:
                return None
        return Cost(math.inf, _CALL_SECONDS, _ROWS_SLOWNESS * _seconds(problem, machine))

    def __init__(self, problem: Apply, machine: Machine) -> None:
        super().__init__(problem, machine)
        out = problem.out
        self._are_gathered = [
            len(x.shape) == len(out.shape) and x.mask_shape == out.mask_shape
            for x in problem.inputs
        ]

    def run(self, inputs: Sequence[Tensor], out: Tensor | None, region: Region | None) -> Tensor:
        assert out is not None
        channels = max(x.shape[1] for x in (out, *inputs) if x.ndim == out.ndim)
        as_map = (..., *[None] * (out.ndim - 2))
        for chunk in chunks(region, (len(out), *out.shape[2:]), 1, channels, out):
            rows = [
                read(x, chunk.place)[as_map] if is_gathered else x
                for x, is_gathered in zip(inputs, self._are_gathered, strict=True)
            ]
            write(out, chunk.place, chunk.repeating(self._function(*rows).flatten(1)))
        return out
