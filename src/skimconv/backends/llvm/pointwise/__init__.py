"""Work on each pixel by itself. Maps are [N, C, *spatial] of one shape and dtype, not empty."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.backends.llvm import tiling
from skimconv.backends.llvm.pointwise import kernel
from skimconv.core import memory
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import Pointwise, PointwiseInputs
from skimconv.core.region import Region
from skimconv.jit import threads
from skimconv.jit.chain import Link
from skimconv.jit.kernel import Launch
from skimconv.jit.types import TYPE_OF

_LAUNCH_SECONDS = 35e-6
_ELEMENT_CYCLES, _PLANAR_CYCLES = 3.0, 8.0  # its vectors are of channels
_ELEMENT_PRODUCTS = 8  # the time of reading and writing one


def _map(name: str, tensor: Tensor | None) -> dict[str, Any]:
    flat = None if tensor is None else tensor.flatten(2)
    sample, channel, pixel = (0, 1, 0) if flat is None else flat.stride()
    return {
        name: flat,
        f"{name}_sample": sample,
        f"{name}_channel": channel,
        f"{name}_pixel": pixel,
    }


def _rows(x: Tensor, region: Region | None) -> tuple[int, dict[str, Any]]:
    """The tasks, and their arguments."""
    batch, channels = x.shape[:2]
    count = x.numel() // channels if region is None else region.count
    tasks = tiling.task_count(count * channels * _ELEMENT_PRODUCTS, threads.count())
    return tasks, {
        "rows": None if region is None else region.listed(),
        "count": count,
        "chunk": tiling.ceil_div(count, tasks),
        "pixels": x.numel() // (batch * channels),
        "channels": channels,
    }


def _affine(
    inputs: PointwiseInputs, out: Tensor, region: Region | None, activation: Activation
) -> tuple[Launch, int]:
    (x, residual, scaling, slopes), (tasks, rows) = inputs, _rows(out, region)
    scale, shift = scaling or (None, None)
    given = scaling is not None, residual is not None, slopes is not None
    maps = _map("x", x) | _map("residual", residual) | _map("out", out)
    variant = kernel.affine(TYPE_OF[x.dtype], *given, activation)
    return variant.prepare(scale=scale, shift=shift, slopes=slopes, **rows, **maps), tasks


class Affine(Plan[Pointwise, PointwiseInputs, Tensor]):
    name, solves = "affine", Pointwise
    route, reason = "per-pixel", "no convolution before it can take it"

    @staticmethod
    def estimate(problem: Pointwise, machine: Machine) -> Cost:
        is_planar = problem.x.is_planar and problem.out.is_planar
        cycles = (_PLANAR_CYCLES if is_planar else _ELEMENT_CYCLES) * problem.out.elements
        return Cost(machine.seconds(cycles), 0, machine.seconds(cycles)).plus(_LAUNCH_SECONDS)

    def run(self, inputs: PointwiseInputs, out: Tensor | None, region: Region | None) -> Tensor:
        assert out is not None
        launch, tasks = _affine(inputs, out, region, self.problem.activation)
        launch(tasks)
        return out

    def launches(self, inputs: PointwiseInputs, out: Tensor) -> Sequence[Link]:
        return [_affine(inputs, out, None, self.problem.activation)]


def copy(source: Tensor, region: Region, target: Tensor) -> None:
    launch, tasks = _affine(PointwiseInputs(source), target, region, IDENTITY)
    launch(tasks)


def follow(x: Tensor, within: Region | None, held: Tensor, threshold: float) -> Tensor:
    changed = x.new_zeros((len(x), 1, *x.shape[2:]), dtype=torch.bool)
    limit, (tasks, rows) = x.new_full((1,), threshold, dtype=memory.wide_dtype(x)), _rows(x, within)
    kernel.hold(TYPE_OF[x.dtype]).launch(
        tasks, changed=changed, limit=limit, **rows, **_map("x", x), **_map("held", held)
    )
    return changed
