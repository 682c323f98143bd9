"""`Blocks`: gather and scatter with their gradients, against slices of padded arrays."""

import numpy as np
import torch

import skimconv as sc
from fuzz.operands import assert_same, flags, laid_out, operand
from support.reference import as_array


def _boxes(mask, size, halo):
    """For each active tile: where it lies in the map, and with its halo in the padded map."""
    boxes = []
    for sample, *tile in np.unique(np.argwhere(mask) // (1, *size), axis=0).tolist():
        inner = [slice(at * n, at * n + n) for at, n in zip(tile, size, strict=True)]
        outer = [slice(s.start, s.stop + sum(pair)) for s, pair in zip(inner, halo, strict=True)]
        boxes.append(((sample, slice(None), *inner), (sample, slice(None), *outer)))
    return boxes


def _corner(shape, starts):
    return (..., *(slice(at, at + n) for at, n in zip(starts, shape, strict=True)))


def _check_gather(draw, made, boxes, shape, size, halo):
    x = operand(draw, "x", shape).requires_grad_()
    ends = [(before, after + n) for (before, after), n in zip(halo, size, strict=True)]
    padded = np.pad(as_array(x), [(0, 0), (0, 0), *ends])
    stack = made.gather(x)
    grad = operand(draw, "grad", stack.shape)
    expected = np.zeros((len(made), shape[1], *np.add(size, np.sum(halo, 1))))
    of_padded, upstream = np.zeros_like(padded), as_array(grad)
    for number, (_, outer) in enumerate(boxes):
        expected[number] = padded[outer]
        of_padded[outer] += upstream[number]
    assert_same(stack, expected)
    (of_x,) = torch.autograd.grad(stack, x, grad)
    assert_same(of_x, of_padded[_corner(shape[2:], [before for before, _ in halo])])


def _check_scatter(draw, made, boxes, shape, size, halo):
    add, inplace, has_halo = (draw.chance(0.5) for _ in range(3))
    draw.note(add=add, inplace=inplace)
    margins = np.array(halo) * has_halo
    stack = operand(draw, "stack", (len(made), shape[1], *(margins.sum(1) + size).tolist()))
    base, grad = operand(draw, "base", shape, writable=inplace), operand(draw, "grad", shape)
    values, expected, of_base = as_array(stack), as_array(base).copy(), as_array(grad).copy()
    of_stack = np.zeros(stack.shape)
    for number, (inner, _) in enumerate(boxes):
        kept = (number, *_corner(expected[inner].shape[1:], margins[:, 0]))
        expected[inner] = values[kept] + add * expected[inner]
        of_stack[kept] = of_base[inner]
        of_base[inner] *= add
    leaves = [each.requires_grad_(not inplace) for each in (stack, base)]
    y = made.scatter(*leaves, add=add, inplace=inplace)
    assert_same(y, expected)
    if not inplace:
        found = torch.autograd.grad(y, leaves, grad)
        assert_same(found[0], of_stack)
        assert_same(found[1], of_base)


def blocks(draw):
    rank, batch = draw.rank(), draw.randint(1, 2)
    size, grid = draw.sizes(rank, draw.choice([8, 100])), draw.sizes(rank, draw.choice([6, 30]))
    spatial = [tiles * n - draw.randrange(n) for tiles, n in zip(grid, size, strict=True)]
    halo = [(draw.randint(0, 4 // rank), draw.randint(0, 5 // rank)) for _ in size]
    mask, round_up = flags(draw, (batch, *spatial)), draw.chance(0.3)
    draw.note(size=size, halo=halo, round_up=round_up)
    made = sc.Blocks(laid_out(draw, "mask", mask), size, halo, ndim=rank, round_up=round_up)
    boxes = _boxes(mask.numpy(), size, halo)
    assert len(made.indices) == len(boxes)
    check = draw.choice([_check_gather, _check_scatter])
    check(draw, made, boxes, (batch, draw.edge(33), *spatial), size, halo)
