"""Calls that together reach every kernel and tile, for a card that runs nothing."""

import torch

import skimconv as sc
from skimconv.core.activation import Activation
from skimconv.core.layout import spec_of
from skimconv.core.operations import Formula
from skimconv.core.problem import Apply, BlockCopy, BlockInputs, Move
from skimconv.select import selector_for


def image(channels, dtype=torch.float32, planar=False, size=(16, 32)):
    x = torch.zeros(2, channels, *size, dtype=dtype)
    return x if planar else x.movedim(1, -1).contiguous().movedim(-1, 1)


def forward_and_back(function, *operands):
    """With the last operand's gradient."""
    y = function(*operands[:-1], operands[-1].requires_grad_())
    y = getattr(y, "features", y)
    y.backward(torch.zeros_like(y))


def layer(x, outputs, *kernel, groups=1, **options):
    weight = x.new_zeros(outputs, x.shape[1] // groups, *kernel)
    forward_and_back(lambda w: sc.conv(x, w, padding="same", groups=groups, **options), weight)


def dense_input():
    mask = torch.ones(16, 32)
    layer(image(32), 32, 3, 3, mask=mask)
    layer(image(64, torch.float16, planar=True), 128, 1, 1)
    layer(image(24, torch.bfloat16), 128, 3, 3)
    layer(image(128, size=(16,)), 128, 1)
    # Many arguments of 1 become constants.
    layer(torch.zeros(1, 1, 1, 1, 1, 1, dtype=torch.float64), 1, 1, 1, 1, 1, padding_mode="reflect")
    layer(image(32, torch.bfloat16), 32, 3, 3, groups=32, mask=mask)
    layer(image(32, planar=True), 64, 3, 3, groups=32)
    layer(image(32), 32, 3, 3, groups=32, dilation=8)
    layer(image(32, planar=True), 32, 31, 31, groups=32, stride=(1, 2))
    weight = sc.PrunedWeight.from_dense(torch.ones(32, 32, 3, 3))
    x, bias = image(32, planar=True), torch.zeros(32)
    forward_and_back(lambda v: sc.conv(x, weight.with_values(v), bias), weight.values)
    huge = torch.empty(1, 1, 2**16, 2**16, dtype=torch.bool, device="meta")
    selector = selector_for(x)
    selector.region(huge).listed()
    for planar, activation in (False, Activation("gelu")), (True, Activation("clamp", (0.0, 6.0))):
        x = image(32, planar=planar)
        forward_and_back(lambda x: sc.max_pool(x, 3, 2), x.clone())
        forward_and_back(lambda x: sc.avg_pool(x, (3, 1), (2, 1)), x.clone())
        corners, stack = torch.zeros(2, 3, dtype=torch.int64), image(32, planar=planar, size=(4, 4))
        whole, block, move = spec_of(x), spec_of(stack[:1]), Move.ADD if planar else Move.SCATTER
        selector.choice(BlockCopy(whole, block, Move.GATHER)).run(BlockInputs(x, corners))
        selector.choice(BlockCopy(whole, block, move)).run(BlockInputs(stack, corners), x)
        selector.region.follow(x, None, x, 0.1)
        selector.region.measure(x, None, x, *torch.zeros(2, len(x), 1, *x.shape[2:]))
        total = Formula.of("add", Formula.of("affine", 0, 2, 2), 1)
        operands = x, x, bias.float().view(1, -1, 1, 1)
        for formula in Formula.of(activation, total), Formula.of("prelu", total, 2):
            selector.choice(Apply(formula, (*map(spec_of, operands),), whole)).run(operands, x)
    forward_and_back(
        lambda x: sc.conv(x, torch.zeros(32, 32, 3, 3), None, 1, 1, mask=mask), image(32)
    )


def sparse_input():
    def sites(channels, dtype=torch.float32):
        return sc.SparseTensor.from_dense(image(channels, dtype) + 1)

    def submanifold(x, weight, **options):
        return sc.conv(x, weight, padding=1, sites=x, **options)

    forward_and_back(submanifold, sites(16, torch.float16), torch.zeros(32, 16, 3, 3).half())
    forward_and_back(submanifold, sites(64), torch.zeros(64, 64, 3, 3))
    forward_and_back(submanifold, sites(32, torch.float64), torch.zeros(32, 32, 3, 3).double())
    x, weight = sites(32), sc.PrunedWeight.from_dense(torch.ones(32, 32, 3, 3))
    forward_and_back(lambda w: submanifold(x, w, groups=32), torch.zeros(32, 1, 3, 3))
    forward_and_back(lambda v: submanifold(x, weight.with_values(v)), weight.values)
    forward_and_back(lambda f: sc.max_pool(x.with_features(f), (1, 2)), x.features.clone())
