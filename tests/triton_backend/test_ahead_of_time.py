"""Every kernel and tile compiles for each family of cards, and fits it."""

import importlib
import pkgutil
import re
from collections import defaultdict

import pytest

pytest.importorskip("triton", minversion="3.6")

from skimconv.backends import triton as package
from skimconv.backends.triton import tiles
from triton_backend import calls
from triton_backend.stand_in import TARGETS, on_stand_in
from triton_backend.watching import around_launches

MATRIX_INSTRUCTION = re.compile(r"wgmma\.mma_async|mma\.sync|v_mfma")
ROUNDING = re.compile(r"(?s)add\.s32[^\n]*, 4096;.*and\.b32[^\n]*, -8192;.*mma")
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


def every_variant(card, only):
    def if_wanted(run, launch):
        if only is None or launch.name in only:
            run(launch.arguments)

    with around_launches(if_wanted):
        calls.dense_input()
        calls.sparse_input()
    return card.variants


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_and_tile_compiles_and_fits(target, request):
    """Only the matrix products differ much between NVIDIA's cards."""
    is_whole = target != "sm_80" or request.config.getoption("every_variant")
    shapes, only = defaultdict(set), None if is_whole else DENSE_PRODUCTS + SPARSE_PRODUCTS
    for variant in on_stand_in(target, every_variant, only):
        name, constants = about = variant[:2]
        shapes[name].add(tuple(constants[each] for each in TILE if each in constants))
        assert variant.shared_bytes <= TARGETS[target].shared_bytes, about
        assert not variant.spilled_bytes, about
        assert "atomic_" not in variant.ttir, about
        multiplies = name in DENSE_PRODUCTS + SPARSE_PRODUCTS
        assert bool(MATRIX_INSTRUCTION.search(variant.assembly)) == multiplies, about
        if multiplies:
            uses_tf32 = constants["PRECISION"] == "tf32"
            assert (".tf32" in variant.assembly) == uses_tf32, about
            assert bool(ROUNDING.search(variant.assembly)) == uses_tf32, about

    for name in DENSE_PRODUCTS:
        assert shapes[name] == every_tile(tiles.Product) - {tiles.SPARSE_NARROW[:2]}
    for name in SPARSE_PRODUCTS:
        assert shapes[name] == {(tiles.SPARSE_NARROW.outputs,), (tiles.SMALL.outputs,)}
    if not is_whole:
        return
    assert shapes.keys() == set(every_kernel())
    for name in "depthwise", "depthwise_gradient":
        assert shapes[name] == every_tile(tiles.Patch)
    for name in PER_CHANNEL:
        assert shapes[name] == {tiles.PIXELS, tiles.PLANES}
