"""What Triton's own JIT and launcher make of our calls."""

import re

import pytest
import torch

pytest.importorskip("triton", minversion="3.6")

import skimconv as sc
from triton_backend.calls import forward_and_back, image
from triton_backend.stand_in import on_stand_in
from triton_backend.watching import launches

# With 1 and multiples of 16, for which Triton would specialise.
SIZES = [(17, 19), (16, 32), (31, 16), (32, 33), (1, 48), (40, 1), (64, 64), (2, 3)]
# Forward and back. A mask is listed in two launches, once in each direction.
WARM_LAUNCHES = {
    **dict.fromkeys(("dense", "weight", "depthwise", "pruned", "pool", "sparse"), 2),
    "masked": 7,
    "transposed": 4,
    "blocks": 3,
}


def calls_at(size, planar):
    x, mask = image(16, planar=planar, size=size), torch.ones(size)
    dense, filters = torch.zeros(16, 16, 3, 3), torch.zeros(16, 1, 3, 3)
    pruned, sparse = sc.PrunedWeight.from_dense(dense + 1), sc.SparseTensor.from_dense(x + 1)
    with sc.backend("torch"):  # since no kernel executes here
        blocks = sc.Blocks(mask, 4, 0)
    return {
        "dense": (lambda x: sc.conv(x, dense, padding=1), x),
        "weight": (lambda w: sc.conv(x, w, padding=1), dense),
        "masked": (lambda w: sc.conv(x, w, padding=1, mask=mask), dense),
        "transposed": (lambda w: sc.conv_transpose(x, w, stride=(1, 2)), dense),
        "depthwise": (lambda w: sc.conv(x, w, padding=1, groups=16), filters),
        "pruned": (lambda v: sc.conv(x, pruned.with_values(v), padding=1), pruned.values),
        "pool": (lambda x: sc.max_pool(x, 3, 1, 1), x),
        "blocks": (blocks.gather, x),
        "sparse": (lambda w: sc.conv(sparse, w, padding=1, sites=sparse), dense),
    }


def run_all(size, planar):
    for function, operand in calls_at(size, planar).values():
        forward_and_back(function, operand.detach())


def variants_of_new_sizes(card, planar):
    with card.only_counting() as wanted:
        run_all(SIZES[0], planar)
        first = set(wanted)
        for size in SIZES[1:]:
            run_all(size, planar)
    return len(first), sorted(name for name, _ in wanted - first)


def warm_launches(card):
    counts = {}
    for name, (function, operand) in calls_at(SIZES[0], planar=False).items():
        for _ in range(2):
            compiled = len(card.variants)
            counts[name] = card.launches(lambda: forward_and_back(function, operand.detach()))  # noqa: B023
        assert len(card.variants) == compiled
    return counts


def vector_loads(card):
    """The kernels that have any, on channels-last maps at a size with no round number."""
    loads = re.compile(r"ld\.global\.v4|cp\.async\.cg")
    return {each.kernel for each in card.variants if loads.search(each.assembly)}


def unrolled_products(card):
    """In the kernels of a large depthwise layer. Compiling takes longer than in proportion."""
    x, filters = image(16).requires_grad_(), torch.zeros(16, 1, 31, 31)
    with card.only_counting(), launches() as seen:
        forward_and_back(lambda w: sc.conv(x, w, padding=15, groups=16), filters)
    return [
        each.arguments["slide"].ROWS.value * each.arguments["slide"].TAPS.value for each in seen
    ]


def facts(card):
    return {
        "variants": [variants_of_new_sizes(card, planar) for planar in (False, True)],
        "launches": warm_launches(card),
        "vectors": vector_loads(card),
        "products": unrolled_products(card),
    }


def test_what_is_compiled_and_launched():
    """In one process, since starting it takes seconds."""
    found = on_stand_in("sm_90", facts)
    assert all(at_first and not later for at_first, later in found["variants"]), found["variants"]
    assert found["launches"] == WARM_LAUNCHES
    assert found["vectors"] >= {
        *("direct", "weight_gradient", "depthwise", "depthwise_gradient"),
        *("max_pool", "max_pool_gradient", "gather_blocks", "scatter_blocks"),
    }
    assert found["products"] == [64] * 3
