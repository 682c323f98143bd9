"""spconv's tensor, containers, voxelisers and old checkpoints."""

import operator
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from skimconv.compat import spconv
from skimconv.compat.spconv.utils import (
    Point2VoxelCPU2d,
    PointToVoxel,
    gather_features_by_pc_voxel_id,
)


def line(cells, values):
    indices = torch.tensor([[0, cell] for cell in cells]).int()
    return spconv.SparseConvTensor(torch.tensor(values)[:, None].float(), indices, [5], 1)


def test_from_dense_is_channels_last_and_dense_is_contiguous():
    dense = torch.randn(2, 3, 4, 5) * (torch.rand(2, 3, 4, 1) < 0.5)
    x = spconv.SparseConvTensor.from_dense(dense)
    assert torch.equal(x.indices, dense.any(-1).nonzero().int())
    assert (x.spatial_shape, x.spatial_size, x.batch_size) == ([3, 4], 12, 2)
    for found, expected in (x.dense(False), dense), (x.dense(), dense.movedim(-1, 1)):
        assert found.is_contiguous()
        assert torch.equal(found, expected)


def test_scatter_nd_assigns_along_the_leading_axes():
    indices, updates = torch.tensor([[[1, 0]], [[0, -1]]]).int(), torch.arange(1.0, 5).view(2, 2)
    found = spconv.core.scatter_nd(indices, updates.requires_grad_(), [2, 2, 2])
    assert found.tolist() == [[[0, 0], [3, 4]], [[1, 2], [0, 0]]]
    assert torch.equal(torch.autograd.grad(found.square().sum(), updates)[0], 2 * updates)


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([[0.0]], TypeError, "indices is torch.float32"),
        ([[0, 0, 0]], ValueError, "from 1 to 2"),
        ([[0], [1]], ValueError, r"updates has shape \[1, 3\].*\[2, 3\]"),
        ([[2]], ValueError, r"indices holds \[2\]"),
    ],
)
def test_bad_scatters_are_named(indices, error, message):
    with pytest.raises(error, match=message):
        spconv.core.scatter_nd(torch.tensor(indices), torch.ones(1, 3), (2, 3))


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_only_int8_features_are_quantized():
    x = line([1], [2])
    assert not x.is_quantized
    assert x.replace_feature(torch.quantize_per_tensor(x.features, 1, 0, torch.qint8)).is_quantized


def test_only_convolutions_are_sparse_convolutions():
    layers = spconv.SparseInverseConv2d(1, 1, 3, "a"), spconv.SparseMaxPool2d(2), nn.Conv2d(1, 1, 3)
    assert list(map(spconv.modules.is_sparse_conv, layers)) == [True, False, False]


def test_the_synchronised_norm_takes_sparse_and_plain_tensors():
    x, norm = line([3, 1], [1, 5]), spconv.modules.SparseSyncBatchNorm(1, eps=1e-12)
    assert isinstance(norm, nn.SyncBatchNorm)
    for found in norm(x).features, norm(x.features), spconv.SparseSequential(norm)(x).features:
        torch.testing.assert_close(found, torch.tensor([[-1.0], [1.0]]))


def test_features_are_replaced_and_never_assigned():
    x = line([3, 1], [1, 2])
    y = x.replace_feature(torch.ones(7, 3))
    assert y.indices is x.indices
    assert y.indice_dict is x.indice_dict
    with pytest.raises(ValueError, match="replace_feature"):
        x.features = y.features


def test_sums_go_by_row_or_by_site():
    a, b = line([3, 1], [1, 2]), line([0, 3], [10, 20])
    for total in a + b, b.features + a, spconv.AddTable()([a, b]):
        assert total.features.tolist() == [[11], [22]]
    assert spconv.JoinTable()([a, b.minus()]).features.tolist() == [[1, -10], [2, -20]]
    total = spconv.tables.AddTableMisaligned()([a, b])
    assert (total.indices[:, 1].tolist(), total.features.tolist()) == ([0, 1, 3], [[10], [2], [21]])
    assert spconv.functional.sparse_add(a, a).features.tolist() == [[4], [2]]
    a += b
    assert a.features.tolist() == [[11], [22]]
    with pytest.raises(ValueError, match=r"input\[1\] has"):
        spconv.AddTable()([a, line([1], [1])])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": torch.zeros(1, 2).long()}, TypeError, "torch.int32"),
        ({"spatial_shape": [3, 3]}, ValueError, r"must be \[n, 3\]"),
        ({"features": torch.ones(1)}, ValueError, r"must be \[n, C\]"),
        ({"batch_size": 0}, ValueError, "batch_size is 0"),
    ],
)
def test_bad_tensors_are_named(changes, error, message):
    good = {"features": torch.ones(1, 1), "indices": torch.zeros(1, 2).int()}
    with pytest.raises(error, match=message):
        spconv.SparseConvTensor(**good | {"spatial_shape": [3], "batch_size": 1} | changes)


def test_sequential_names_and_routes_its_children():
    branches = spconv.ConcatTable().add(spconv.SparseReLU()).add(spconv.Identity())
    network = spconv.SparseSequential(OrderedDict(first=nn.Hardtanh(-2, 2)), both=branches)
    for child in spconv.AddTable(), spconv.ToDense(), nn.Flatten(0):
        network.add(child)
    assert [name for name, _ in network.named_children()] == ["first", "both", "2", "3", "4"]
    assert network[-4] is branches
    assert network(line([3, 1], [5, -1])).tolist() == [0, -1, 0, 4, 0]
    with pytest.raises(IndexError):
        network[5]
    with pytest.raises(ValueError, match="'both'"):
        network.add(nn.ReLU(), "both")


