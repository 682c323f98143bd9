"""Convolutions of dense input: the result, the result in `out=`, or the result and gradients."""

import numpy as np
import torch

from fuzz import geometry
from fuzz.geometry import Window
from fuzz.operands import assert_same, mask, operand
from pruned.cases import thinned
from support import reference
from support.algorithms import preferring
from support.cases import case


def check(draw, problem):
    draw.note(problem=problem)
    x = operand(draw, "x", problem.shapes[0])
    weight = operand(draw, "weight", problem.shapes[1])
    bias = operand(draw, "bias", problem.shapes[2]) if draw.chance(0.6) else None
    dense = problem.expected(x, weight, bias)
    chosen = mask(draw, problem.batch, dense.shape[2:]) if draw.chance(0.5) else None
    active = reference.active(chosen, dense.shape)
    call = draw.weighted({"plain": 4, "out": 2, "gradients": 4})
    draw.note(call=call)
    if call == "out":
        out = operand(draw, "out", dense.shape, writable=True)
        expected = np.where(active, dense, reference.as_array(out))
        assert problem.run(x, weight, bias, mask=chosen, out=out) is out
        assert_same(out, expected)
        return
    operands = [x, weight] if bias is None else [x, weight, bias]
    wanted = [at for at in range(len(operands)) if draw.chance(0.8)] if call == "gradients" else []
    leaves = [each.detach().requires_grad_(at in wanted) for at, each in enumerate(operands)]
    y = problem.run(*leaves, mask=chosen)
    assert y.dtype == x.dtype
    assert_same(y, np.where(active, dense, 0))
    if wanted:
        grad = operand(draw, "grad", dense.shape)
        found = torch.autograd.grad(y, [leaves[at] for at in wanted], grad)
        expected = problem.expected_gradients(grad, x, weight, mask=chosen)
        for at, gradient in zip(wanted, found, strict=True):
            assert_same(gradient, expected[at])


def channels(draw, rank):
    """Inputs and outputs of a group, and the groups."""
    groups = draw.weighted({1: 8, 2: 2, 3: 1})
    most = (129 if rank < 3 else 9) // groups
    counts = [draw.edge(most), draw.edge(min(most, draw.choice([4, 9, 17])))]
    draw.shuffle(counts)
    return *counts, groups


def dense(draw):
    rank = draw.rank()
    check(draw, geometry.convolution(draw, geometry.windows(draw, rank), *channels(draw, rank)))


def winograd(draw):
    """Just large enough for that kernel, also under a mask."""
    outer = [Window(draw.randint(1, 2))] * draw.chance(0.2)
    spatial = [2] * len(outer) + [draw.randint(14, 23) for _ in range(2)]
    padding = [0] * len(outer) + [(draw.randint(0, 2), draw.randint(0, 2)) for _ in range(2)]
    kernel = (*(each.kernel for each in outer), 3, 3)
    inputs, outputs = (draw.choice([16, 16, 17, 19, 24, 33]) for _ in range(2))
    options = {"batch": draw.choice([1, 1, 2]), "transposed": draw.chance(0.2), "padding": padding}
    with preferring("winograd_2x2"):
        check(draw, case(tuple(spatial), kernel, inputs, outputs, **options))


def depthwise(draw):
    rank = draw.rank()
    groups, multiplier = draw.edge(65 if rank < 3 else 17) + 1, draw.weighted({1: 8, 2: 1, 3: 1})
    axes = geometry.windows_of_round(draw, rank)
    check(draw, geometry.convolution(draw, axes, 1, multiplier, groups))


def thin(draw, problem, densities=(0, 0.02, 0.1, 0.1, 0.3, 0.3, 1)):
    return thinned(problem, draw.choice(densities), draw.randrange(2**32))


def pruned(draw):
    """Its kernels are compiled for the shape of a tile, which follows from all sizes."""
    shared = draw.recurring(40)
    axes = geometry.windows(shared, shared.rank())
    check(draw, thin(draw, geometry.convolution(shared, axes, *channels(shared, len(axes)))))


def huge_pruned(draw):
    """A kernel far larger than its input."""
    rank = draw.rank(3)
    kernel, spatial = draw.sizes(rank, 100), draw.sizes(rank, 4)
    counts = (draw.randint(1, 3) for _ in range(2))
    options = {name: [draw.choice([1, 1, 2]) for _ in kernel] for name in ("stride", "dilation")}
    transposed = draw.chance(0.3)
    options |= {"transposed": transposed, "padding": "valid" if transposed else "full"}
    problem = case(spatial, kernel, *counts, groups=draw.randint(1, 2), **options)
    check(draw, thin(draw, problem, (0.01, 0.1, 0.5)))
