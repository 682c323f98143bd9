"""Sparse operands, and checks of a whole convolution or pooling against a dense one.

Grids are filled and read here with plain indexing, not with the library's conversions.
"""

import math

import torch
import torch.nn.functional as F

import skimconv as sc
from support import reference
from support.compare import assert_exact
from support.tensors import integers


def random_coords(batch, shape, rows):
    """Distinct and in no order."""
    keys = torch.randperm(batch * math.prod(shape))[:rows]
    return torch.stack(torch.unravel_index(keys, (batch, *shape)), 1)


def random_sparse(shape, channels, share=0.3, batch=2, dtype=torch.float32, most=3):
    coords = random_coords(batch, shape, math.ceil(share * batch * math.prod(shape)))
    features = integers(len(coords), channels, dtype=dtype, most=most)
    return sc.SparseTensor(features, coords, shape, batch)


def listed(values, cells, shape):
    """One channel of one sample."""
    coords = torch.tensor([(0, *cell) for cell in cells])
    return sc.SparseTensor(torch.tensor(values, dtype=torch.float32)[:, None], coords, shape)


def with_grad(x):
    return x.with_features(x.features.detach().requires_grad_())


def spread(rows, sites, fill=0.0):
    """float64 [N, C, *spatial] with `rows` at those sites."""
    shape = sites.batch_size, *sites.spatial_shape, rows.shape[1]
    grid = torch.full(shape, fill, dtype=torch.float64)
    return grid.index_put(tuple(sites.coords.T), rows.double()).movedim(-1, 1)


def occupied(x):
    return spread(torch.ones(len(x.features), 1), x)


def rows_at(dense, sites):
    return torch.as_tensor(dense).movedim(1, -1)[tuple(sites.coords.T)]


def assert_rounded(actual, expected):
    """Sums of integers are exact until they are stored."""
    assert_exact(actual, torch.as_tensor(expected).to(actual.dtype))


def check_conv(x, weight, bias=None, *, transposed=False, sites=None, prepare=None, **options):
    """Sites, result and all gradients, exactly. `prepare` lays out the output's gradient."""
    name = "conv_transpose" if transposed else "conv"
    is_pruned = isinstance(weight, sc.PrunedWeight)
    x, values = with_grad(x), (weight.values if is_pruned else weight).detach().requires_grad_()
    bias = None if bias is None else bias.detach().requires_grad_()
    weight = weight.with_values(values) if is_pruned else values
    y = getattr(sc, name)(x, weight, bias, sites=sites, **options)

    dense_x, dense_weight = spread(x.features, x), weight.to_dense() if is_pruned else weight
    expected = getattr(reference, name)(dense_x, dense_weight, bias, **options)
    assert y.dense_shape == expected.shape
    if sites is None:
        window = torch.ones(1, 1, *weight.shape[2:])
        reached = getattr(reference, name)(occupied(x), window, **options | {"groups": 1})
        assert torch.equal(y.coords, torch.as_tensor(reached[:, 0]).nonzero())
    else:
        assert torch.equal(y.coords, sites.coords)
    assert y.dtype == x.dtype
    assert y.features.is_contiguous()
    assert_rounded(y.features, rows_at(expected, y))

    grad = integers(*y.features.shape, dtype=y.dtype, most=2)
    y.features.backward(grad if prepare is None else prepare(grad))
    gradients = getattr(reference, f"{name}_gradients")
    of_x, of_weight, of_bias = gradients(spread(grad, y), dense_x, dense_weight, **options)
    assert_rounded(x.features.grad, rows_at(of_x, x))
    of_weight = torch.as_tensor(of_weight)
    assert_rounded(values.grad, of_weight[tuple(weight.indices)] if is_pruned else of_weight)
    if bias is not None:
        assert_rounded(bias.grad, of_bias)
    return y


def check_pool(kind, x, kernel, stride=None, padding=0, ceil_mode=False):
    """Against PyTorch on a grid whose empty cells cannot count. The features have many ties."""
    x, twin, rank = with_grad(x), x.features.detach().double().requires_grad_(), x.rank
    window, options = (kernel, stride, padding), {"ceil_mode": ceil_mode}
    y = getattr(sc, f"{kind}_pool")(x, *window, **options)
    maxima, sums = getattr(F, f"max_pool{rank}d"), getattr(F, f"avg_pool{rank}d")
    assert torch.equal(y.coords, maxima(occupied(x), *window, **options)[:, 0].nonzero())
    if kind == "max":
        dense = maxima(spread(twin, x, -math.inf), *window, **options)
        expected = rows_at(dense, y)
    else:
        dense = sums(spread(twin, x), *window, **options)
        expected = rows_at(dense, y) / rows_at(sums(occupied(x), *window, **options), y)
    assert y.dense_shape == dense.shape
    grad = integers(*expected.shape, dtype=y.dtype)
    y.features.backward(grad)
    expected.backward(grad.double())
    torch.testing.assert_close(y.features, expected.to(y.dtype))
    torch.testing.assert_close(x.features.grad, twin.grad.to(y.dtype))
