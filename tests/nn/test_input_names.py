"""A layer takes its first argument as `input=` and as `x=`, so converting breaks no caller."""

import pytest
import torch

import skimconv as sc

LAYERS = {
    "conv": lambda: sc.nn.Conv1d(2, 3, 3),
    "transposed": lambda: sc.nn.ConvTranspose1d(2, 3, 3),
    "pruned": lambda: sc.nn.PrunedConv.from_dense(sc.nn.Conv1d(2, 3, 3)),
    "pruned transposed": lambda: sc.nn.PrunedConvTranspose.from_dense(
        sc.nn.ConvTranspose1d(2, 3, 3)
    ),
    "submanifold": lambda: sc.nn.SubmanifoldConv1d(2, 3, 3),
    "max": lambda: sc.nn.MaxPool1d(2),
    "average": lambda: sc.nn.AvgPool1d(2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_either_name_but_exactly_one(name):
    layer, x = LAYERS[name](), sc.SparseTensor.from_dense(torch.randn(1, 2, 6))
    with sc.backend("torch"):
        for keyword in "input", "x":
            assert torch.equal(layer(**{keyword: x}).features, layer(x).features)
    with pytest.raises(TypeError, match=r"one of input and x.* both"):
        layer(x, x=x)
    with pytest.raises(TypeError, match=r"one of input and x.* neither"):
        layer()
