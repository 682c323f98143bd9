"""`PrunedWeight` by itself."""

import copy
import math
import pickle

import pytest
import torch

import skimconv as sc
from skimconv.operands.pattern import Pattern
from support.compare import assert_exact
from support.tensors import DTYPES, LAYOUTS, integers, random_mask

INDICES = torch.tensor([[1, 0, 1], [0, 2, 2], [3, 1, 0]])
SHAPE = (2, 3, 4)


def thin(*shape, dtype=torch.float32):
    return integers(*shape, dtype=dtype) * random_mask(*shape, share=0.3)


def small():
    return sc.PrunedWeight.from_coo(INDICES, torch.tensor([1.0, 2.0, 3.0]), SHAPE)


@pytest.mark.parametrize("layout", sorted(LAYOUTS))
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_from_dense_lists_the_nonzeros_in_row_major_order(dtype, layout):
    dense = thin(4, 5, 3, 2, dtype=dtype)
    weight = sc.PrunedWeight.from_dense(LAYOUTS[layout](dense))
    assert torch.equal(weight.indices, dense.nonzero().T)
    assert_exact(weight.values, dense[dense != 0])
    assert_exact(weight.to_dense(), dense)
    assert (weight.shape, weight.dtype, weight.nnz, weight.density) == (dense.shape, dtype, 36, 0.3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_and_subnormals_are_kept_and_negative_zero_is_not(dtype):
    tiny = torch.finfo(dtype).tiny / 4
    dense = torch.tensor([[0.0, math.nan, -0.0, math.inf, tiny]], dtype=dtype)
    assert sc.PrunedWeight.from_dense(dense).indices[1].tolist() == [1, 3, 4]


@pytest.mark.parametrize("shape", [(2, 3, 3), (0, 3, 3), (2, 0, 3)])
def test_a_weight_without_values(shape):
    weight = sc.PrunedWeight.from_dense(torch.zeros(shape))
    assert (weight.density, weight.indices.shape) == (0, (3, 0))
    assert_exact(sc.PrunedWeight.from_sparse(weight.to_sparse()).to_dense(), torch.zeros(shape))


def test_gradients_pass_through_every_conversion():
    dense, upstream = thin(3, 4, 5).requires_grad_(), integers(3, 4, 5)
    sparse = sc.PrunedWeight.from_dense(dense).to(torch.float64).to_sparse()
    sc.PrunedWeight.from_sparse(sparse).to_dense().backward(upstream.double())
    assert_exact(dense.grad, upstream * (dense != 0))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8], ids=str)
def test_from_coo_keeps_the_values_and_their_order(dtype):
    values = torch.nn.Parameter(torch.tensor([1.0, 0.0, 3.0]))
    weight = sc.PrunedWeight.from_coo(INDICES.to(dtype), values, (2, 300, 400))
    assert weight.values is values
    assert torch.equal(weight.indices, INDICES)
    assert_exact(weight.to_dense()[tuple(INDICES)], values)


def test_nothing_is_as_large_as_the_shape():
    shape = (2**15, 2**15, 2**15, 2**15)
    indices = torch.tensor([[2**15 - 1, 7]] * 4)
    weight = sc.PrunedWeight.from_coo(indices, torch.tensor([1.0, 2.0]), shape)
    again = sc.PrunedWeight.from_sparse(weight.to_sparse())
    assert torch.equal(again.indices, indices.flip(1))
    assert again.values.tolist() == [2, 1]
    assert len(pickle.dumps(weight)) < 2000


@pytest.mark.filterwarnings("ignore:Sparse .* support is in beta")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        lambda dense: dense.to_sparse(1),
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        lambda dense: dense.to_sparse_bsr((2, 3)),
    ],
    ids=["coo", "hybrid", "csr", "csc", "bsr"],
)
def test_from_each_sparse_layout(convert):
    dense = thin(8, 6)
    assert_exact(sc.PrunedWeight.from_sparse(convert(dense)).to_dense(), dense)


def test_duplicates_of_a_sparse_tensor_add_up():
    sparse = torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 4.0], [3], check_invariants=True)
    assert sc.PrunedWeight.from_sparse(sparse).to_dense().tolist() == [2, 5, 0]


def test_with_values_and_to_share_the_pattern():
    weight = small()
    assert weight.to("cpu") is weight
    assert weight.to(torch.float64).pattern is weight.pattern
    doubled = weight.with_values(2 * weight.values)
    assert doubled.pattern is weight.pattern
    assert_exact(doubled.to_dense(), 2 * weight.to_dense())
    assert weight.to("meta").to_dense().shape == SHAPE


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_copies_are_independent_and_leave_the_packings_behind(clone):
    weight = small()
    weight.pattern.cache["packing"] = (each for each in ())  # which cannot be copied
    other = clone(weight)
    assert other.pattern.cache == {}
    weight.values.zero_()
    assert_exact(other.to_dense(), small().to_dense())