def test_voxels_keep_their_first_points_and_later_points_join_after_the_cap():
    xs = [2.5, 9.0, 0.5, 1.5, 2.25, torch.nan, 2.75, 0.25]
    points = torch.tensor([[x, 1.5] for x in xs])
    generator = PointToVoxel([1, 1], [0, 0, 3, 2], 2, 2, 2)
    voxels, cells, counts, ids = generator.generate_voxel_with_id(points)
    assert generator.grid_size == [2, 3]
    assert voxels[..., 0].tolist() == [[2.5, 2.25], [0.5, 0.25]]
    assert (cells.tolist(), counts.tolist()) == ([[1, 2], [1, 0]], [2, 2])
    assert ids.tolist() == [0, -1, 1, -1, 0, -1, 0, 1]
    of_points = gather_features_by_pc_voxel_id(torch.tensor([[5], [6]]), ids[:3], invalid_value=9)
    assert of_points.tolist() == [[5], [9], [6]]
    assert generator(points[:3], empty_mean=True)[0][..., 0].tolist() == [[2.5, 2.5], [0.5, 0.5]]
    assert [list(each.shape) for each in generator(points[:0])] == [[0, 2, 2], [0, 2], [0]]
    with pytest.raises(ValueError, match=r"must be \[P, 2\]"):
        generator(torch.ones(4, 3))
    with pytest.raises(ValueError, match="must be positive"):
        PointToVoxel([0], [0, 1], 1, 1, 1)


@pytest.mark.parametrize("layout", ["RSCK", "RSKC"])
def test_old_checkpoints_keep_their_meaning(layout):
    """Channel counts are equal, so that no wrong permutation fails on shape alone."""
    model = spconv.SparseSequential(
        spconv.SubMConv2d(3, 3, 3, bias=False), spconv.SubMConv2d(3, 3, 1), spconv.ToDense()
    )
    wide, pointwise, bias = torch.randn(3, 3, 3, 3), torch.randn(1, 1, 3, 3), torch.randn(3)
    old = {"0.weight": wide, "1.weight": pointwise, "1.bias": bias}
    model.load_state_dict(spconv.convert_checkpoint(old, model, layout))
    assert old["0.weight"] is wide

    x = torch.randn(1, 4, 5, 3)
    weight = wide.permute(3, 2, 0, 1) if layout == "RSCK" else wide.permute(2, 3, 0, 1)
    expected = F.conv2d(x.movedim(-1, 1), weight, padding=1).movedim(1, -1) @ pointwise[0, 0] + bias
    found = model(spconv.SparseConvTensor.from_dense(x))
    torch.testing.assert_close(found, expected.movedim(-1, 1), rtol=1e-4, atol=1e-4)


def test_checkpoints_that_do_not_fit_are_named():
    layer = spconv.SubMConv2d(2, 4, 3)
    with pytest.raises(ValueError, match=r"'weight'\] has shape \[4, 3, 3, 2\].*\[3, 3, 2, 4\]"):
        spconv.convert_checkpoint(layer.state_dict(), layer)
    with pytest.raises(ValueError, match="none of the model's"):
        spconv.convert_checkpoint({"module.weight": layer.weight}, layer)
    with pytest.raises(ValueError, match="layout is 'KRSC'"):
        spconv.convert_checkpoint(layer.state_dict(), layer, "KRSC")


def ones_in_a_line(rows):
    return spconv.SparseConvTensor.from_dense(torch.ones(1, rows, 2))


@pytest.mark.parametrize("rows", [1, 2])
def test_tensors_with_unequal_row_counts_are_not_added(rows):
    x, other = ones_in_a_line(3), ones_in_a_line(rows)
    for add in operator.add, spconv.SubMConv1d(2, 2, 3):
        with pytest.raises(ValueError, match=f"features has {rows} rows"):
            add(x, other)


@pytest.mark.parametrize("wrong", [-2, 2, 5])
def test_voxel_ids_out_of_range_are_named(wrong):
    with pytest.raises(ValueError, match=f"pc_voxel_id holds {wrong}"):
        gather_features_by_pc_voxel_id(torch.ones(2, 3), torch.tensor([-1, 1, wrong]))


def test_arguments_of_the_wrong_type_are_named():
    voxeliser = Point2VoxelCPU2d([1, 1], [0, 0, 4, 4], 2, 5, 2)
    for name, function, argument in [
        ("weight", spconv.SubMConv1d(2, 2, 1).double(), ones_in_a_line(3)),
        ("x", spconv.ToDense(), torch.ones(3, 2)),
        ("index", spconv.SparseSequential(nn.ReLU()).__getitem__, slice(1)),
        ("points", voxeliser.point_to_voxel, torch.ones(3, 2).numpy()),
    ]:
        with pytest.raises(TypeError, match=f"^{name} is"):
            function(argument)


def test_layers_keep_the_options_that_have_no_effect():
    for make in spconv.SparseConv2d, spconv.SubMConv2d, spconv.SparseInverseConv2d:
        assert make(2, 2, 3, indice_key="a", large_kernel_fast_algo=True).large_kernel_fast_algo
