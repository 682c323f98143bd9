"""What works on whole samples of a `SparseTensor`: gates, norms, stochastic depth and batching."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.data import DataLoader

import skimconv as sc
from skimconv.operands.reduce import reduce_rows
from sparse.checks import occupied, random_sparse, rows_at, spread, with_grad
from support.compare import assert_exact
from support.tensors import integers


def batch_with_a_gap(channels=6, dtype=torch.float64):
    """Rows in no order, and none in sample 1 of 4."""
    x = random_sparse((5, 6), channels, batch=4)
    x = x.drop(x.coords[:, 0] == 1)
    return with_grad(x.with_features(torch.randn_like(x.features, dtype=dtype) + x.coords[:, :1]))


def assert_same_with_gradients(found, expected, inputs):
    grad = torch.randn_like(expected)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (found, expected)))


def test_a_gate_from_each_samples_mean():
    x = batch_with_a_gap()
    y, dense = x * x.broadcast(sc.global_pool(x)), spread(x.features, x)
    means = dense.sum((2, 3), keepdim=True) / occupied(x).sum((2, 3), keepdim=True).clamp(min=1)
    assert y.sites is x.sites
    assert_same_with_gradients(y.features, rows_at(dense * means, x), x.features)


@pytest.mark.parametrize(
    "shape", [(4, 1, 1, 1), (4, 6, 1, 1), (1, 6, 1, 1), (1, 1, 1, 1), (1, 6, 5, 6), (4, 1, 1, 6)]
)
@pytest.mark.parametrize("combine", [lambda x, t: x * t, lambda x, t: t - x, torch.div])
def test_a_tensor_with_all_axes_meets_the_dense_tensor(shape, combine):
    x, other = batch_with_a_gap(), (1 + torch.rand(shape).double()).requires_grad_()
    expected = rows_at(combine(spread(x.features, x), other), x)
    assert_same_with_gradients(combine(x, other).features, expected, (x.features, other))


@pytest.mark.parametrize("shape", [(6,), (4, 1, 1, 1), (1, 6, 1, 6)])
def test_operators_with_a_plain_tensor_compile(shape):
    def results(features, coords, t):
        x = sc.SparseTensor(features, coords, (5, 6), 4)
        return torch.cat([x + t, t + x, x - t, t - x, x * t, t * x, x / t], 1).features

    x, other = batch_with_a_gap(), (1 + torch.rand(shape).double()).requires_grad_()
    torch.compiler.reset()
    compiled = torch.compile(results, fullgraph=True, backend="aot_eager")
    found, expected = (each(x.features, x.coords, other) for each in (compiled, results))
    assert_same_with_gradients(found, expected, (x.features, other))


def test_the_gradient_of_a_broadcast_operand_needs_no_grid():
    coords = torch.tensor([[0, 1, 2, 3], [1, 5, 6, 3], [1, 9, 9, 0]])
    x = sc.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]]), coords, (2**24, 2**24, 4))
    by_height = torch.ones(1, 1, 1, 1, 4, requires_grad=True)
    (x * by_height).features.sum().backward()
    assert by_height.grad.flatten().tolist() == [4, 0, 0, 3]


def one_flag_for_each_sample(x):
    """It asks of `x` what timm's `DropPath` and torchvision's `StochasticDepth` do."""
    flags = x.new_empty([x.shape[0], *[1] * (x.ndim - 1)]).bernoulli_(0.5)
    return x.div(0.5) * flags


@pytest.mark.parametrize("grid", [(7,), (3, 4), (2, 3, 2)])
@pytest.mark.parametrize("rows", [8, 30], ids=["as many rows as samples", "more"])
def test_stochastic_depth_drops_whole_samples(grid, rows):
    x = random_sparse(grid, 8, share=1, batch=8).select(torch.arange(rows))
    found = []
    for each in x, x.to_dense():
        torch.manual_seed(1)
        found.append(one_flag_for_each_sample(each))
    assert 0 < found[0].features.count_nonzero() < x.features.count_nonzero()
    assert_exact(found[0].to_dense(), found[1])


def sample_by_sample(layer, x):
    """A dense layer on each sample's rows, as [1, C, n]."""
    y, samples = torch.zeros_like(x.features), x.coords[:, 0]
    for sample in samples.unique():
        y[samples == sample] = layer(x.features[samples == sample].T[None])[0].T
    return y


