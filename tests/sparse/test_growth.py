"""Taking a batch apart, and adding many tensors up, costs only what they hold."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import skimconv as sc
from skimconv.compat import spconv
from skimconv.compat.spconv.functional import sparse_add
from sparse.checks import random_sparse, with_grad
from support.compare import assert_exact


class Written(TorchDispatchMode):
    """Counts the elements of the new tensors that PyTorch's operators make."""

    elements = 0

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        results = operator(*arguments, **named or {})
        if not (operator.is_view or operator._schema.is_mutable):
            self.elements += sum(r.numel() for r in tree_leaves(results) if torch.is_tensor(r))
        return results


def drop_in(x):
    return spconv.SparseConvTensor(x.features, x.coords.int(), x.spatial_shape, x.batch_size)


def one_for_each_sample(x):
    return [drop_in(x.select(x.coords[:, 0] == index)) for index in range(x.batch_size)]


def unbind_and_differentiate(x):
    torch.cat(with_grad(x).unbind()).features.sum().backward()


JOBS = {
    "unbind": (None, unbind_and_differentiate),
    "sample": (None, lambda x: [x.sample(index) for index in range(x.batch_size)]),
    "sparse_add": (one_for_each_sample, lambda terms: sparse_add(*terms)),
}


@pytest.mark.parametrize(("prepare", "job"), JOBS.values(), ids=JOBS)
def test_ten_times_the_samples_take_ten_times_the_work(prepare, job):
    def work(samples):
        x = random_sparse((10, 10), 2, batch=samples)
        given = prepare(x) if prepare else x
        with Written() as written:
            job(given)
        return written.elements

    assert work(50) < 12 * work(5)


@pytest.mark.parametrize("batch", [0, 1, 9])
def test_samples_keep_their_row_order_and_own_their_features(batch):
    x = (
        random_sparse((2, 3), 2, batch=batch)
        if batch
        else sc.SparseTensor.from_dense(torch.zeros(0, 2, 2, 3))
    )
    parts = with_grad(x).unbind()
    assert len(parts) == batch
    for index, part in enumerate(parts):
        inside = x.coords[:, 0] == index
        for each in part, x.sample(index - batch):
            assert each.dense_shape == (1, 2, 2, 3)
            assert_exact(each.coords, x.coords[inside] * torch.tensor([0, 1, 1]))
            assert_exact(each.features, x.features[inside])
        assert part.features.relu_().untyped_storage().nbytes() == part.features.nbytes


def test_a_sum_of_many_promotes_and_broadcasts():
    kinds = (1, torch.float32), (3, torch.float64), (3, torch.float16)
    terms = [random_sparse((4, 4), channels, dtype=dtype) for channels, dtype in kinds]
    total = sparse_add(*map(drop_in, terms)).dense()
    torch.testing.assert_close(total, sum(each.to_dense() for each in terms))
