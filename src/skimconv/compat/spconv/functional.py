"""Sums of tensors with different sites."""

from skimconv.compat.spconv.core import KnownSites, SparseConvTensor, moved, native
from skimconv.operands.sparse import sum_of


def sparse_add(*tensors: SparseConvTensor) -> SparseConvTensor:
    """The sum by site, over the union of the sites in ascending order.

    The keys of the largest operand are kept if it has as many rows as the result.
    """
    if not tensors:
        raise ValueError("sparse_add got no tensors, but needs at least one")
    total = sum_of([native(each) for each in tensors])
    keys, order = total.sites.ascending
    if order is not None and not keys.equal(total.sites.keys):
        total = total.select(order)
    largest = max(tensors, key=lambda each: len(each.indices))
    result = moved(largest, total.features, KnownSites.of(total))
    if len(result.indices) != len(largest.indices):
        result.indice_dict = {}
    return result


sparse_add_hash_based = sparse_add
