"""`SparseTensor`: making, converting and combining them."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import skimconv as sc
from sparse.checks import random_coords, random_sparse, rows_at, spread, with_grad
from support.compare import assert_exact, assert_layout
from support.tensors import LAYOUTS, integers, random_mask


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int16, torch.int32, torch.uint64, torch.int64]
)
def test_rows_keep_their_order(dtype):
    coords, features = random_coords(3, (100, 90), 50), integers(50, 2)
    x = sc.SparseTensor(features, coords.to(dtype), [100, 90])
    assert x.features is features
    assert torch.equal(x.coords, coords)
    assert (x.batch_size, x.spatial_shape, x.dense_shape) == (3, (100, 90), (3, 2, 100, 90))


@pytest.mark.parametrize("rows", [1, 9])
def test_no_later_edit_reaches_the_sites(rows):
    coords = random_coords(1, (9,), rows).T.contiguous().T
    x, before = sc.SparseTensor(integers(rows, 2), coords, (9,)), coords.clone()
    coords.fill_(99)
    x.coords.fill_(99)
    assert torch.equal(x.coords, before)
    with pytest.raises(AttributeError):
        x.features = integers(1, 2)


@pytest.mark.parametrize(
    ("reduce", "values", "gradient"),
    [
        ("sum", [-2, -2], [1, 1, 1, 1]),
        ("mean", [-2 / 3, -2], [1 / 3, 1, 1 / 3, 1 / 3]),
        ("max", [0, -2], [0, 1, 1, 0]),
    ],
)
def test_duplicates_merge_where_they_first_appear(reduce, values, gradient):
    features = torch.tensor([[-2.0], [-2], [0], [0]], requires_grad=True)
    coords = torch.tensor([[0, 5], [0, 1], [0, 5], [0, 5]])
    x = sc.SparseTensor(features, coords, (6,), reduce=reduce)
    x.features.sum().backward()
    assert x.coords.tolist() == [[0, 5], [0, 1]]
    assert x.features.flatten().tolist() == pytest.approx(values)
    assert features.grad.flatten().tolist() == pytest.approx(gradient)


@pytest.mark.parametrize("lay_out", LAYOUTS.values(), ids=LAYOUTS)
def test_from_dense(lay_out):
    dense = integers(2, 3, 5, 6) * random_mask(2, 3, 5, 6, share=0.2)
    x = sc.SparseTensor.from_dense(lay_out(dense))
    assert torch.equal(x.coords, dense.any(1).nonzero())
    assert_exact(x.features, rows_at(dense, x))


@pytest.mark.parametrize("shape", [(5, 6), (2, 5, 6), (2, 1, 5, 6)])
@pytest.mark.parametrize("last", [False, True])
def test_through_a_mask_and_back_with_gradients(shape, last):
    dense, mask, grad = (
        integers(2, 3, 5, 6).requires_grad_(),
        random_mask(*shape),
        integers(2, 3, 5, 6),
    )
    back = sc.SparseTensor.from_dense(dense, mask.float()).to_dense(channels_last=last)
    back.backward(grad)
    assert_layout(back, last)
    assert_exact(back, dense * mask.view(-1, 1, 5, 6))
    assert_exact(dense.grad, grad * mask.view(-1, 1, 5, 6))


def test_through_pytorch_coo_with_gradients():
    x, grad = with_grad(random_sparse((5, 6), 3)), integers(2, 3, 5, 6)
    coo = x.to_sparse()
    back = sc.SparseTensor.from_sparse(coo).to_dense()
    back.backward(grad)
    assert_exact(coo.to_dense().movedim(-1, 1), spread(x.features, x))
    assert_exact(back, spread(x.features, x))
    assert_exact(x.features.grad, rows_at(grad, x))


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: a + b,
        lambda a, b: -a - b,
        lambda a, b: a * b,
        lambda a, b: torch.add(a, b, alpha=2),
        lambda a, b: torch.cat([a, b, a], 1),
        lambda a, b: torch.cat([a, b]),
        lambda a, b: sum([2 * a, b / 2]),
    ],
)
@pytest.mark.parametrize("shares", [(0.3, 0.4), (0, 0.4), (1, 0.2), (0, 0)])
def test_tensors_with_different_sites(shares, combine):
    a, b = (with_grad(random_sparse((5, 6), 3, share)) for share in shares)
    y, expected = combine(a, b).to_dense(), combine(spread(a.features, a), spread(b.features, b))
    grad, inputs = integers(*y.shape), (a.features, b.features)
    assert_exact(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(t, inputs, grad) for t in (y, expected)))


def test_a_sum_keeps_the_rows_of_an_operand_that_has_all_sites():
    x = random_sparse((5, 6), 3)
    some = x.select(torch.tensor([4, 1]))
    for total in x + some, some + x, x + x.select(torch.randperm(len(x.features))):
        assert torch.equal(total.coords, x.coords)


def test_plain_tensors_meet_the_features():
    x, scale = random_sparse((5, 6), 3), integers(3)
    assert_exact((scale * x + x.features).features, (scale + 1) * x.features)
    assert_exact((1 - x).features, 1 - x.features)


def test_select_drop_and_at():
    x = random_sparse((5, 6), 3)
    flags, numbers = random_mask(len(x.features)), torch.tensor([7, 0, 3])
    others = [row for row in range(len(x.features)) if row not in numbers]
    cases = (x.select(flags), flags), (x.drop(flags), ~flags), (x.select(numbers), numbers)
    for y, rows in *cases, (x.drop(numbers), others):
        torch.testing.assert_close((y.coords, y.features), (x.coords[rows], x.features[rows]))
    sites = random_sparse((5, 6), 1, 0.6)
    assert_exact(x.at(sites).features, rows_at(spread(x.features, x), sites))


def test_samples():
    x = random_sparse((5, 6), 3, batch=3)
    assert_exact(x.sample(-1).to_dense(), x.to_dense()[2:])
    assert_exact(x.sample(1).features, x.features[x.coords[:, 0] == 1])
    assert_exact(torch.cat(x.unbind()).to_dense(), x.to_dense())


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize(
    "make",
    [
        nn.ReLU,
        lambda: nn.ReLU(inplace=True),
        lambda: nn.LeakyReLU(0.2, inplace=True),
        nn.GELU,
        nn.SiLU,
        nn.Sigmoid,
        nn.Tanh,
        nn.Dropout,
        nn.Identity,
        lambda: nn.PReLU(4),
        lambda: nn.Softmax(1),
        lambda: nn.BatchNorm1d(4),
        lambda: nn.LayerNorm(4),
        lambda: nn.RMSNorm(4),
        lambda: nn.Linear(4, 7),
    ],
)
def test_row_wise_layers(make, share):
    x, layer = random_sparse((5, 6), 4, share), make()
    torch.manual_seed(1)
    expected = layer(x.features.clone())
    torch.manual_seed(1)
    y = layer(x)
    assert torch.equal(y.coords, x.coords)
    assert_exact(y.features, expected)


@pytest.mark.parametrize("function", [lambda x: F.max_pool1d(x, 1), lambda x: torch.flip(x, [0])])
def test_other_functions_are_refused(function):
    with pytest.raises(TypeError, match="is not known to work row by row"):
        function(random_sparse((5,), 4))


def test_copies_and_pickles_leave_the_maps_behind():
    x = random_sparse((9, 9), 4)
    size = len(pickle.dumps(x.sites))
    sc.conv(x, integers(4, 4, 3, 3))
    assert len(pickle.dumps(x.sites)) < size + 100
    for twin in pickle.loads(pickle.dumps(x)), copy.deepcopy(x), x.to(torch.float64):
        assert twin.features.data_ptr() != x.features.data_ptr()
        assert torch.equal(twin.coords, x.coords)
        assert_exact(twin.to_dense(), x.to_dense())


@pytest.mark.parametrize("name", ["float", "double", "half", "bfloat16", "cpu"])
def test_conversions_by_name_keep_the_sites(name):
    x = random_sparse((5, 6), 3, dtype=torch.int32)
    y = getattr(x, name)()
    assert y.sites is x.sites
    torch.testing.assert_close(y.features, getattr(x.features, name)())


def test_the_sites_follow_to_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, *_: tensor.to("meta"))
    y = random_sparse((5, 6), 3).cuda()
    assert y.features.is_meta
    assert y.coords.is_meta


def test_a_loader_pins_features_and_sites(monkeypatch):
    pinned = []  # PyTorch pins nothing without an accelerator
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: pinned.append(+t) or pinned[-1])
    x = random_sparse((5, 6), 3)
    y = torch.utils.data._utils.pin_memory.pin_memory({"scan": x})["scan"]
    assert set(map(id, pinned)) == {id(y.features), id(y.sites.keys)}
    assert_exact(y.to_dense(), x.to_dense())


def test_no_sites():
    empty = torch.zeros(0, 3, dtype=torch.int32)
    for reduce in None, "mean", "max":
        x = sc.SparseTensor(torch.zeros(0, 2), empty, (4, 5), reduce=reduce)
        assert_exact(x.to_dense(), torch.zeros(1, 2, 4, 5))
    assert sc.SparseTensor.from_sparse(x.to_sparse()).coords.shape == (0, 3)
    x = sc.SparseTensor.from_dense(torch.zeros(0, 2, 4, 5))
    assert sc.conv(x, torch.ones(3, 2, 2, 2)).to_dense().shape == (0, 3, 3, 4)
