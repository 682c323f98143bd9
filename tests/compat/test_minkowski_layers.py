"""The drop-in's layers one by one: their values, sites, parameters and errors."""

import math

import pytest
import torch
from torch import nn

import skimconv.compat.minkowski as me
from compat.plain_minkowski import matching, moved, offsets, rounded, taps

CROSS = me.RegionType.HYPER_CROSS


def cloud(rank=2, step=1, channels=3, **named):
    cells = torch.randint(-5, 5, (70, rank)) * step
    coords = torch.cat([torch.randint(2, (70, 1)), cells], 1).int()
    features = torch.randn(70, channels, dtype=torch.float64)
    return me.SparseTensor(features, coords, tensor_stride=step, **named)


def sites(x):
    return [tuple(site) for site in x.C.tolist()]


def shapes(layer):
    return {name: list(value.shape) for name, value in layer.state_dict().items()}


WINDOWS = pytest.mark.parametrize(
    ("sizes", "stride", "dilation", "cross"),
    [
        ([3, 2], 1, 2, False),
        ([1, 1], 2, 1, False),
        ([2, 5], 3, 1, False),
        ([3, 5], 2, 1, True),
        ([1, 3], 1, 2, True),
    ],
)


def generator(sizes, stride, dilation, cross):
    return me.KernelGenerator(sizes, stride, dilation, region_type=int(cross), dimension=2)


@WINDOWS
@pytest.mark.parametrize("expands", [False, True])
def test_convolution(sizes, stride, dilation, cross, expands):
    x, all_offsets = cloud(step=2), offsets(sizes, 2 * dilation, cross)
    kernel = generator(sizes, stride, dilation, cross)
    layer = me.MinkowskiConvolution(
        3, 4, bias=True, kernel_generator=kernel, expand_coordinates=expands
    ).double()
    y = layer(x)
    expected = {rounded(site, 2 * stride) for site in sites(x)}
    if expands:
        reached = {moved(site, by) for site in sites(x) for by in all_offsets}
        expected = {site for site in reached if site == rounded(site, 2 * stride)}
    assert sorted(sites(y)) == sorted(expected)
    assert y.tensor_stride == [2 * stride] * 2
    gathered = taps(sites(x), sites(y), all_offsets).double() @ x.F
    torch.testing.assert_close(y.F, (gathered @ layer.kernel).sum(0) + layer.bias)


