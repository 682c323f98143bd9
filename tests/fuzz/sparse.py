"""Convolution and pooling of sparse input: the sites, the features and all gradients."""

import torch

import skimconv as sc
from fuzz import geometry
from fuzz.convolutions import channels, thin
from fuzz.operands import flags, laid_out, operand
from sparse.checks import check_conv, check_pool


def _sparse(draw, name, shape):
    batch, width, *spatial = shape
    coords = flags(draw, (batch, *spatial)).nonzero()
    if draw.chance(0.6):
        coords = coords[torch.randperm(len(coords))]
    coords = laid_out(draw, f"{name}_coords", coords.to(draw.choice([torch.int32, torch.int64])))
    return sc.SparseTensor(operand(draw, name, (len(coords), width)), coords, spatial, batch)


def sparse_conv(draw):
    rank, kind = draw.rank(), draw.weighted({"dense": 3, "depthwise": 1, "pruned": 1})
    counts = (1, draw.randint(1, 2), draw.edge(33)) if kind == "depthwise" else channels(draw, rank)
    problem = geometry.convolution(draw, geometry.windows(draw, rank), *counts, modes=["zeros"])
    problem = thin(draw, problem) if kind == "pruned" else problem
    x = _sparse(draw, "x", problem.shapes[0])
    weight = operand(draw, "weight", problem.shapes[1])
    weight = problem.weight.with_values(weight) if kind == "pruned" else weight
    bias = operand(draw, "bias", problem.shapes[2]) if draw.chance(0.6) else None
    options, sites = {"groups": problem.groups, **problem.options}, None
    if draw.chance(0.5):
        grid = problem.output_shape[2:]
        sites = x if grid == problem.spatial else _sparse(draw, "sites", (problem.batch, 1, *grid))
        if problem.transposed and options["padding"] == "same":
            sites = None if any(options["output_padding"]) else sites
    options |= {"transposed": problem.transposed, "sites": sites}
    check_conv(x, weight, bias, prepare=lambda grad: laid_out(draw, "grad", grad), **options)


def sparse_pool(draw):
    """Within what PyTorch's dense pools take, which are the reference here."""
    kernel, stride, _ = zip(*geometry.windows(draw, draw.rank(3)), strict=True)
    sizes = map(max, draw.sizes(len(kernel), draw.choice([50, 50, 1000])), kernel)
    x = _sparse(draw, "x", (draw.randint(1, 2), draw.edge(33), *sizes))
    window = kernel, stride, [draw.randint(0, each // 2) for each in kernel], draw.chance(0.3)
    kind = draw.choice(["max", "avg"])
    draw.note(pool=kind, window=window)
    check_pool(kind, x, *window)
