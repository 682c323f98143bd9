"""The pruned layers against their dense counterparts."""

import pytest
import torch
from torch import nn

import skimconv as sc
from models.checks import WAYS, assert_same_results, assert_state, hooked, removed, snapshot
from support.tensors import random_mask

PAIRS = {
    "conv": (sc.nn.PrunedConv, nn.Conv2d, (4, 6, (3, 2), 2, 1, 1, 2, True, "reflect")),
    "transposed": (sc.nn.PrunedConvTranspose, nn.ConvTranspose2d, (4, 6, (3, 2), 2, 1, 1, 2)),
    "linear": (sc.nn.PrunedLinear, nn.Linear, (7, 6)),
}
each_pair = pytest.mark.parametrize(("ours", "theirs", "arguments"), PAIRS.values(), ids=PAIRS)


@pytest.fixture
def x():
    return torch.randn(2, 4, 6, 7)


@each_pair
@pytest.mark.parametrize("way", WAYS)
def test_from_dense_and_back(ours, theirs, arguments, way, x, backend):
    dense = way(theirs(*arguments)).eval()
    dense.bias.requires_grad_(False)
    before, layer = snapshot(dense), ours.from_dense(dense)
    for each in layer, layer.to_dense():
        assert_same_results(each, dense, x)
        assert torch.equal(each.weight, dense.weight)
        assert not each.training
        assert [p.requires_grad for p in each.parameters()] == [True, False]
    layer.reset_parameters()
    assert_state(dense, before)


@each_pair
def test_a_new_layer_has_no_weights_until_it_loads_some(ours, theirs, arguments, x, backend):
    layer, dense = ours(*arguments), removed(theirs(*arguments))
    assert layer.weight.shape == dense.weight.shape
    assert "nnz=0" in repr(layer)
    assert set(layer(x).flatten().tolist()) == set(layer.bias.tolist())
    layer.load_state_dict(dense.state_dict())
    assert_same_results(layer, dense, x)


def test_masks_and_output_size(x, backend):
    dense = removed(sc.nn.ConvTranspose2d(4, 6, 3, 2))
    layer, mask = sc.nn.PrunedConvTranspose.from_dense(dense), random_mask(14, 15)
    torch.testing.assert_close(layer(x, [14, 15]), dense(x, [14, 15]))
    torch.testing.assert_close(layer(x, mask, [14, 15]), dense(x, mask, [14, 15]))
    dense, mask = removed(sc.nn.Conv2d(4, 6, 3, padding=((2, 0), 1))), random_mask(6, 7)
    torch.testing.assert_close(sc.nn.PrunedConv.from_dense(dense)(x, mask), dense(x, mask))


@pytest.mark.parametrize("kind", [sc.nn.Conv2d, sc.nn.ConvTranspose2d])
def test_sparse_input(kind, x, backend):
    dense = removed(kind(4, 6, 3, padding=1))
    layer, sparse = sc.convert(dense), sc.SparseTensor.from_dense(x, random_mask(2, 6, 7))
    assert layer.pruned_weight.density < 0.25
    found, expected = (each(sparse, sites=sparse).features for each in (layer, dense))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("rows", [(), (0,), (1,), (15,), (16,), (17,), (2, 0), (2, 3, 5)], ids=str)
def test_linear_takes_any_leading_axes(rows, backend):
    dense = removed(nn.Linear(20, 7))
    layer = sc.nn.PrunedLinear.from_dense(dense)
    for x in torch.randn(*rows, 20), torch.randn(20, *rows).movedim(0, -1):
        y = layer(x)
        assert y.is_contiguous()
        torch.testing.assert_close(y.relu_(), dense(x).relu())


def test_set_weight_takes_coordinates_in_any_order():
    layer, values = sc.nn.PrunedConv(1, 2, (3,)), torch.tensor([1.0, 2.0, 3.0])
    indices = torch.tensor([[1, 0, 0], [0, 0, 0], [1, 2, 0]])
    layer.set_weight(sc.PrunedWeight.from_coo(indices, values, (2, 1, 3)))
    values.zero_()
    assert layer.weight.tolist() == [[[3, 0, 2]], [[0, 1, 0]]]


def test_casts_moves_and_edits_of_the_values_are_seen(x, backend):
    dense = removed(nn.Conv2d(4, 6, 3))
    layer = sc.nn.PrunedConv.from_dense(dense)
    layer(x)
    layer.weight_values.data.mul_(2), dense.weight.data.mul_(2)
    assert_same_results(layer.double(), dense.double(), x.double())
    assert layer.to("meta").weight.is_meta


@each_pair
def test_autocast(ours, theirs, arguments, x):
    dense = removed(theirs(*arguments))
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        found, expected = ours.from_dense(dense)(x), dense(x)
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)


@each_pair
def test_compiling_and_exporting(ours, theirs, arguments, x):
    dense = removed(theirs(*arguments))
    layer = ours.from_dense(dense)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same_results(compiled, dense, x)
    assert_same_results(torch.export.export(layer, (x,)).module(), dense, x)
    other = removed(theirs(*arguments))
    layer.load_state_dict(other.state_dict())
    assert_same_results(compiled, other, x)


def test_bad_input():
    layer = sc.nn.PrunedLinear(4, 3)
    with pytest.raises(ValueError, match=r"input has shape \[2, 8\], but must end in 4"):
        layer(torch.ones(2, 8))
    with pytest.raises(ValueError, match=r"weight has shape \[4, 3\], but must have \[3, 4\]"):
        layer.set_weight(sc.PrunedWeight.from_dense(torch.ones(4, 3)))
    with pytest.raises(TypeError, match="weight is a Tensor, but must be a PrunedWeight"):
        layer.set_weight(torch.ones(3, 4))
    with pytest.raises(TypeError, match="layer is a ConvTranspose2d, but must be a dense Conv or"):
        sc.nn.PrunedConv.from_dense(hooked(nn.ConvTranspose2d(4, 4, 3)))
    with pytest.raises(ValueError, match="weight is set by a hook and may be out of date"):
        sc.nn.PrunedLinear.from_dense(nn.utils.spectral_norm(nn.Linear(4, 3)))


@each_pair
def test_the_input_has_pytorchs_name(ours, theirs, arguments, x):
    dense = removed(theirs(*arguments), 0.9)
    layer = sc.convert(dense)
    assert isinstance(layer, ours)
    torch.testing.assert_close(layer(input=x), dense(input=x))
