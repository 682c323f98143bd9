"""The part of MinkowskiEngine that the tested programs use, on lists of sites and dense matrices.

It shares nothing with skimconv. A tap is a matrix of 0 and 1 from input rows to output rows.
"""

import itertools
import math
from types import SimpleNamespace

import torch
from torch import nn


class SparseTensor:
    def __init__(
        self,
        features,
        coordinates=None,
        tensor_stride=1,
        coordinate_map_key=None,
        coordinate_manager=None,
    ):
        """A key is a stride and a list of sites. A manager has the first list for each stride."""
        self.F = features
        self.coordinate_map_key = coordinate_map_key or (
            tensor_stride,
            [tuple(site) for site in coordinates.tolist()],
        )
        self.step, self.sites = self.coordinate_map_key
        self.coordinate_manager = {} if coordinate_manager is None else coordinate_manager
        self.coordinate_manager.setdefault(self.step, self.sites)
        self.C = torch.tensor(self.sites)

    def like(self, features, key=None):
        key = key or self.coordinate_map_key
        return SparseTensor(features, None, 1, key, self.coordinate_manager)

    def __add__(self, other):
        sites = list(dict.fromkeys(self.sites + other.sites))
        total = sum(matching(x.sites, sites).double() @ x.F for x in (self, other))
        return self.like(total, (self.step, sites))

    def dense(self):
        batch, *cells = (self.C // torch.tensor([1, *[self.step] * (self.C.shape[1] - 1)])).T
        dense = self.F.new_zeros(
            batch.max() + 1, *(each.max() + 1 for each in cells), self.F.shape[1]
        )
        return (dense.index_put((batch, *cells), self.F).movedim(-1, 1),)


def moved(site, offset):
    return (site[0], *(at + by for at, by in zip(site[1:], offset, strict=True)))


def rounded(site, step):
    return (site[0], *(at - at % step for at in site[1:]))


def offsets(sizes, spacing, cross=False):
    if cross:
        found = [[0] * len(sizes)]
        for axis, size in enumerate(sizes):
            arm = [*range(1, size // 2 + 1), *range(-(size // 2), 0)]
            found += [[by * spacing * (each == axis) for each in range(len(sizes))] for by in arm]
        return found
    axes = [[(j - size % 2 * (size // 2)) * spacing for j in range(size)] for size in sizes]
    return [offset[::-1] for offset in itertools.product(*axes[::-1])]


def matching(sites, wanted):
    """`[len(wanted), len(sites)]`, set where they are equal."""
    rows = {site: row for row, site in enumerate(sites)}
    found = torch.tensor([rows.get(site, -1) for site in wanted], dtype=torch.int64)
    return found[:, None] == torch.arange(len(sites))


def taps(fine, coarse, all_offsets):
    """`[K, len(coarse), len(fine)]`."""
    return torch.stack([matching(fine, [moved(u, by) for u in coarse]) for by in all_offsets])


class MinkowskiConvolution(nn.Module):
    def __init__(self, inputs, outputs, kernel_size, stride=1, bias=False, *, dimension):
        super().__init__()
        self.sizes, self.stride = [kernel_size] * dimension, stride
        count = [] if kernel_size == stride == 1 else [math.prod(self.sizes)]
        self.kernel = nn.Parameter(torch.empty(*count, inputs, outputs))
        self.bias = nn.Parameter(torch.empty(1, outputs)) if bias else None

    def links(self, x):
        step = x.step * self.stride
        sites = list(dict.fromkeys(rounded(site, step) for site in x.sites))
        return (step, sites), taps(x.sites, sites, offsets(self.sizes, x.step))

    def product(self, gathered):
        return (gathered @ self.kernel).sum(0)

    def forward(self, x):
        key, matrices = self.links(x)
        y = self.product(matrices.double() @ x.F)
        return x.like(y if self.bias is None else y + self.bias, key)


class MinkowskiDepthwiseConvolution(MinkowskiConvolution):
    def __init__(self, channels, kernel_size, bias, dimension):
        super().__init__(1, channels, kernel_size, 1, bias, dimension=dimension)
        self.kernel = nn.Parameter(self.kernel.detach().squeeze(1))

    def product(self, gathered):
        return (gathered * self.kernel[:, None]).sum(0)


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolution):
    def sites(self, x, step):
        reached = (moved(site, by) for site in x.sites for by in offsets(self.sizes, step))
        return list(dict.fromkeys(reached))

    def links(self, x):
        step = x.step // self.stride
        sites = self.sites(x, step)
        return (step, sites), taps(sites, x.sites, offsets(self.sizes, step)).mT


class MinkowskiConvolutionTranspose(MinkowskiGenerativeConvolutionTranspose):
    def sites(self, x, step):
        return x.coordinate_manager[step]


class MinkowskiInstanceNorm(nn.Module):
    def __init__(self, channels, dimension=None):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.empty(1, channels)) for _ in range(2))

    def forward(self, x):
        together = (x.C[:, :1] == x.C[:, 0]).double()
        averaging = together / together.sum(1, keepdim=True)
        centred = x.F - averaging @ x.F
        return x.like(centred / (averaging @ centred**2 + 1e-8).sqrt() * self.weight + self.bias)


def _row_wise(name, kind):
    class RowWise(nn.Module):
        def __init__(self, *arguments, **named):
            super().__init__()
            self.add_module(name, kind(*arguments, **named))

        def forward(self, x):
            return x.like(getattr(self, name)(x.F))

    return RowWise


MinkowskiBatchNorm, MinkowskiLinear = (
    _row_wise("bn", nn.BatchNorm1d),
    _row_wise("linear", nn.Linear),
)
MinkowskiReLU, MinkowskiELU, MinkowskiGELU = (
    _row_wise("module", kind) for kind in (nn.ReLU, nn.ELU, nn.GELU)
)
MinkowskiFunctional = SimpleNamespace(relu=MinkowskiReLU())


class MinkowskiPruning(nn.Module):
    def forward(self, x, keep):
        return x.like(x.F[keep], (x.step, list(itertools.compress(x.sites, keep.tolist()))))


def cat(first, second):
    assert first.sites == second.sites
    return first.like(torch.cat([first.F, second.F], 1))


def to_sparse(dense):
    is_kept = dense.abs().sum(1) > 0
    return SparseTensor(dense.movedim(1, -1)[is_kept], is_kept.nonzero())


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, inputs, width, stride=1, downsample=None, *, dimension):
        super().__init__()
        self.conv1 = MinkowskiConvolution(inputs, width, 3, stride, dimension=dimension)
        self.conv2 = MinkowskiConvolution(width, width, 3, dimension=dimension)
        self.norm1, self.norm2 = MinkowskiBatchNorm(width), MinkowskiBatchNorm(width)
        self.downsample, self.relu = downsample or nn.Identity(), MinkowskiReLU()

    def forward(self, x):
        y = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        return self.relu(y + self.downsample(x))


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, inputs, width, stride=1, downsample=None, *, dimension):
        super().__init__()
        self.conv1 = MinkowskiConvolution(inputs, width, 1, dimension=dimension)
        self.conv2 = MinkowskiConvolution(width, width, 3, stride, dimension=dimension)
        self.conv3 = MinkowskiConvolution(width, 4 * width, 1, dimension=dimension)
        self.norm1, self.norm2, self.norm3 = map(MinkowskiBatchNorm, (width, width, 4 * width))
        self.downsample, self.relu = downsample or nn.Identity(), MinkowskiReLU()

    def forward(self, x):
        y = self.relu(self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x))))))
        return self.relu(self.norm3(self.conv3(y)) + self.downsample(x))


modules = SimpleNamespace(
    resnet_block=SimpleNamespace(BasicBlock=BasicBlock, Bottleneck=Bottleneck)
)