def test_a_damaged_pickle_is_refused():
    weight = sc.PrunedWeight.from_coo(torch.tensor([[0x1234]]), torch.ones(1), [0x2000])
    damaged = pickle.dumps(weight).replace(b"\x34\x12\0\0\0\0\0\0", b"\x34\x22\0\0\0\0\0\0")
    with pytest.raises(ValueError, match="outside the shape"):
        pickle.loads(damaged)


def test_nothing_can_be_reassigned():
    weight = small()
    for owner, name in (weight, "values"), (weight, "shape"), (weight.pattern, "positions"):
        with pytest.raises(AttributeError):
            setattr(owner, name, None)


def test_repr():
    assert repr(small()) == (
        "PrunedWeight(shape=[2, 3, 4], nnz=3, density=0.125, dtype=torch.float32, device='cpu')"
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"shape": (2, 2, 4)}, ValueError, r"indices\[1\] holds 2, which is outside the shape"),
        ({"indices": INDICES - 1}, ValueError, r"indices\[0\] holds -1"),
        ({"indices": INDICES + 2**62}, ValueError, "outside the shape"),
        ({"indices": INDICES[:, [0, 1, 0]]}, ValueError, r"duplicate of the element \[1, 0, 3\]"),
        ({"indices": INDICES[:, [1, 1, 2]]}, ValueError, r"duplicate of the element \[0, 2, 1\]"),
        ({"indices": INDICES[:2]}, ValueError, r"indices has shape \[2, 3\], but must have \[3,"),
        ({"indices": INDICES[0]}, ValueError, "indices has shape"),
        ({"indices": INDICES.float()}, TypeError, "indices is torch.float32, but must hold int"),
        ({"indices": INDICES.bool()}, TypeError, "indices is torch.bool"),
        ({"indices": INDICES.tolist()}, TypeError, "indices is a list"),
        ({"values": torch.ones(2)}, ValueError, r"values has shape \[2\], but must have \[3\]"),
        ({"values": torch.ones(3, 1)}, ValueError, "values has shape"),
        ({"values": torch.arange(3)}, TypeError, "values is torch.int64"),
        ({"values": [1.0, 2.0, 3.0]}, TypeError, "values is a list"),
        ({"shape": (2, -3, 4)}, ValueError, "no negative size"),
        ({"shape": (2**31, 2**31, 4)}, ValueError, r"at most 2\*\*62 elements"),
        ({"shape": (2, 3.0, 4)}, TypeError, "shape is .* integers"),
        ({"shape": 24}, TypeError, "shape is 24"),
    ],
)
def test_from_coo_refuses(changes, error, message):
    arguments = {"indices": INDICES, "values": torch.ones(3), "shape": SHAPE} | changes
    with pytest.raises(error, match=message):
        sc.PrunedWeight.from_coo(**arguments)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def unchecked_sparse():
    """Flattened, its second element would be the valid [1, 0]."""
    return torch.sparse_coo_tensor([[1, 0], [0, 3]], [1.0, 2.0], [2, 3], check_invariants=False)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sc.PrunedWeight.from_dense([1.0]), TypeError, "weight is a list"),
        (lambda: sc.PrunedWeight.from_dense(torch.arange(3)), TypeError, "floating-point"),
        (lambda: sc.PrunedWeight.from_dense(torch.tensor(1.0)), ValueError, "one axis"),
        (lambda: sc.PrunedWeight.from_dense(torch.ones(2, device="meta")), ValueError, "on meta"),
        (lambda: sc.PrunedWeight.from_dense(freed(torch.ones(9))), ValueError, "storage holds 0"),
        (
            lambda: sc.PrunedWeight.from_dense(small().to_sparse()),
            TypeError,
            "weight is a torch.sparse_coo",
        ),
        (lambda: sc.PrunedWeight.from_sparse(torch.ones(2)), TypeError, "weight is a dense"),
        (lambda: sc.PrunedWeight.from_sparse(unchecked_sparse()), ValueError, "outside the shape"),
        (lambda: sc.PrunedWeight(INDICES, torch.ones(3)), TypeError, "from_dense, from_coo"),
        (lambda: small().with_values(torch.ones(4)), ValueError, "one value for each index"),
        (lambda: small().with_values(torch.ones(3, device="meta")), ValueError, "is on meta"),
        (lambda: small().to(torch.int32), TypeError, "floating-point"),
        (lambda: Pattern(SHAPE, INDICES), ValueError, "must have one axis"),
    ],
)
def test_other_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
