"""Work on each pixel by itself. Maps are [N, C, *spatial] of one shape and dtype, not empty."""

from typing import Any

import torch
from torch import Tensor

from skimconv.backends.triton import tiles
from skimconv.backends.triton.arguments import (
    as_epilogue,
    as_map,
    index_type,
    is_planar,
    row_arguments,
)
from skimconv.backends.triton.launch import card_of, ceil_div, launch
from skimconv.backends.triton.pointwise import kernel as kernels
from skimconv.core import memory
from skimconv.core.activation import IDENTITY, Activation
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import Pointwise, PointwiseInputs
from skimconv.core.region import Region

_LAUNCH_SECONDS = 10e-6


def _launch(
    kernel: Any, leader: Tensor, region: Region | None, maps: dict[str, Any], **rest: Any
) -> None:
    """The tiles lie as the memory of `leader` does."""
    channels, tile = leader.shape[1], tiles.patch(is_planar(leader))
    total = leader.numel() // channels
    needed = ceil_div(total, tile.positions) * ceil_div(channels, tile.channels)
    launch(
        kernel,
        min(needed, 4 * card_of(leader.device).programs),
        leader.device,
        sizes=tuple(leader.shape[2:]),
        channels=channels,
        INDEX=index_type(*(each for each in maps.values() if each is not None)),
        POSITIONS=tile.positions,
        CHANNELS=tile.channels,
        **{name: None if each is None else as_map(each, channels) for name, each in maps.items()},
        **row_arguments(region, total),
        **rest,
    )


def _affine(
    inputs: PointwiseInputs, out: Tensor, region: Region | None, activation: Activation
) -> None:
    x, residual, scaling, slopes = inputs
    scale, shift = scaling or (None, None)
    maps = {"x": x, "residual": residual, "out": out}
    epilogue = as_epilogue(shift, None, activation)
    _launch(kernels.affine, out, region, maps, scale=scale, slopes=slopes, epilogue=epilogue)


class Affine(Plan[Pointwise, PointwiseInputs, Tensor]):
    name, solves = "affine", Pointwise
    route, reason = "per-pixel", "no convolution before it can take it"

    @staticmethod
    def estimate(problem: Pointwise, machine: Machine) -> Cost:
        return Cost(seconds := _LAUNCH_SECONDS + machine.seconds(problem.out.elements), 0, seconds)

    def run(self, inputs: PointwiseInputs, out: Tensor | None, region: Region | None) -> Tensor:
        assert out is not None
        _affine(inputs, out, region, self.problem.activation)
        return out


def copy(source: Tensor, region: Region, target: Tensor) -> None:
    _affine(PointwiseInputs(source), target, region, IDENTITY)


def follow(x: Tensor, within: Region | None, held: Tensor, threshold: float) -> Tensor:
    changed = x.new_zeros((len(x), 1, *x.shape[2:]), dtype=torch.bool)
    limit = x.new_full((1,), threshold, dtype=memory.wide_dtype(x))
    _launch(kernels.hold, x, within, {"x": x, "held": held}, changed=changed, limit=limit)
    return changed
