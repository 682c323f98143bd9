"""The drop-in's tensors, fields and coordinate manager."""

import copy
import dataclasses
import gc
import operator
import pickle
import weakref

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import skimconv.compat.minkowski as me
from compat.plain_minkowski import offsets, rounded, taps

Mode = me.SparseTensorQuantizationMode
COORDS = torch.tensor([[2, 4, -2], [0, 0, 6], [2, -8, 0], [0, 2, 6]], dtype=torch.int32)
LOWEST, HIGHEST = -(2**31), 2**31 - 1


def tensor(**named):
    return me.SparseTensor(torch.arange(8.0).view(4, 2), COORDS, **named)


def field(**named):
    points = torch.tensor([[0, 0.5, -0.5], [1, 3.2, 0.1], [0, 0.9, -0.1]])
    return me.TensorField(torch.tensor([[1.0], [2.0], [5.0]]), points, **named)


def sites(x):
    return [tuple(site) for site in x.C.tolist()]


def on_a_line(places, stride=1, manager=None):
    coords = torch.tensor([[0, place] for place in places], dtype=torch.int32)
    return me.SparseTensor(torch.ones(len(places), 1), coords, stride, None, manager)


def test_a_strided_layer_does_not_land_on_another_union():
    fine = on_a_line([0, 1])
    manager = fine.coordinate_manager
    coarse = on_a_line([20], 2, manager) + on_a_line([30], 2, manager)
    pooled = me.MinkowskiSumPooling(2, 2, dimension=1)(fine + on_a_line([5], 1, manager))
    assert sites(coarse) == [(0, 20), (0, 30)]
    assert (sites(pooled), pooled.F.tolist()) == ([(0, 0), (0, 4)], [[2], [1]])


def test_operands_meet_at_the_finer_tensor_stride():
    coarse = on_a_line([4, -4], 4)
    total = coarse + on_a_line([2, 4], 2, coarse.coordinate_manager)
    assert (sites(total), total.F.tolist()) == ([(0, 4), (0, -4), (0, 2)], [[2], [1], [1]])
    assert total.tensor_stride == [2]
    for other in on_a_line([3], 3, coarse.coordinate_manager), me.MinkowskiGlobalPooling()(coarse):
        with pytest.raises(ValueError, match="tensor strides"):
            coarse + other


def test_assigned_features_reach_the_layers():
    x = on_a_line([0, 1])
    x._F = -3 * x._F
    assert me.MinkowskiSumPooling(2, 2, dimension=1)(x).F.tolist() == [[-6]]
    assert x._manager is x.coordinate_manager
    with pytest.raises(ValueError, match="has 1 rows"):
        x._F = x.F[:1]


def test_description():
    x = tensor(tensor_stride=2, minkowski_algorithm=me.MinkowskiAlgorithm.SPEED_OPTIMIZED)
    assert (x.D, x.dimension, len(x), x.shape, x.size()) == (2, 2, 4, (4, 2), (4, 2))
    assert (x.tensor_stride, x.dtype, x.C.dtype) == ([2, 2], torch.float32, torch.int32)
    assert torch.equal(x.coordinates, COORDS)
    assert x.features is x.F
    assert tensor(requires_grad=True).F.requires_grad
    assert x.double() is x
    assert x.dtype == torch.float64


def test_samples():
    x = tensor()
    assert [rows.tolist() for rows in x.decomposition_permutations] == [[1, 3], [], [0, 2]]
    coordinates, features = x.decomposed_coordinates_and_features
    assert coordinates[2].tolist() == x.coordinates_at(2).tolist() == [[4, -2], [-8, 0]]
    assert features[0].tolist() == x.features_at(0).tolist() == [[2, 3], [6, 7]]
    assert [each.flatten().tolist() for each in field().decomposed_features] == [[1, 5], [2]]


