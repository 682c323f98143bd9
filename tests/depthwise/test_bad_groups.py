"""Groups that do not divide the channels are refused, with both numbers, by every front end."""

import pytest
import torch

import skimconv as sc

X, WEIGHT = torch.ones(1, 10, 5, 5), torch.ones(4, 1, 3, 3)
SETTINGS = [3, 3], [1, 1], [0, 0], [1, 1], 4, False, "zeros", "llvm"
Y = torch.ones(1, 4, 3, 3)
OPERATORS = torch.ops.skimconv

FRONT_ENDS = {
    "conv": lambda: sc.conv(X, WEIGHT, groups=4),
    "conv_transpose": lambda: sc.conv_transpose(X, WEIGHT, groups=4),
    "unbatched": lambda: sc.conv(X[0], WEIGHT, groups=4),
    "masked": lambda: sc.conv(X, WEIGHT, groups=4, mask=torch.ones(3, 3)),
    "out": lambda: sc.conv(X, WEIGHT, groups=4, out=Y),
    "meta": lambda: sc.conv(X.to("meta"), WEIGHT.to("meta"), groups=4),
    "output channels": lambda: sc.conv(X[:, :4], torch.ones(10, 1, 3, 3), groups=4),
    "operator": lambda: OPERATORS.conv(X, WEIGHT, None, None, *SETTINGS),
    "operator with out": lambda: OPERATORS.conv_into(X, WEIGHT, None, None, Y, *SETTINGS),
    "backward operator": lambda: OPERATORS.conv_backward(Y, X, WEIGHT, None, [True] * 3, *SETTINGS),
    "constructor": lambda: sc.nn.Conv2d(10, 4, 3, groups=4),
    "transposed constructor": lambda: sc.nn.ConvTranspose2d(4, 10, 3, groups=4),
    "pruned constructor": lambda: sc.nn.PrunedConv(10, 4, (3, 3), groups=4),
    "layer": lambda: sc.nn.Conv2d(4, 4, 3, groups=4)(X),
    "converted": lambda: sc.convert(torch.nn.Conv2d(4, 4, 3, groups=4))(X),
    "converted transposed": lambda: sc.convert(torch.nn.ConvTranspose2d(4, 4, 3, groups=4))(X),
}


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_both_numbers_are_named(name, backend):
    with pytest.raises(ValueError, match=r"groups is 4, but must divide .*\b10\b"):
        FRONT_ENDS[name]()
