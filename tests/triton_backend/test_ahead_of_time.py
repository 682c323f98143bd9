"""Every kernel and tile compiles for each family of cards, and fits it."""

import importlib
import pkgutil
import re
from collections import defaultdict

import pytest

pytest.importorskip("triton")

from skimconv.backends import triton as package
from skimconv.backends.triton import tiles
from triton_backend import calls
from triton_backend.stand_in import TARGETS, on_stand_in

MATRIX_INSTRUCTION = re.compile(r"wgmma\.mma_async|mma\.sync|v_mfma")
TILE = "ROWS", "COLUMNS", "OUTPUTS", "POSITIONS", "CHANNELS"
DENSE_PRODUCTS = "direct", "weight_gradient"
SPARSE_PRODUCTS = "sparse_conv", "sparse_weight_gradient"
PER_CHANNEL = (
    *("max_pool", "max_pool_gradient", "avg_pool", "affine", "hold"),
    *("gather_blocks", "scatter_blocks"),
)


def every_kernel():
    """Those that can be launched read their program's number, or hand that on to `_tile`."""
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        module = importlib.import_module(found.name)
        for name, value in vars(module).items():
            code = getattr(getattr(value, "fn", None), "__code__", None)
            if code and name[0] != "_" and {"program_id", "_tile"} & set(code.co_names):
                yield name


def every_tile(kind):
    return {each[:2] for each in vars(tiles).values() if isinstance(each, kind)}


def every_variant(card):
    calls.dense_input()
    calls.sparse_input()
    return card.variants


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_and_tile_compiles_and_fits(target):
    shapes = defaultdict(set)
    for variant in on_stand_in(target, every_variant):
        name, constants = about = variant[:2]
        shapes[name].add(tuple(constants[each] for each in TILE if each in constants))
        assert variant.shared_bytes <= TARGETS[target].shared_bytes, about
        assert "atomic_" not in variant.ttir, about
        multiplies = bool(MATRIX_INSTRUCTION.search(variant.assembly))
        assert multiplies == (name in DENSE_PRODUCTS + SPARSE_PRODUCTS), about

    assert shapes.keys() == set(every_kernel())
    for name in DENSE_PRODUCTS:
        assert shapes[name] == every_tile(tiles.Product) - {tiles.SPARSE_NARROW[:2]}
    for name in SPARSE_PRODUCTS:
        assert shapes[name] == {(tiles.SPARSE_NARROW.outputs,), (tiles.SMALL.outputs,)}
    for name in "depthwise", "depthwise_gradient":
        assert shapes[name] == every_tile(tiles.Patch)
    for name in PER_CHANNEL:
        assert shapes[name] == {tiles.PIXELS, tiles.PLANES}