@WINDOWS
def test_transposes(sizes, stride, dilation, cross):
    x, kernel = cloud(step=6), generator(sizes, stride, dilation, cross)
    all_offsets = offsets(sizes, 6 // stride * dilation, cross)
    layer = me.MinkowskiGenerativeConvolutionTranspose(3, 4, kernel_generator=kernel).double()
    y = layer(x)
    assert set(sites(y)) == {moved(site, by) for site in sites(x) for by in all_offsets}
    spread = taps(sites(y), sites(x), all_offsets).mT.double() @ x.F
    torch.testing.assert_close(y.F, (spread @ layer.kernel).sum(0))
    unpooled = me.MinkowskiPoolingTranspose(-1, -1, kernel_generator=kernel)(x, y)
    torch.testing.assert_close(unpooled.F, spread.sum(0))


@WINDOWS
def test_pooling_and_channelwise_convolution(sizes, stride, dilation, cross):
    x, kernel = cloud(step=2), generator(sizes, stride, dilation, cross)
    layer = me.MinkowskiChannelwiseConvolution(3, kernel_generator=kernel).double()
    y = layer(x)
    matrices = taps(sites(x), sites(y), offsets(sizes, 2 * dilation, cross))
    torch.testing.assert_close(y.F, (matrices.double() @ x.F * layer.kernel[:, None]).sum(0))
    inside = matrices.any(0)
    sums, counts = inside.double() @ x.F, inside.sum(1, keepdim=True)
    maxima = torch.where(inside[:, :, None], x.F, -math.inf).amax(1).where(counts > 0, 0)
    for kind, expected in [
        (me.MinkowskiSumPooling, sums),
        (me.MinkowskiAvgPooling, sums / counts.clamp(min=1)),
        (me.MinkowskiMaxPooling, maxima),
    ]:
        pooled = kind(kernel_generator=kernel)(x)
        assert pooled.coordinate_map_key == y.coordinate_map_key
        torch.testing.assert_close(pooled.F, expected)


def test_each_axis_has_its_own_stride_and_dilation():
    x = cloud()
    layer = me.MinkowskiConvolution(3, 2, 3, torch.tensor([2, 1]), (1, 3), dimension=2).double()
    y = layer(x)
    assert y.tensor_stride == [2, 1]
    assert set(sites(y)) == {(b, i - i % 2, j) for b, i, j in sites(x)}
    matrices = taps(sites(x), sites(y), [(i, 3 * j) for i, j in offsets([3, 3], 1)])
    torch.testing.assert_close(y.F, (matrices.double() @ x.F @ layer.kernel).sum(0))


def test_an_odd_tiling_unpools_to_each_parents_children():
    x = cloud()
    pooled = me.MinkowskiMaxPooling(3, 3, dimension=2)(x)
    y = me.MinkowskiPoolingTranspose(3, 3, dimension=2)(pooled)
    parents = matching(sites(pooled), [rounded(site, 3) for site in sites(x)])
    assert y.coordinate_map_key == x.coordinate_map_key
    assert torch.equal(y.F, parents.double() @ pooled.F)


def test_output_sites_can_be_given():
    x, layer = cloud(step=2), me.MinkowskiConvolution(3, 4, 3, dimension=2).double()
    other = cloud(coordinate_manager=x.coordinate_manager)
    gathered = taps(sites(x), sites(other), offsets([3, 3], 2)).double() @ x.F
    assert gathered.any()
    for given in other, other.coordinate_map_key, other.C:
        y = layer(x, given)
        assert torch.equal(y.C, other.C)
        torch.testing.assert_close(y.F, (gathered @ layer.kernel).sum(0))


def test_a_transpose_finds_the_encoder_after_pruning():
    x = cloud()
    coarse = me.MinkowskiAvgPooling(2, 2, dimension=2)(x)
    keep = coarse.F[:, 0] > 0
    pruned = me.MinkowskiPruning()(coarse, keep)
    assert torch.equal(pruned.C, coarse.C[keep])
    assert pruned.coordinate_map_key.get_key() == ([2, 2], "pruned")
    y = me.MinkowskiConvolutionTranspose(3, 1, 2, 2, dimension=2).double()(pruned)
    assert y.coordinate_map_key == x.coordinate_map_key


def test_two_inputs_of_one_manager_keep_their_own_levels():
    first, pool = cloud(), me.MinkowskiSumPooling(2, 2, dimension=2)
    for x in first, cloud(coordinate_manager=first.coordinate_manager):
        assert set(sites(pool(x))) == {rounded(site, 2) for site in sites(x)}


def test_a_network_runs_on_after_all_is_pruned():
    x = cloud()
    x = me.MinkowskiPruning()(x, torch.zeros(len(x), dtype=torch.bool))
    model = nn.Sequential(
        me.MinkowskiConvolution(3, 4, 3, 2, bias=True, dimension=2),
        me.MinkowskiInstanceNorm(4),
        me.MinkowskiMaxPooling(3, dimension=2),
        me.MinkowskiGenerativeConvolutionTranspose(4, 2, 2, 2, dimension=2),
    ).double()
    y = model(x)
    assert (y.shape, y.C.shape, len(y.decomposed_features)) == ((0, 2), (0, 3), 2)
    (me.MinkowskiGlobalPooling()(y).F.sum() + y.dense((2, 2, 4, 4))[0].sum()).backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_global_pooling_and_broadcasting():
    x = cloud()
    x = me.SparseTensor(x.F, x.C * torch.tensor([2, 1, 1], dtype=torch.int32))  # no sample 1
    samples = [x.features_at(0), x.features_at(2)]
    for kind, reduce in [
        (me.MinkowskiGlobalPooling, torch.mean),
        (me.MinkowskiGlobalAvgPooling, torch.mean),
        (me.MinkowskiGlobalSumPooling, torch.sum),
        (me.MinkowskiGlobalMaxPooling, torch.amax),
    ]:
        y = kind()(x)
        assert (y.C.tolist(), y.tensor_stride) == ([[0, 0, 0], [2, 0, 0]], [0, 0])
        torch.testing.assert_close(y.F, torch.stack([reduce(each, 0) for each in samples]))
    own = y.F[x.C[:, 0] // 2]
    assert torch.equal(me.MinkowskiBroadcast()(x, y).F, own)
    assert torch.equal(me.MinkowskiBroadcastAddition()(x, y).F, x.F + own)
    assert torch.equal(me.MinkowskiBroadcastMultiplication()(x, y).F, x.F * own)
    assert torch.equal(me.MinkowskiBroadcastConcatenation()(x, y).F, torch.cat([x.F, own], 1))
    head = me.MinkowskiConvolution(6, 2, 1, dimension=2).double()
    torch.testing.assert_close(head(me.cat(y, y)).F, y.F.repeat(1, 2) @ head.kernel)


def test_row_wise_layers_take_fields():
    features, layer = torch.randn(5, 3), me.MinkowskiSinusoidal(3, 4)
    field = me.TensorField(features, torch.rand(5, 3))
    y = me.MinkowskiLeakyReLU(0.5)(layer(field))
    waves = layer.coef * torch.sin(features @ layer.kernel + layer.bias)
    assert isinstance(y, me.TensorField)
    torch.testing.assert_close(y.F, torch.maximum(waves, waves / 2))
    assert torch.equal(me.MinkowskiFunctional.softmax(field, dim=1).F, features.softmax(1))
    assert not me.MinkowskiDropout(1.0)(field).F.any()
    assert len(me.MinkowskiToSparseTensor()(y)) == 1


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (
            me.MinkowskiConvolution(2, 5, (3, 2, 1), bias=True, dimension=3),
            {"kernel": [6, 2, 5], "bias": [1, 5]},
        ),
        (me.MinkowskiConvolution(2, 5, 1, dimension=3), {"kernel": [2, 5]}),
        (me.MinkowskiConvolution(2, 5, 1, 2, dimension=3), {"kernel": [1, 2, 5]}),
        (me.MinkowskiConvolution(2, 5, 1, 2, dimension=1), {"kernel": [2, 5]}),
        (me.MinkowskiConvolutionTranspose(2, 5, 2, 2, dimension=3), {"kernel": [8, 2, 5]}),
        (me.MinkowskiGenerativeConvolutionTranspose(2, 5, 4, dimension=2), {"kernel": [16, 2, 5]}),
        (
            me.MinkowskiDepthwiseConvolution(5, 7, bias=True, dimension=2),
            {"kernel": [49, 5], "bias": [1, 5]},
        ),
        (me.MinkowskiInstanceNorm(5), {"weight": [1, 5], "bias": [1, 5]}),
        (me.MinkowskiLinear(2, 5), {"linear.weight": [5, 2], "linear.bias": [5]}),
        (me.MinkowskiPReLU(5), {"module.weight": [5]}),
        (me.MinkowskiSinusoidal(2, 5), {"kernel": [2, 5], "bias": [1, 5], "coef": [1, 5]}),
        (me.MinkowskiBatchNorm(5), shapes(nn.ModuleDict({"bn": nn.BatchNorm1d(5)}))),
        (me.MinkowskiSyncBatchNorm(5), shapes(nn.ModuleDict({"bn": nn.BatchNorm1d(5)}))),
    ],
)
def test_checkpoints(layer, expected):
    assert shapes(layer) == expected


