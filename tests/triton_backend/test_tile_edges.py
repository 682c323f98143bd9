"""Every tile of `tiles.py`, with sizes just below, on and above its edges."""

import math

import pytest
import torch

import skimconv as sc
from blocks.test_copies import check_copies
from pool.checks import check_average, check_max
from pruned.cases import pruned_case
from support.cases import case
from support.compare import assert_exact
from support.tensors import LAYOUTS, channels_last, integers, random_mask
from triton_backend.watching import arguments_of, launches, module

pytestmark = pytest.mark.usefixtures("triton", "fresh_memory_is_nan", "_one_processor")
around_the_edge = pytest.mark.parametrize("beyond", [-1, 0, 1])
each_layout = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])

PRODUCTS = {"NARROW": (128, 32), "SMALL": (64, 64), "WIDE": (128, 128)}
PRODUCTS |= {"TINY": (32, 32), "SPARSE_NARROW": (64, 32)}
PATCHES = {"PIXELS": (16, 32), "PLANES": (128, 4), "FEW_PIXELS": (4, 32), "FEW_PLANES": (32, 4)}


@pytest.fixture
def _one_processor(triton, monkeypatch):
    """As in the interpreter, so that a GPU too takes these tiles, and loops over them."""
    card = module("launch").Card(1, bool(torch.version.hip))
    for name in "conv", "depthwise", "pointwise", "pruned":
        monkeypatch.setattr(module(name), "card_of", lambda _: card)


def check(problem, layout="channels_last", share=None, dtype=torch.float32):
    """The result and all gradients; what they launched."""
    (x, weight, bias), lay_out = problem.integers(dtype), LAYOUTS[layout]
    mask = None if share is None else problem.mask(share)
    grad = lay_out(integers(*problem.output_shape, dtype=dtype))
    with launches() as seen:
        problem.check(lay_out(x), weight, bias, mask=mask)
        problem.check_gradients(lay_out(x), weight, bias, grad=grad, mask=mask)
    return seen


def test_these_are_all_the_tiles():
    tiles = module("tiles")
    kinds = tiles.Product, tiles.Patch
    found = {name: tile[:2] for name, tile in vars(tiles).items() if isinstance(tile, kinds)}
    assert found == PRODUCTS | PATCHES


@around_the_edge
@pytest.mark.parametrize("name", ["NARROW", "SMALL", "WIDE", "TINY"])
def test_products(name, beyond, tf32_card):
    """Above its widest result, only float64 stays with the small tile, and none with the narrow.

    The wide one needs matrix units and whole vectors, and the tiny one four axes and no vectors.
    """
    rows, outputs = tile = PRODUCTS[name]
    dtype = torch.float64 if (name, beyond) == ("SMALL", 1) else torch.float32
    channels, more_axes = beyond * (4 if name == "WIDE" else 1), (1,) * (3 * (name == "TINY"))
    outputs += min(channels, 0) if name == "NARROW" else channels
    problem = case((rows + beyond, *more_axes), (1, *more_axes), rows + channels, outputs, batch=1)
    is_planar = name == "TINY" or (beyond and name != "WIDE")
    seen = check(problem, "contiguous" if is_planar else "channels_last", dtype=dtype)
    assert tile in arguments_of(seen, "direct", "ROWS", "OUTPUTS")
    assert arguments_of(seen, "weight_gradient", "COLUMNS", "OUTPUTS") == {tile}


@pytest.mark.parametrize("count", [0, 1, 127, 128, 129])
def test_counts_of_active_rows(count):
    problem = case((100,), (3,), padding=1)
    mask = (torch.randperm(200) < count).view(2, 100)
    out, require = integers(*problem.output_shape), None if count else bool
    problem.check(mask=mask, out=out, require=require)
    problem.check_gradients(mask=mask, require=require)


@pytest.mark.parametrize(
    ("problem", "kernel", "tiles"),
    [
        (case((150,), (2,), 2, 2, groups=5), "direct", 15),
        (pruned_case((150,), (2,), 2, 12), "pruned", 36),
    ],
    ids=["dense", "pruned"],
)
def test_more_tiles_than_programs(problem, kernel, tiles):
    with launches() as seen:
        problem.check(mask=problem.mask(0.9))
    assert (seen[-1].name, seen[-1].programs < tiles) == (kernel, True)


def test_more_tiles_of_pixels_than_programs():
    x, mask = channels_last(integers(1, 33, 300)), random_mask(1, 1, 300, share=0.9)
    out = torch.zeros_like(x)
    with launches() as seen:
        module("region").TritonRegion(mask).copy(x, out)
    assert_exact(out, x * mask)
    assert seen[-1].programs < 2 * math.ceil(270 / 16)


