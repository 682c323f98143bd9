"""Block copies. Cells that write are sorted by their pixel, so that blocks keep their order."""

from typing import Any

from torch import Tensor

from skimconv.backends.triton import tiles
from skimconv.backends.triton.arguments import as_map, is_planar
from skimconv.backends.triton.blocks import kernel as kernels
from skimconv.backends.triton.launch import ceil_div, launch
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import BlockCopy, BlockInputs, Move
from skimconv.core.region import Region

_NUMBERED_TOGETHER = 512


def _cells(tensor: Tensor, stack: Tensor) -> dict[str, Any]:
    return {
        "sizes": (len(tensor), *tensor.shape[2:]),
        "extents": tuple(stack.shape[2:]),
        "cells": stack.numel() // stack.shape[1],
    }


def _copy(kernel: Any, tensor: Tensor, stack: Tensor, /, **rest: Any) -> None:
    cells, channels, tile = _cells(tensor, stack), stack.shape[1], tiles.patch(is_planar(tensor))
    launch(
        kernel,
        ceil_div(cells["cells"], tile.positions) * ceil_div(channels, tile.channels),
        stack.device,
        stack=as_map(stack, channels),
        channels=channels,
        POSITIONS=tile.positions,
        CHANNELS=tile.channels,
        **cells,
        **rest,
    )


class MoveBlocks(Plan[BlockCopy, BlockInputs, Tensor]):
    name, solves = "move_blocks", BlockCopy

    @staticmethod
    def estimate(problem: BlockCopy, machine: Machine) -> Cost:
        return Cost.flat(0)

    def run(self, inputs: BlockInputs, out: Tensor | None, region: Region | None) -> Tensor:
        (tensor, stack), corners = self.problem.operands(inputs, out), inputs.corners.contiguous()
        if out is None and stack.numel():
            _copy(
                kernels.gather_blocks,
                tensor,
                stack,
                x=as_map(tensor, tensor.shape[1]),
                corners=corners,
            )
        elif stack.numel() and tensor.numel():
            _scatter(stack, corners, tensor, self.problem.move is Move.ADD)
        return stack if out is None else out


def _scatter(stack: Tensor, corners: Tensor, base: Tensor, add: bool) -> None:
    cells = _cells(base, stack)
    pixels = corners.new_empty(cells["cells"])
    launch(
        kernels.number_pixels,
        ceil_div(len(pixels), _NUMBERED_TOGETHER),
        base.device,
        pixels=pixels,
        corners=corners,
        POSITIONS=_NUMBERED_TOGETHER,
        **cells,
    )
    pixels, order = pixels.sort(stable=True)
    target = as_map(base, base.shape[1])
    _copy(kernels.scatter_blocks, base, stack, base=target, pixels=pixels, order=order, ADDS=add)
