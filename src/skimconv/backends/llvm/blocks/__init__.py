"""Block copies, in runs of adjacent elements."""

import itertools
from array import array

from torch import Tensor

from skimconv.backends.llvm import tiling
from skimconv.backends.llvm.blocks.kernel import move_blocks
from skimconv.core.cache import lazy
from skimconv.core.machine import Machine
from skimconv.core.plan import Cost, Plan
from skimconv.core.problem import BlockCopy, BlockInputs, Move
from skimconv.core.region import Region
from skimconv.jit.kernel import Launch
from skimconv.jit.tables import table
from skimconv.jit.types import TYPE_OF

_ELEMENT_PRODUCTS = 8  # the time of copying one


class MoveBlocks(Plan[BlockCopy, BlockInputs, Tensor]):
    name, solves = "move_blocks", BlockCopy

    @staticmethod
    def estimate(problem: BlockCopy, machine: Machine) -> Cost:
        return Cost.flat(0)

    @lazy
    def _launch(self) -> Launch:
        tensor, block = self.problem.map, self.problem.block

        def axis(dim: int) -> list[int]:
            sizes = block.shape[dim], tensor.shape[dim]
            return [dim - 1, 1, *sizes, tensor.strides[dim], block.strides[dim]]

        channels, axes = tensor.shape[1], [axis(dim) for dim in range(len(tensor.shape) - 1, 1, -1)]
        if all(spec.strides[-1] == channels and not spec.is_planar for spec in (tensor, block)):
            axes[0][1], axes[0][4], axes[0][5] = channels, 1, 1
            axes += [[0, 1, 1, 1, 0, 0]] * (len(axes) == 1)
        else:
            axes.insert(len(axes) if tensor.is_planar else 0, axis(1))
        return move_blocks(TYPE_OF[tensor.dtype], TYPE_OF[block.dtype], self.problem.move).prepare(
            axes=table(axes),
            axis_count=len(axes),
            counts=len(axes),
            columns=len(tensor.shape) - 1,
            batch=tensor.shape[0],
            tensor_sample=tensor.strides[0],
            stack_block=block.strides[0],
            block_size=block.elements,
        )

    def run(self, inputs: BlockInputs, out: Tensor | None, region: Region | None) -> Tensor:
        (tensor, stack), corners = self.problem.operands(inputs, out), inputs.corners.contiguous()
        if stack.numel() and (out is None or out.numel()):
            shares = self._shares(corners, stack)
            words = array("q", itertools.chain.from_iterable(shares))  # `table` takes longer
            self._launch(len(shares), tensor=tensor, stack=stack, corners=corners, shares=words)
        return stack if out is None else out

    def _shares(self, corners: Tensor, stack: Tensor) -> list[tuple[int, ...]]:
        """Each task's range of blocks, and its band of the map. Those that write share no band."""
        count, threads, (batch, _, size, *_) = (
            len(corners),
            self.machine.threads,
            self.problem.map.shape,
        )
        tasks = tiling.task_count(stack.numel() * _ELEMENT_PRODUCTS, threads)
        if self.problem.move is Move.GATHER:
            ranges = itertools.pairwise([*range(0, count, tiling.ceil_div(count, tasks)), count])
            return [(*blocks, 0, 0, batch, 0) for blocks in ranges]
        bounds, step = {(0, 0), (batch, 0)}, tiling.ceil_div(count, min(tasks, 4 * threads))
        if step < count:  # cut where the blocks are, which evens out the bands of a sorted list
            for sample, first, *_ in corners[step::step].tolist():
                bounds.add((min(max(sample, 0), batch), min(max(first, 0), size)))
        return [(0, count, *low, *high) for low, high in itertools.pairwise(sorted(bounds))]