@pytest.mark.parametrize("share", [None, 0.7, 0.01], ids=["all", "most", "idle parts"])
@pytest.mark.parametrize(
    ("problem", "kernel"),
    [
        (case((201,), (2,), 2, 3), "weight_gradient"),
        (case((261,), (2,), 1, 1, groups=2), "depthwise_gradient"),
        (pruned_case((520,), (2,), 2, 2, density=0.7), "pruned_gradient"),
    ],
    ids=["dense", "depthwise", "pruned"],
)
def test_reductions_in_several_parts(problem, kernel, share):
    (x, weight, _), grad = problem.integers(), integers(*problem.output_shape)
    mask = None if share is None else problem.mask(share)
    with launches() as seen:
        problem.run(channels_last(x), weight.requires_grad_(), mask=mask).backward(grad)
    assert_exact(weight.grad, problem.expected_gradients(grad, x, weight, mask)[1])
    assert min(arguments_of(seen, kernel, "parts")) > (1,)


@around_the_edge
@pytest.mark.parametrize("name", PATCHES)
def test_depthwise_patches(name, beyond):
    """Positions count strips: of four outputs, or of eight along many taps."""
    (strips, channels), (taps, gap, rows) = PATCHES[name], (4, 3, 8) if "FEW" in name else (2, 1, 4)
    size = (strips + beyond) * rows + (taps - 1) * gap - abs(beyond)
    problem = case((size,), (taps,), 1, 1, groups=channels + beyond, batch=1, dilation=gap)
    seen = check(problem, "contiguous" if "PLANES" in name else "channels_last")
    for kernel in "depthwise", "depthwise_gradient":
        assert arguments_of(seen, kernel, "POSITIONS", "CHANNELS") == {PATCHES[name]}


@pytest.mark.parametrize(
    "problem",
    [
        case((38,), (37,), 1, 1, groups=2, batch=1),
        case((36,), (34,), 1, 1, groups=2, batch=1, padding=1),
        case((19,), (3,), 1, 2, groups=3, stride=3, dilation=2, padding=2),
        case((60,), (2,), 1, 1, groups=2, dilation=47, stride=2),
        case((3,), (4,), 1, 2, groups=2, stride=2, transposed=True, output_padding=1),
        case((3,), (2,), 1, 1, groups=2, stride=3, dilation=2, transposed=True),
        case((2, 3, 2), (2, 3, 1), 1, 1, groups=2, batch=1, padding=(0, 1, 0)),
        case((2, 2, 3, 2), (1, 2, 3, 1), 1, 2, groups=2, batch=1, padding=(0, 0, 1, 0)),
        case((5,), (3,), 1, 1, groups=2, padding=2, padding_mode="reflect"),
    ],
    ids=str,
)
def test_depthwise_slides(problem):
    check(problem, share=None if problem.kernel[0] % 2 else 0.7)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_short_last_run_of_taps_lets_in_no_nan(transposed):
    x, weight = torch.ones(1, 2, 30), torch.ones(2, 1, 11)
    x[..., 15] = math.nan
    names = ("conv_transpose", "conv_transpose1d") if transposed else ("conv", "conv1d")
    ours, theirs = getattr(sc, names[0]), getattr(torch, names[1])
    assert_exact(ours(x, weight, groups=2).isnan(), theirs(x.isnan().float(), weight, groups=2) > 0)


@pytest.mark.parametrize("make", [case, pruned_case], ids=["dense", "pruned"])
def test_a_long_kernel_of_prime_length(make):
    check(make((40,), (37,), 2, 2, padding=3))


@around_the_edge
def test_pruned_rows_and_entries(beyond):
    check(pruned_case((128 + beyond,), (1,), 8 + beyond, 2, batch=1, density=1))


@pytest.mark.parametrize("beyond", [-1, 1])
@each_layout
def test_patches_of_pooling_and_blocks(layout, beyond):
    patch = PATCHES["PLANES" if layout == "contiguous" else "PIXELS"]
    (positions, channels), lay_out = (size + beyond for size in patch), LAYOUTS[layout]
    for pool in check_max, check_average:
        pool(lay_out(integers(1, channels, positions + 1)), kernel_size=2, stride=1)
    check_copies((1, channels, positions + 5), (positions,), 1, lay_out)


@pytest.mark.parametrize("share", [0, 0.3, 1])
@pytest.mark.parametrize("size", [1, 1023, 1024, 1025, 3000])
def test_listing_a_mask(size, share):
    check_listing(random_mask(1, 1, size, share=share))


def test_listing_more_runs_than_programs(monkeypatch):
    monkeypatch.setattr(module("region"), "_RUN", 8)
    check_listing(random_mask(2, 1, 101))


def check_listing(mask):
    rows = module("region").TritonRegion(mask)
    assert_exact(rows.listed()[: int(rows.counted())], mask.flatten().nonzero()[:, 0])