def test_the_given_tensors_are_not_shared():
    features, coords = -torch.ones(4, 2), COORDS.clone()
    x = me.MinkowskiReLU(inplace=True)(me.SparseTensor(features, coords))
    coords += 1
    x.C.zero_()
    assert (features == -1).all()
    assert torch.equal(x.C, COORDS)


def test_other_coordinates_are_rounded_down():
    with pytest.warns(UserWarning, match="rounded down") as caught:
        x = me.SparseTensor(torch.ones(2, 1), torch.tensor([[0, -0.5], [1, 1.5]]))
    assert x.C.tolist() == [[0, -1], [1, 1]]
    assert caught[0].filename == __file__


def test_the_whole_range_of_int32(backend):
    ends = [LOWEST, LOWEST + 1, -1, 0, HIGHEST - 1, HIGHEST]
    coords = torch.tensor([[0, at, side] for at in ends for side in (0, 2**29)]).int()
    x = me.SparseTensor(torch.randn(12, 2), coords)
    down = me.MinkowskiConvolution(2, 2, 3, 2, dimension=2)
    up = me.MinkowskiConvolutionTranspose(2, 2, 3, 2, dimension=2)
    y = down(x)
    assert set(sites(y)) == {rounded(site, 2) for site in sites(x)}
    matrices = taps(sites(x), sites(y), offsets([3, 3], 1)).float()
    torch.testing.assert_close(y.F, (matrices @ x.F @ down.kernel).sum(0))
    torch.testing.assert_close(up(y).F, (matrices.mT @ y.F @ up.kernel).sum(0))
    assert torch.equal(x.slice(x).F, x.F)
    with pytest.raises(ValueError, match="must fit int32"):
        _ = me.MinkowskiSumPooling(3, 3, dimension=2)(x).C


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv"])
def test_arithmetic(name):
    operation, x = getattr(operator, name), tensor()
    left, right = x.F.clone(), torch.rand(4, 2) + 1
    manager = x.coordinate_manager
    same = me.SparseTensor(right, None, 1, x.coordinate_map_key, manager)
    assert torch.equal(operation(x, same).F, operation(left, right))
    assert torch.equal(operation(x, right).F, operation(left, right))
    other = me.SparseTensor(right[:2], torch.tensor([[3, 9, 9], [0, 0, 6]]), 1, None, manager)
    y = operation(x, other)
    assert sites(y) == [*sites(x), (3, 9, 9)]
    rows = left[0], operation(left[1], right[1]), *left[2:], operation(0, right[0])
    assert torch.equal(y.F, torch.stack(rows))
    assert torch.equal(me.MinkowskiUnion()(x, other, same).F, (x + other + same).F)
    assert getattr(operator, f"i{name}")(x, same) is x
    assert torch.equal(x.F, operation(left, right))


def test_dense_and_back():
    x = tensor(tensor_stride=2)
    start = torch.tensor([[-8, -2]], dtype=torch.int32)
    dense, lowest, _ = x.dense(min_coordinate=start)
    assert dense.shape == (3, 2, 7, 5)
    assert lowest is start
    assert dense[2, :, 0, 1].tolist() == [4, 5]
    wide = x.dense(torch.Size([4, 1, 20, 10]), start, contract_stride=False)[0]
    assert wide.shape == (4, 2, 20, 10)
    assert torch.equal(wide[:3, :, :14:2, ::2], dense)
    for back in me.to_sparse(dense), me.to_sparse(dense.movedim(1, -1), "BXXC"):
        assert len(back) == 4
        assert torch.equal(me.MinkowskiToDenseTensor(dense.shape)(back), dense)
    whole = me.MinkowskiToSparseTensor()(dense)
    assert len(whole) == 3 * 7 * 5
    assert torch.equal(whole.dense()[0], dense)