@pytest.mark.parametrize(
    ("make", "make_dense"),
    [
        (lambda: nn.GroupNorm(1, 6), None),
        (lambda: nn.GroupNorm(3, 6, eps=0.1), None),
        (lambda: nn.GroupNorm(6, 6, affine=False), None),
        (lambda: sc.nn.InstanceNorm(6), lambda: nn.InstanceNorm1d(6)),
        (
            lambda: sc.nn.InstanceNorm(6, 0.1, affine=True),
            lambda: nn.InstanceNorm1d(6, 0.1, 0, True),
        ),
    ],
)
def test_norms_take_each_samples_sites(make, make_dense):
    x, layer = batch_with_a_gap(), make().double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    dense, parameters = (make_dense or make)(), dict(layer.named_parameters())
    expected = sample_by_sample(lambda x: torch.func.functional_call(dense, parameters, x), x)
    y = layer(x)
    assert y.sites is x.sites
    assert_same_with_gradients(y.features, expected, [x.features, *parameters.values()])


def test_running_statistics_are_the_dense_layers_and_leave_out_empty_samples():
    dense_x = torch.randn(3, 4, 5, 6) * 2 + 1
    mask = torch.tensor([1, 0, 1])[:, None, None].expand(3, 5, 6)
    x, options = sc.SparseTensor.from_dense(dense_x, mask), {"track_running_stats": True}
    ours, theirs = sc.nn.InstanceNorm(4, **options), nn.InstanceNorm2d(4, **options)
    on_dense = copy.deepcopy(ours)
    for training in True, True, False:
        expected = theirs.train(training)(dense_x[::2])
        assert_close(ours.train(training)(x).to_dense()[::2], expected)
        assert_close(on_dense.train(training)(dense_x[::2]), expected)
        ours(x.select(torch.arange(0)))
        assert_close(ours.state_dict(), theirs.state_dict())


def test_a_lone_site_gives_the_bias_and_nan_stays_in_its_sample():
    features = torch.tensor([[3.0, 4], [torch.nan, 1], [5, 3]])
    x = sc.SparseTensor(features, torch.tensor([[0, 0], [1, 0], [1, 1]]), [2])
    expected = torch.tensor([[7.0, 8], [torch.nan, 7], [torch.nan, 9]])
    y = F.instance_norm(x, bias=torch.tensor([7.0, 8]))
    assert_close(y.features, expected, equal_nan=True)


@pytest.mark.parametrize(("dtype", "offset"), [(torch.bfloat16, 10), (torch.float32, 1000)])
def test_norms_do_not_cancel_or_sum_in_16_bits(dtype, offset):
    x = random_sparse((60, 60), 4, share=0.9)
    x = x.with_features((torch.randn_like(x.features) + offset).to(dtype))
    y, expected = nn.GroupNorm(2, 4)(x), sample_by_sample(nn.GroupNorm(2, 4).double(), x.double())
    assert_close(y.features, expected.to(dtype), rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_a_traced_reduction_holds_for_another_number_of_rows(reduce):
    def pooled(features, places):
        return reduce_rows(features, places, 3, reduce)

    traced = make_fx(pooled, tracing_mode="symbolic")(integers(7, 4), torch.randint(3, [7]))
    others = integers(20, 4), torch.randint(2, [20])
    assert_exact(traced(*others), pooled(*others))


def test_clouds_voxelised_apart_come_as_one_batch_from_a_loader():
    clouds = [torch.rand(40, 2) * torch.tensor(sides) for sides in [(9, 2), (3, 7), (1, 1)]]
    parts = [sc.voxelize(cloud, 1)[0] for cloud in clouds]
    (x,) = DataLoader(parts, batch_size=3, collate_fn=torch.cat)
    assert x.dense_shape == (3, 2, parts[0].spatial_shape[0], parts[1].spatial_shape[1])
    for found, part in zip(x.unbind(), parts, strict=True):
        assert_close((found.coords, found.features), (part.coords, part.features), rtol=0, atol=0)


def test_batches_of_several_samples_on_different_grids():
    a, b = random_sparse((2, 6), 3), random_sparse((5, 4), 3, batch=3)
    padded = F.pad(a.to_dense(), (0, 0, 0, 3)), F.pad(b.to_dense(), (0, 2))
    assert_exact(torch.cat([a, b]).to_dense(), torch.cat(padded))