def test_a_classifier_of_points():
    class Classifier(me.MinkowskiNetwork):
        def __init__(self, rank):
            super().__init__(rank)
            self.embed = me.MinkowskiLinear(3, 4)
            self.conv = me.MinkowskiConvolution(4, 4, 3, 3, dimension=self.D)
            self.head = nn.Sequential(me.MinkowskiGlobalMaxPooling(), me.MinkowskiToFeature())

        def forward(self, field):
            return self.head(self.conv(self.embed(field).sparse()).cat_slice(field))

    model, clouds, features = Classifier(2), torch.randn(2, 30, 2) * 4, torch.randn(2, 30, 3)

    def scores(samples):
        points, rows = me.utils.sparse_collate(
            clouds[samples], features[samples], dtype=torch.float
        )
        return model(me.TensorField(rows, points))

    torch.testing.assert_close(scores([0, 1]), torch.cat([scores([0]), scores([1])]))
    assert torch.equal(scores([0, 1])[:, 4:], features.amax(1))


def test_conversion_to_sync_batch_norm():
    block = me.modules.resnet_block.BasicBlock(3, 3, bn_momentum=0.3, dimension=2)
    norm = me.MinkowskiSyncBatchNorm.convert_sync_batchnorm(block).norm2.bn
    assert (type(norm), norm.momentum) == (nn.SyncBatchNorm, 0.3)