@pytest.mark.parametrize(
    ("mode", "merged"),
    [(Mode.RANDOM_SUBSAMPLE, 1), (Mode.UNWEIGHTED_SUM, 6), (Mode.MAX_POOL, 5)],
)
def test_fields_merge_by_their_mode(mode, merged):
    points = me.MinkowskiReLU()(field(quantization_mode=mode))
    x = points.sparse(tensor_stride=2)
    assert (sites(x), x.F.flatten().tolist()) == ([(0, 0, -2), (1, 2, 0)], [merged, 2])
    assert x.cat_slice(points).F.tolist() == [[merged, 1], [2, 2], [merged, 5]]
    first = me.MinkowskiPruning()(x, torch.tensor([True, False]))
    assert first.slice(points).F.flatten().tolist() == [merged, 0, merged]
    assert points.sparse(coordinate_map_key=first.coordinate_map_key).F.tolist() == [[merged]]


def test_slicing_by_a_tensor_restores_its_repeated_rows():
    x = me.SparseTensor(torch.tensor([[1.0], [2.0], [3.0]]), COORDS[[1, 0, 1]])
    assert (x * 2).slice(x).F.flatten().tolist() == [2, 4, 2]


def test_gradients_pass_between_points_and_sites():
    def through(features):
        points = field().with_features(features)
        return me.cat([points.sparse().slice(points), points.splat().interpolate(points)]).F

    assert torch.autograd.gradcheck(through, torch.randn(3, 2).double().requires_grad_())


def test_axes_keep_their_order_between_sites():
    x = me.SparseTensor(torch.tensor([[8.0]]), torch.tensor([[0, 4, -2]]), tensor_stride=(4, 2))
    assert x.features_at_coordinates(torch.tensor([[0, 5, -3.0]])).item() == 8 * 0.75 * 0.5
    spread = me.TensorField(x.F, torch.tensor([[0, 0.25, 7.0]])).splat()
    assert dict(zip(sites(spread), spread.F.flatten().tolist(), strict=True))[0, 1, 7] == 2


def test_kernel_map():
    x = me.SparseTensor(torch.ones(40, 1), torch.randint(-3, 3, (40, 3)).abs_() * 2, 2)
    manager, fine = x.coordinate_manager, x.coordinate_map_key
    coarse = manager.stride(fine, 2)
    parents = [tuple(site) for site in manager.get_coordinates(coarse).tolist()]
    matrices = taps(sites(x), parents, offsets([3, 2], 2))
    found = manager.kernel_map(fine, coarse, 2, (3, 2))
    assert {tap: pairs.T.tolist() for tap, pairs in found.items()} == {
        tap: each.nonzero().flip(1).tolist() for tap, each in enumerate(matrices) if each.any()
    }
    back = manager.kernel_map(coarse, fine, 2, (3, 2), is_transpose=True)
    assert all(torch.equal(back[tap], pairs.flip(0)) for tap, pairs in found.items())
    ((rows, into),) = manager.kernel_map(fine, coarse, 2, 2, is_pool=True).values()
    assert [parents[row] for row in into] == [rounded(sites(x)[row], 4) for row in rows]
    assert len(rows) == len(x)


def test_finding_a_decoders_targets():
    x = tensor(tensor_stride=2)
    manager, truth = (
        x.coordinate_manager,
        torch.tensor([[0, 3, 7], [2, 5, -1], [2, 5, -1], [1, 0, 0]]),
    )
    key, (first, inverse) = manager.insert_and_map(truth, string_id="target")
    assert (first.tolist(), inverse.tolist()) == ([0, 1, 3], [0, 1, 1, 2])
    strided = manager.stride(key, x.tensor_stride[0])
    (pairs,) = manager.kernel_map(
        x.coordinate_map_key, strided, kernel_size=1, region_type=1
    ).values()
    assert sorted(pairs[0].tolist()) == [0, 3]


