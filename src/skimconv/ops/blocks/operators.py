"""The block operators of `torch.ops.skimconv`, with their shapes and derivatives.

`corners` is int64 [blocks, 1 + rank]: each box's sample and first cell. Any values are safe, since
cells outside the tensor are read as 0 and never written. All of these are linear, and
`gather_blocks` and `sum_blocks` are each other's adjoint, so they differentiate to any order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from skimconv.core import memory
from skimconv.core.checks import FLOAT_DTYPES, check_memory, check_writable
from skimconv.core.layout import (
    TensorSpec,
    dense_spec,
    in_layout,
    is_channels_last,
    spec_of,
    strides_of,
)
from skimconv.core.problem import BlockCopy, BlockInputs, Move
from skimconv.ops.arguments import check_rank, check_result_size
from skimconv.ops.library import Operator
from skimconv.select import selector_for


def _check_corners(name: str, tensor: Tensor, corners: Tensor) -> None:
    check_rank(name, tensor.ndim - 2)
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} is {tensor.dtype}, but must be float32, float64, bfloat16 or float16"
        )
    if corners.dtype != torch.int64:
        raise TypeError(f"corners is {corners.dtype}, but must be torch.int64")
    if corners.shape[1:] != (tensor.ndim - 1,):
        raise ValueError(
            f"corners has shape {list(corners.shape)}, but must be [blocks, {tensor.ndim - 1}]"
        )
    if corners.device != tensor.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but must be with the blocks on {corners.device}"
        )


def checked_stack_shape(x: Tensor, corners: Tensor, extents: Sequence[int]) -> tuple[int, ...]:
    _check_corners("x", x, corners)
    if len(extents) != x.ndim - 2 or any(extent < 0 for extent in extents):
        raise ValueError(f"extents is {extents}, but needs a size for each spatial axis of x")
    shape = corners.shape[0], x.shape[1], *extents
    check_result_size(shape, x, "use a smaller size or halo")
    return shape


def _check_stack(stack: Tensor, corners: Tensor, shape: Sequence[int]) -> None:
    _check_corners("stack", stack, corners)
    if stack.ndim != len(shape) or stack.shape[:2] != (corners.shape[0], shape[1]):
        raise ValueError(
            f"stack has shape {list(stack.shape)}, but must hold {corners.shape[0]} blocks with "
            f"the channels and the rank of base, whose shape is {list(shape)}"
        )


def check_scatter(stack: Tensor, corners: Tensor, base: Tensor, *_: object) -> None:
    _check_corners("base", base, corners)
    _check_stack(stack, corners, base.shape)
    if stack.dtype != base.dtype:
        raise TypeError(f"stack is {stack.dtype}, but must have the dtype of base, {base.dtype}")


def _empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    return like.new_empty_strided(shape, strides_of(shape, channels_last))


def _gather(x: Tensor, corners: Tensor, extents: Sequence[int], backend: str) -> Tensor:
    shape = checked_stack_shape(x, corners, extents)
    check_memory(x=x, corners=corners)
    block = dense_spec((1, *shape[1:]), is_channels_last(x), x.dtype)
    problem = BlockCopy(spec_of(x), block, Move.GATHER)
    return selector_for(x, backend).choice(problem).run(BlockInputs(x, corners))


def _fake_gather(x: Tensor, corners: Tensor, extents: Sequence[int], backend: str) -> Tensor:
    return _empty(x, checked_stack_shape(x, corners, extents), is_channels_last(x))


def _write(stack: Tensor, corners: Tensor, base: Tensor, add: bool, backend: str) -> Tensor:
    block = TensorSpec((1, *stack.shape[1:]), stack.stride(), stack.dtype)
    problem = BlockCopy(spec_of(base), block, Move.ADD if add else Move.SCATTER)
    return selector_for(base, backend).choice(problem).run(BlockInputs(stack, corners), base)


def _scatter(stack: Tensor, corners: Tensor, base: Tensor, add: bool, backend: str) -> Tensor:
    check_scatter(stack, corners, base)
    check_memory(stack=stack, corners=corners, base=base)
    copy = memory.empty(base, base.shape, is_channels_last(base)).copy_(base)
    return _write(stack, corners, copy, add, backend)


def _fake_scatter(stack: Tensor, corners: Tensor, base: Tensor, *_: object) -> Tensor:
    check_scatter(stack, corners, base)
    return _empty(base, base.shape, is_channels_last(base))


def _scatter_into(stack: Tensor, corners: Tensor, base: Tensor, add: bool, backend: str) -> None:
    check_scatter(stack, corners, base)
    check_memory(stack=stack, corners=corners, base=base)
    check_writable("base", base, stack=stack, corners=corners)
    torch.autograd.graph.increment_version(_write(stack, corners, base, add, backend))


def _sum(
    stack: Tensor, corners: Tensor, shape: Sequence[int], channels_last: bool, backend: str
) -> Tensor:
    _check_stack(stack, corners, shape)
    check_memory(stack=stack, corners=corners)
    sums = memory.zeros(stack, shape, channels_last, memory.wide_dtype(stack))
    return in_layout(_write(stack, corners, sums, True, backend).to(stack.dtype), channels_last)


def _fake_sum(
    stack: Tensor, corners: Tensor, shape: Sequence[int], channels_last: bool, backend: str
) -> Tensor:
    _check_stack(stack, corners, shape)
    return _empty(stack, shape, channels_last)


gather_blocks = Operator(
    "gather_blocks(Tensor x, Tensor corners, SymInt[] extents, str backend) -> Tensor",
    _gather,
    _fake_gather,
)
scatter_blocks = Operator(
    "scatter_blocks(Tensor stack, Tensor corners, Tensor base, bool add, str backend) -> Tensor",
    _scatter,
    _fake_scatter,
)
scatter_blocks_into = Operator(
    "scatter_blocks_into(Tensor stack, Tensor corners, Tensor(a!) base, bool add, str backend) "
    "-> ()",
    _scatter_into,
    check_scatter,
)
# Adds the blocks onto zeros of `shape`, in at least float32.
sum_blocks = Operator(
    "sum_blocks(Tensor stack, Tensor corners, SymInt[] shape, bool channels_last, str backend) "
    "-> Tensor",
    _sum,
    _fake_sum,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    source, corners, *_, ctx.backend = inputs
    ctx.shape, ctx.channels_last = list(source.shape), is_channels_last(source)
    ctx.save_for_backward(corners)


def _save_scatter(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save(ctx, inputs, output)
    ctx.add = inputs[3]


def _differentiate_gather(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (corners,) = ctx.saved_tensors
    return sum_blocks(grad, corners, ctx.shape, ctx.channels_last, ctx.backend), None, None, None


def _differentiate_sum(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (corners,) = ctx.saved_tensors
    return gather_blocks(grad, corners, ctx.shape[2:], ctx.backend), None, None, None, None


def _overwritten(corners: Tensor, extents: list[int], base: Tensor, backend: str) -> Tensor:
    """Booleans [blocks, 1, *extents]: the cells that are not in the result of a scatter."""
    widest = torch.float32 if corners.is_mps else torch.float64  # Apple's GPUs have no float64
    numbers = torch.arange(1, corners.shape[0] + 1, dtype=widest, device=corners.device)
    numbers = numbers.view(-1, 1, *[1] * len(extents)).expand(-1, 1, *extents)
    blank = numbers.new_zeros(()).expand(base.shape[0], 1, *base.shape[2:])
    winners = scatter_blocks(numbers, corners, blank, False, backend)
    return gather_blocks(winners, corners, extents, backend) != numbers


def _differentiate_scatter(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (corners,), extents = ctx.saved_tensors, ctx.shape[2:]
    of_stack = of_base = None
    if ctx.needs_input_grad[0]:
        of_stack = gather_blocks(grad, corners, extents, ctx.backend)
        if not ctx.add:
            of_stack = torch.where(_overwritten(corners, extents, grad, ctx.backend), 0, of_stack)
    if ctx.needs_input_grad[2]:
        of_base = grad
        if not ctx.add:
            zeros = _empty(grad, [1, *ctx.shape[1:]], is_channels_last(grad)).zero_()
            of_base = scatter_blocks(zeros.expand(ctx.shape), corners, grad, False, ctx.backend)
    return of_stack, None, of_base, None, None


gather_blocks.differentiate(_save, _differentiate_gather)
scatter_blocks.differentiate(_save_scatter, _differentiate_scatter)
sum_blocks.differentiate(_save, _differentiate_sum)
