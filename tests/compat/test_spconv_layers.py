"""spconv's layers against dense PyTorch, and the rules of `indice_key`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from skimconv.backends.llvm.sparse import neighbours
from skimconv.compat import spconv

SHAPE = (7, 8, 9)


def scattered(shape=SHAPE, channels=4, density=0.2):
    """Two samples with their rows shuffled together."""
    indices = (torch.rand(2, *shape) < density).nonzero().int()
    indices = indices[torch.randperm(len(indices))]
    features = torch.randn(len(indices), channels, requires_grad=True)
    return spconv.SparseConvTensor(features, indices, shape, 2)


def occupancy(x):
    return x.replace_feature(torch.ones(len(x.indices), 1)).dense()


def transposed_weight(layer):
    return torch.cat([part.movedim(-1, 0) for part in layer.weight.chunk(layer.groups)])


def assert_matches(y, dense, active, leaves):
    """`y` has the sites in `active`, and there the values and the gradients of `dense`."""
    assert len(y.indices) == active.count_nonzero() > 0
    assert torch.equal(occupancy(y), (active > 0).float())
    found, expected = y.dense(), dense * (active > 0)
    torch.testing.assert_close(found, expected)
    upstream = torch.randn_like(found)
    gradients = (torch.autograd.grad(each, leaves, upstream) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("backend")
class TestAgainstDense:
    @pytest.mark.parametrize(("kernel", "dilation", "groups"), [(3, 1, 1), (5, 1, 2), (3, 2, 4)])
    def test_submanifold_ignores_stride_and_padding(self, kernel, dilation, groups):
        x, layer = scattered(), spconv.SubMConv3d(4, 8, kernel, 2, 1, dilation, groups)
        y, weight = layer(x), layer.weight.movedim(-1, 1)
        assert y.indices is x.indices
        dense = F.conv3d(x.dense(), weight, layer.bias, 1, kernel // 2 * dilation, dilation, groups)
        assert_matches(y, dense, occupancy(x), [x.features, *layer.parameters()])

    @pytest.mark.parametrize(
        "geometry", [(3, 2, (0, 1, 1), 1), ((3, 1, 1), (2, 1, 1), 0, 1), (2, 1, 1, 2), (1, 2, 0, 1)]
    )
    @pytest.mark.parametrize("groups", [1, 2])
    def test_regular_and_its_inverse(self, geometry, groups):
        x, down = scattered(), spconv.SparseConv3d(4, 8, *geometry, groups, indice_key="down")
        y, options = down(x), geometry[1:]
        dense = F.conv3d(x.dense(), down.weight.movedim(-1, 1), down.bias, *options, groups)
        active = F.conv3d(occupancy(x), torch.ones(1, 1, *down.kernel_size), None, *options)
        assert_matches(y, dense, active, [x.features, *down.parameters()])
        if geometry[0] == 1:
            return  # an inverse of this size restores nothing
        y = y.replace_feature(y.features.detach().requires_grad_())
        up = spconv.SparseInverseConv3d(8, 4, geometry[0], "down", groups=groups)
        back = up(y)
        assert torch.equal(back.indices, x.indices)
        stride, padding, dilation = options
        shortest = spconv.ops.get_deconv_output_size(
            y.spatial_shape, down.kernel_size, down.stride, down.padding, down.dilation, [0] * 3
        )
        extra = np.subtract(SHAPE, shortest) - np.subtract(down.kernel_size, 1) * (dilation - 1)
        weight, extra = transposed_weight(up), extra.tolist()
        dense = F.conv_transpose3d(
            y.dense(), weight, up.bias, stride, padding, extra, groups, dilation
        )
        assert_matches(back, dense, occupancy(x), [y.features, *up.parameters()])

    @pytest.mark.parametrize(("dilation", "groups"), [(1, 2), (2, 1)])
    def test_transposed_loses_what_dilation_adds_and_has_an_inverse(self, dilation, groups):
        x = scattered((6, 7))
        up = spconv.SparseConvTranspose2d(4, 8, 3, 2, 1, dilation, groups, indice_key="up")
        y = up(x)
        assert y.spatial_shape == [11, 13]
        weight, ones = transposed_weight(up), torch.ones(1, 1, 3, 3)
        dense = F.conv_transpose2d(x.dense(), weight, up.bias, 2, 1, 0, groups, dilation)
        active = F.conv_transpose2d(occupancy(x), ones, None, 2, 1, dilation=dilation)
        assert_matches(y, dense[..., :11, :13], active[..., :11, :13], [x.features, up.weight])

        y = y.replace_feature(y.features.detach().requires_grad_())
        down = spconv.SparseInverseConv2d(8, 4, 3, "up")
        whole = F.pad(y.dense(), (0, 2 * dilation - 2) * 2)
        dense = F.conv2d(whole, down.weight.movedim(-1, 1), down.bias, 2, 1, dilation)
        assert_matches(down(y), dense, occupancy(x), [y.features, down.weight])

    def test_pooling(self):
        x = scattered()
        counts = F.avg_pool3d(occupancy(x), 3, 2, 1, divisor_override=1)
        maxima = F.max_pool3d(x.dense(), 3, 2, 1).relu()
        assert_matches(spconv.SparseMaxPool3d(3, 2, 1)(x), maxima, counts, [x.features])
        means = F.avg_pool3d(x.dense(), 3, 2, 1, divisor_override=1) / counts.clamp(min=1)
        assert_matches(spconv.SparseAvgPool3d(3, 2, 1)(x), means, counts, [x.features])

    def test_submanifold_pooling_ignores_stride_and_padding(self):
        x, options = scattered(), {"stride": 2, "subm": True}
        y = spconv.pool.SparseMaxPool(3, 3, dilation=2, **options)(x)
        assert torch.equal(y.indices, x.indices)
        maxima = F.max_pool3d(F.pad(x.dense(), [2] * 6), 3, 1, dilation=2).relu()
        assert_matches(y, maxima, occupancy(x), [x.features])
        sums, counts = (F.avg_pool3d(each, 3, 1, 1) for each in (x.dense(), occupancy(x)))
        y = spconv.pool.SparseAvgPool(3, 3, **options)(x)
        assert_matches(y, sums / counts.clamp(min=1e-9), occupancy(x), [x.features])

    def test_a_network_without_sites_gives_every_parameter_a_gradient(self):
        network = spconv.SparseSequential(
            spconv.SubMConv3d(4, 8, 3, indice_key="a"),
            nn.BatchNorm1d(8),
            spconv.SparseMaxPool3d(2, indice_key="b"),
            nn.ReLU(),
            spconv.SparseInverseConv3d(8, 4, 2, "b"),
            spconv.SubMConv3d(4, 2, 1),
            spconv.ToDense(),
        )
        y = network(scattered(density=0))
        assert y.shape == (2, 2, *SHAPE)
        assert not any(g.any() for g in torch.autograd.grad(y.sum(), [*network.parameters()]))
        assert network[1].running_var.isfinite().all()


def line(*values):
    indices = torch.tensor([[0, at] for at in range(len(values))]).int()
    return spconv.SparseConvTensor(torch.tensor(values)[:, None], indices, [len(values)], 2)


def test_max_pooling_starts_at_zero_and_skips_nan_but_global_pooling_does_not():
    y = spconv.SparseMaxPool1d(2)(line(-3.0, -1.0, torch.nan, 2.0))
    assert y.features.tolist() == [[0], [2]]
    assert spconv.SparseGlobalMaxPool()(line(-3.0, -1.0)).tolist() == [[-1], [0]]
    assert spconv.SparseGlobalAvgPool()(line(-3.0, -1.0)).tolist() == [[-2], [0]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: spconv.SubMConv1d(2, 3, 1, padding=1, bias=False),
        lambda: spconv.SparseConv1d(2, 3, 1, bias=False),
        lambda: spconv.SparseConvTranspose1d(2, 3, 1, bias=False),
        lambda: spconv.SparseInverseConv1d(2, 3, 1, "unknown", bias=False),
    ],
)
def test_kernel_1_reads_its_weight_as_in_by_out_and_ignores_the_sites(make):
    layer = make()
    layer.load_state_dict({"weight": torch.arange(1.0, 7).view(3, 1, 2)})
    x = line(0.0, 0.0, 0.0).replace_feature(torch.tensor([[1.0, 0.0]]))
    assert layer(x).features.tolist() == [[1, 2, 3]]


def test_kernel_1_with_groups_reads_its_weight_as_declared():
    x, layer = scattered(), spconv.SubMConv3d(4, 6, 1, groups=2)
    dense = F.conv3d(x.dense(), layer.weight.movedim(-1, 1), layer.bias, groups=2)
    assert_matches(layer(x), dense, occupancy(x), [x.features, layer.weight])


def test_add_input_and_the_voxel_count():
    x, layer = scattered(), spconv.SparseConv3d(4, 4, np.array([3, 3, 3]), record_voxel_count=True)
    y = layer(x)
    torch.testing.assert_close(layer(x, add_input=y).features, 2 * y.features)
    layer(x.select_by_index(torch.arange(3)))
    assert layer.state_dict()["max_num_voxels_during_training"].tolist() == [len(y.indices)]


def test_a_checkpoint_may_lack_the_voxel_count_but_nothing_else():
    def network(**options):
        layers = spconv.SparseConv3d(4, 4, 3, **options), spconv.SparseMaxPool3d(2, **options)
        return spconv.SparseSequential(*layers)

    counting, state = network(record_voxel_count=True), network().state_dict()
    counting(scattered())
    counting.load_state_dict(state)
    assert list(state) == ["0.weight", "0.bias"]
    assert torch.equal(counting[0].weight, state["0.weight"])
    assert [layer.get_max_num_voxels().item() for layer in counting] == [0, 0]
    counting.load_state_dict(state | {"1.max_num_voxels_during_training": torch.tensor([7])})
    assert counting[1].get_max_num_voxels().item() == 7
    with pytest.raises(RuntimeError, match=r'Missing key.*"0\.bias"\.'):
        counting.load_state_dict({"0.weight": state["0.weight"]})


def test_pools_of_any_rank_are_the_bases_of_the_others():
    x = scattered()
    for base, kind in (
        (spconv.pool.SparseMaxPool, spconv.SparseMaxPool3d),
        (spconv.pool.SparseAvgPool, spconv.SparseAvgPool3d),
    ):
        assert issubclass(kind, base)
        assert torch.equal(base(3)(x).dense(), kind(3, 1)(x).dense())
        assert torch.equal(base(3, 2, None)(x).dense(), kind(2)(x).dense())


def test_keys_travel_with_the_output_only():
    x = scattered()
    y = spconv.SparseConv3d(4, 4, 2, 2, indice_key="down")(x)
    assert x.indice_dict == {}
    entry = y.find_indice_pair("down")
    assert (entry.spatial_shape, entry.out_spatial_shape) == (list(SHAPE), [3, 4, 4])
    assert torch.equal(entry.indices, x.indices)
    assert torch.equal(entry.out_indices, y.indices)


def test_maps_are_built_once_for_the_same_sites(monkeypatch, llvm):
    built, find = [], neighbours.find
    monkeypatch.setattr(neighbours, "find", lambda *args: built.append(1) or find(*args))
    layer = spconv.SubMConv3d(4, 4, 3, indice_key="a")
    y = layer(spconv.SparseReLU()(layer(scattered())))
    layer(spconv.SparseConvTensor(y.features, y.indices, SHAPE, 2, indice_dict=y.indice_dict))
    assert len(built) == 1


@pytest.mark.parametrize("edit", ["in place", "through numpy", "assigned", "new shape"])
def test_edited_sites_are_seen(edit):
    layer = spconv.SubMConv3d(4, 4, 3)
    x = layer(scattered((4, 4, 4), density=0.5))
    x.spatial_shape = [8, 8, 8]
    if edit != "new shape":
        layer(x)
    if edit == "in place":
        x.indices[:, 1:] *= 2
    elif edit == "through numpy":
        x.indices.numpy()[:, 1:] *= 2
    elif edit == "assigned":
        indices, x = x.indices[:5], x.replace_feature(x.features[:5])
        x.indices = indices
    fresh = spconv.SparseConvTensor(x.features, x.indices.clone(), [8, 8, 8], 2)
    for module in layer, spconv.SparseMaxPool3d(2):
        assert torch.equal(module(x).dense(), module(fresh).dense())


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (lambda s: [s.SubMConv3d(4, 4, 2)], r"\[2, 2, 2\], but must be odd"),
        (lambda s: [s.pool.SparseMaxPool(3, 2, subm=True)], "but must be odd"),
        (lambda s: [s.SubMConv3d(5, 4, 3)], r"takes \[n, 5\]"),
        (lambda s: [s.SubMConv2d(4, 4, 3)], "this layer has 2 axes"),
        (lambda s: [s.SparseConv3d(4, 4, 1, padding=1)], "padding is 1"),
        (lambda s: [s.SparseConv3d(4, 6, 3, groups=4)], "groups is 4"),
        (lambda s: [s.SparseConv3d(4, 4, 9)], "the kernel must fit"),
        (lambda s: [s.SparseInverseConv3d(4, 4, 3, "a")], "that of an earlier layer"),
        (lambda s: [s.SparseMaxPool3d(2, indice_key="a")] * 2, "a key of its own"),
        (
            lambda s: [s.SubMConv3d(4, 4, k, indice_key="a") for k in (3, 5)],
            r"kernel_size is \[3, 3, 3\]",
        ),
        (
            lambda s: [s.SubMConv3d(4, 4, 3, indice_key="a"), s.SparseInverseConv3d(4, 4, 3, "a")],
            "kind is submanifold",
        ),
        (
            lambda s: [
                s.SparseMaxPool3d(2, indice_key="a"),
                s.SparseMaxPool3d(2),
                s.SparseInverseConv3d(4, 4, 2, "a"),
            ],
            r"spatial_shape is \[3, 4, 4\]",
        ),
    ],
)
def test_bad_layers_are_named(layers, message):
    with pytest.raises(ValueError, match=message):
        spconv.SparseSequential(*layers(spconv))(scattered())


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[0, 1], [0, 2]], r"\[1\] is \[0, 2\]"),
        ([[0, 1]], "2 rows"),
    ],
)
def test_bad_sites_are_named(rows, message):
    x = line(1.0, 2.0)
    x.indices = torch.tensor(rows).int()
    with pytest.raises(ValueError, match=message):
        spconv.SubMConv1d(1, 1, 3)(x)
