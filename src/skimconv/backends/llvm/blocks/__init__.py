"""Launches block copies. `corners` is int64 [blocks, 1 + rank]: each box's sample and first cell.

Boxes may pass the tensor's edges, and one whose sample does not exist lies wholly outside.
"""

import itertools
import math
from array import array
from collections.abc import Sequence

from torch import Tensor

from skimconv.backends.llvm import tiling
from skimconv.backends.llvm.blocks.kernel import Move, move_blocks
from skimconv.core.layout import TensorSpec, spec_of
from skimconv.jit import threads
from skimconv.jit.kernel import Launch
from skimconv.jit.plans import planned
from skimconv.jit.tables import table
from skimconv.jit.types import TYPE_OF

_ELEMENT_PRODUCTS = 8  # the time of copying one


@planned
def _plan(tensor: TensorSpec, block: TensorSpec, move: Move) -> Launch:
    def axis(dim: int) -> list[int]:
        return [
            dim - 1,
            1,
            block.shape[dim],
            tensor.shape[dim],
            tensor.strides[dim],
            block.strides[dim],
        ]

    channels, axes = tensor.shape[1], [axis(dim) for dim in range(len(tensor.shape) - 1, 1, -1)]
    if all(form.strides[-1] == channels and not form.is_planar for form in (tensor, block)):
        axes[0][1], axes[0][4], axes[0][5] = channels, 1, 1
        axes += [[0, 1, 1, 1, 0, 0]] * (len(axes) == 1)
    else:
        axes.insert(len(axes) if tensor.is_planar else 0, axis(1))
    return move_blocks(TYPE_OF[tensor.dtype], TYPE_OF[block.dtype], move).prepare(
        axes=table(axes),
        axis_count=len(axes),
        counts=len(axes),
        columns=len(tensor.shape) - 1,
        batch=tensor.shape[0],
        tensor_sample=tensor.strides[0],
        stack_block=block.strides[0],
        block_size=math.prod(block.shape),
    )


def _move(
    tensor: Tensor, corners: Tensor, stack: Tensor, move: Move, shares: Sequence[tuple[int, ...]]
) -> None:
    block = TensorSpec((1, *stack.shape[1:]), stack.stride(), stack.dtype)
    words = array("q", itertools.chain.from_iterable(shares))  # `table` takes longer, from cold
    launch = _plan(spec_of(tensor), block, move)
    launch(len(shares), tensor=tensor, stack=stack, corners=corners.contiguous(), shares=words)


def _task_blocks(stack: Tensor, most_tasks: int) -> int:
    tasks = min(tiling.task_count(stack.numel() * _ELEMENT_PRODUCTS, threads.count()), most_tasks)
    return tiling.ceil_div(stack.shape[0], tasks)


def gather(x: Tensor, corners: Tensor, stack: Tensor) -> None:
    """Fill the dense `stack` [blocks, C, *extents] from `x`, with zeros outside it."""
    if stack.numel():
        count, band = stack.shape[0], (0, 0, x.shape[0], 0)
        ranges = itertools.pairwise([*range(0, count, _task_blocks(stack, count)), count])
        _move(x, corners, stack, Move.GATHER, [(*blocks, *band) for blocks in ranges])


def scatter(stack: Tensor, corners: Tensor, base: Tensor, add: bool) -> None:
    """Write or add each block to `base`, in order. An added stack may be of a narrower dtype."""
    if stack.numel() and base.numel():
        count, (batch, _, size, *_) = stack.shape[0], base.shape
        bounds, step = {(0, 0), (batch, 0)}, _task_blocks(stack, 4 * threads.count())
        if step < count:  # cut where the blocks are, which evens out the bands of a sorted list
            for sample, first, *_ in corners[step::step].tolist():
                bounds.add((min(max(sample, 0), batch), min(max(first, 0), size)))
        shares = [(0, count, *low, *high) for low, high in itertools.pairwise(sorted(bounds))]
        _move(base, corners, stack, Move.ADD if add else Move.SCATTER, shares)