def test_a_shared_manager():
    assert tensor().coordinate_manager is not tensor().coordinate_manager
    me.set_sparse_tensor_operation_mode(me.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        first = tensor()
        assert torch.equal((first + tensor()).F, 2 * first.F)
        assert len(me.MinkowskiGlobalPooling()(first)) == 2
        assert me.MinkowskiGlobalPooling()(field()).F.flatten().tolist() == [3, 2, 0]
        me.clear_global_coordinate_manager()
        assert tensor().coordinate_manager is not first.coordinate_manager
    finally:
        me.set_sparse_tensor_operation_mode(0)
        me.clear_global_coordinate_manager()


def test_a_level_has_one_set_of_sites_which_goes_with_its_tensors():
    x, pool = tensor(), me.MinkowskiMaxPooling(3, 2, dimension=2)
    levels = [x.coordinate_manager.sites(pool(x).coordinate_map_key) for _ in range(2)]
    assert levels[0] is levels[1]
    held = weakref.ref(levels[0].tensor(pool(x).F).sites)
    gc.disable()
    try:
        del x, levels
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("make", [tensor, field])
def test_pytorch_finds_the_features(make):
    x = make()
    assert [id(leaf) for leaf in tree_leaves(x)] == [id(x.F)]
    for doubled in tree_map(torch.add, x, x), dataclasses.replace(x, features=2 * x.F):
        assert torch.equal((doubled - x).F, x.F)
    assert tree_map(lambda features: features.to("meta"), x).C.is_meta
    for copied in copy.deepcopy(x), pickle.loads(pickle.dumps(x)):
        torch.testing.assert_close((copied.C, copied.F), (x.C, x.F))


def test_a_tensor_outlives_a_transform_that_made_its_levels():
    x, layer = tensor(requires_grad=True), me.MinkowskiConvolution(2, 3, 3, 2, dimension=2)
    gradient = torch.func.grad(lambda x: layer(x).F.sum())(x)
    layer(x).F.sum().backward()
    torch.testing.assert_close(gradient.F, x.F.grad)


def at(coords, **named):
    return me.SparseTensor(torch.ones(len(coords), 1), torch.tensor(coords), **named)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: me.SparseTensor(x.F), ValueError, "either coordinates"),
        (lambda x: me.SparseTensor(x.F, None, 1, x.coordinate_map_key), ValueError, "together"),
        (lambda x: me.SparseTensor(x.F[1:], COORDS), ValueError, "features has 3 rows"),
        (lambda x: me.SparseTensor(x.F, COORDS.numpy()), TypeError, "coordinates is a ndarray"),
        (lambda x: dataclasses.replace(x, features=x.F[1:]), ValueError, "features has 3 rows"),
        (lambda x: tensor(tensor_stride=4), ValueError, r"coordinates\[0\] is \[2, 4, -2\]"),
        (lambda x: at([[-1, 0]]), ValueError, "batch index of 0 or more"),
        (lambda x: at([[0, 0]] * 2, quantization_mode=3), ValueError, "1 coordinates repeat"),
        (lambda x: at([[0, 0]], quantization_mode=5), ValueError, "splat"),
        (lambda x: at([[0, 0]], coordinate_manager=x.coordinate_manager), ValueError, "shape"),
        (lambda x: at([[0, *[LOWEST] * 2], [0, *[HIGHEST] * 2]]), ValueError, r"2\^62 cells"),
        (lambda x: me.TensorField(x.F, COORDS / 0), ValueError, "must be finite"),
        (lambda x: me.TensorField(x.F, -COORDS), ValueError, "batch index -2"),
        (lambda x: x + tensor(), ValueError, "another coordinate manager"),
        (lambda x: x + me.MinkowskiGlobalPooling()(x), ValueError, "tensor strides"),
        (lambda x: me.cat(x, tensor(coordinate_manager=x.coordinate_manager)), ValueError, "key"),
        (lambda x: operator.iadd(x, me.MinkowskiGlobalPooling()(x)), ValueError, "key"),
        (lambda x: x.dense(), ValueError, "min_coordinate"),
        (lambda x: x.dense((3, 2, 2, 2), -8), ValueError, "below"),
        (lambda x: x.coordinate_manager.size(me.CoordinateMapKey([8, 8])), ValueError, "made"),
        (lambda x: me.to_sparse(x.F[None], "BXX"), ValueError, "format is 'BXX'"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(tensor())
