"""Every kernel and tile compiles for each family of cards, and fits it."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

pytest.importorskip("triton")

from skimconv.backends import triton as package
from skimconv.backends.triton import tiles

# Of a program. Code for sm_80 also runs on sm_86 and sm_89, which have the least.
SHARED_BYTES = {"sm_80": 99 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}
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


def compiled(target, cache):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), target]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_every_kernel_and_tile_compiles_and_fits(target, tmp_path):
    shapes = defaultdict(set)
    for variant in compiled(target, tmp_path):
        name = variant["kernel"]
        shapes[name].add(tuple(variant["tile"]))
        assert variant["shared_bytes"] <= SHARED_BYTES[target], variant
        assert not variant["has_atomics"], variant
        assert variant["multiplies_matrices"] == (name in DENSE_PRODUCTS + SPARSE_PRODUCTS), variant

    assert shapes.keys() == set(every_kernel())
    for name in DENSE_PRODUCTS:
        assert shapes[name] == every_tile(tiles.Product) - {tiles.SPARSE_NARROW[:2]}
    for name in SPARSE_PRODUCTS:
        assert shapes[name] == {(tiles.SPARSE_NARROW.outputs,), (tiles.SMALL.outputs,)}
    for name in "depthwise", "depthwise_gradient":
        assert shapes[name] == every_tile(tiles.Patch)
    for name in PER_CHANNEL:
        assert shapes[name] == {tiles.PIXELS, tiles.PLANES}