@pytest.mark.parametrize(
    ("kind", "channels"),
    [
        (me.MinkowskiConvolution, 16),
        (me.MinkowskiConvolutionTranspose, 64),
        (me.MinkowskiGenerativeConvolutionTranspose, 64),
    ],
)
def test_initial_values(kind, channels):
    layer = kind(16, 64, 3, dimension=2)
    assert layer.kernel.abs().max().item() == pytest.approx((9 * channels) ** -0.5, rel=0.01)
    assert isinstance(layer, me.MinkowskiConvolution) == (kind is me.MinkowskiConvolution)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    model = nn.Sequential(
        me.MinkowskiConvolution(3, 4, 3, 2, bias=True, dimension=2),
        me.MinkowskiInstanceNorm(4),
        me.MinkowskiPoolingTranspose(2, 2, dimension=2),
        me.MinkowskiConvolution(4, 2, 1, dimension=2),
    )
    x = cloud().float()
    with torch.autocast(x.device.type, dtype):
        y = model(x)
    assert y.dtype == dtype
    torch.testing.assert_close(y.F.float(), model(x).F, atol=0.05, rtol=0)


def conv(*arguments, **named):
    return me.MinkowskiConvolution(3, 4, *arguments, **{"dimension": 2, **named}).double()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: conv(), ValueError, "kernel_size is -1"),
        (lambda x: conv(3, dimension=None), TypeError, "dimension is None"),
        (lambda x: conv((3, 3, 3)), ValueError, "kernel_size is .* 2 spatial axes"),
        (conv(3, dimension=3), ValueError, "input has 2 spatial axes"),
        (lambda x: conv(3)(x.F), TypeError, "input is a torch.Tensor"),
        (lambda x: conv(3)(me.cat(x, x)), ValueError, "input has 6 channels"),
        (lambda x: conv(3)(x, cloud()), ValueError, "another coordinate manager"),
        (lambda x: conv(3)(x, [1, 2]), TypeError, "must be a CoordinateMapKey"),
        (lambda x: conv(3)(me.MinkowskiGlobalPooling()(x)), ValueError, r"stride \[0, 0\]"),
        (lambda x: me.KernelGenerator(2, region_type=CROSS, dimension=2), ValueError, "odd"),
        (lambda x: me.KernelGenerator(3, region_type=2, dimension=2), ValueError, "is CUSTOM"),
        (lambda x: me.KernelGenerator(3, region_type=3, dimension=2), ValueError, "region_type"),
        (lambda x: me.KernelGenerator(3, axis_types=[0, 1], dimension=2), ValueError, "axis_types"),
        (me.MinkowskiPoolingTranspose(2, 2, dimension=2), ValueError, "a multiple"),
        (lambda x: me.MinkowskiPruning()(x, x.F[:, 0]), TypeError, "mask is torch.float64"),
        (lambda x: me.MinkowskiPruning()(x, x.F[1:, 0] > 0), ValueError, "mask has shape"),
        (lambda x: me.MinkowskiBroadcast()(x, x), ValueError, "one in each"),
        (lambda x: me.MinkowskiReLU()(x.F), TypeError, "SparseTensor or TensorField"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(cloud())
