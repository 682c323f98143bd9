"""Every register tile of every target on this host, at sizes around its edges.

Operands end or start at an unreadable page, so a stray access is a segmentation fault, and all
fresh memory is NaN, so a missed store shows.
"""

import itertools
import math

import pytest
import torch

from llvm.steering import each_tile, forcing
from skimconv.jit.target import host_target, use_target
from skimconv.jit.types import F32, TYPE_OF
from support.cases import case
from support.compare import assert_exact
from support.kernels import kernels_launched
from support.strategies import PADDING_MODES
from support.tensors import DTYPES, GUARDED_SIDES, channels_last, guarded, integers, random_mask

each_layout = pytest.mark.parametrize("lay_out", [channels_last, torch.Tensor.contiguous])


@pytest.fixture(autouse=True)
def _fresh_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def first():
    """The algorithm to force where it applies."""
    return "depthwise"


@pytest.fixture(autouse=True)
def _on_the_operands_themselves(first):
    """Winograd's kernel has tests of its own, and a copy of x would hide a stray access."""
    with forcing(first, "direct"), kernels_launched() as names:
        yield
    assert names & {"direct", "depthwise", "depthwise_stencil"}
    assert "winograd" not in names


def around(*edges):
    return sorted({1} | {edge + step for edge in edges for step in (-1, 0, 1)} - {0})


def guarded_operands(problem, lay_out, dtype, side):
    x, weight, bias = problem.integers(dtype, most=3 if dtype.itemsize > 2 else 1)
    return [guarded(each, side) for each in (lay_out(x), weight, bias)]


def check_forward(problem, lay_out=channels_last, dtype=torch.float32, shares=(None, 0.6)):
    for side, share in itertools.product(GUARDED_SIDES, shares):
        operands = guarded_operands(problem, lay_out, dtype, side)
        mask = None if share is None else guarded(problem.mask(share), side)
        out = guarded(lay_out(torch.full(problem.output_shape, math.nan, dtype=dtype)), side)
        # `out` starts as NaN, so here even a single output of 0 is evidence.
        problem.check(*operands, mask=mask, out=out, require=bool)


def check_backward(problem, lay_out=channels_last, dtype=torch.float32, shares=(None, 0.2)):
    for side, share in itertools.product(GUARDED_SIDES, shares):
        operands = guarded_operands(problem, lay_out, dtype, side)
        mask = None if share is None else guarded(problem.mask(share), side)
        grad = guarded(lay_out(integers(*problem.output_shape, dtype=dtype, most=1)), side)
        problem.check_gradients(*operands, grad=grad, mask=mask)


@each_tile
def test_forward_around_the_tile(target):
    (tile,), lanes = target.machine.tiles, target.lanes(F32)
    widths = around(lanes, tile.vectors * lanes, 2 * tile.vectors * lanes)
    with use_target(target):
        for rows, outputs in itertools.product(around(tile.rows, 2 * tile.rows), widths):
            check_forward(case((rows,), (3,), 3, outputs, batch=1, padding=1))
        check_forward(case((5, 7), (3, 3), 3, widths[-1], groups=2, padding=1), torch.clone)


@each_tile
def test_backward_around_the_tile(target):
    (tile,), lanes = target.machine.tiles, target.lanes(F32)
    width = tile.vectors * lanes
    with use_target(target):
        for rows, outputs in zip(around(8, 16), itertools.cycle(around(width))):
            check_backward(case((rows,), (3,), width + 1, outputs, batch=3, padding=1))


@each_layout
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_dtype_around_a_vector(dtype, lay_out):
    for channels in around(host_target().lanes(TYPE_OF[dtype]))[1:]:
        check_forward(case((3, 5), (3, 3), channels, channels, padding=1), lay_out, dtype)
        check_backward(case((3, 5), (3, 3), 3, channels, padding=1), lay_out, dtype)


@each_layout
def test_every_count_of_input_channels(lay_out):
    for inputs in *range(1, 10), 15, 16, 17, 33:
        problem = case((5, 7), (3, 3), inputs, 31, padding=1)
        check_forward(problem, lay_out)
        check_backward(problem, lay_out)


@each_layout
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("first", ["depthwise", "direct"])
def test_depthwise_around_a_vector_of_channels_and_of_pixels(stride, lay_out):
    lanes = host_target().lanes(F32)
    for channels, length in itertools.product(around(lanes)[1:], around(lanes, 2 * lanes)[1:]):
        problem = case((4, length), (3, 3), 1, 1, groups=channels, stride=stride, padding=1)
        check_forward(problem, lay_out)
        check_backward(problem, lay_out)


@each_layout
@pytest.mark.parametrize(
    "problem",
    [
        *(case((4, 5), (3, 4), padding="full", padding_mode=mode) for mode in PADDING_MODES),
        case((7, 8), (2, 3), stride=(3, 2), dilation=(2, 1), padding=(4, 0)),
        case((3, 4), (3, 2), transposed=True, stride=(2, 3), padding=1, output_padding=1),
        case((2, 3, 2, 3), (3, 3, 3, 3), groups=2, padding=1),
    ],
    ids=str,
)
def test_borders_stay_inside_the_operands(problem, lay_out):
    check_forward(problem, lay_out)
    check_backward(problem, lay_out)


@pytest.mark.parametrize("size", around(64, 128, 1 << 16, 2 << 16))
def test_masks_around_a_word_and_a_task(size):
    x, weight = integers(1, 1, size), integers(2, 1, 1)
    for side in GUARDED_SIDES:
        mask = random_mask(size, share=0.1)
        mask[0] = mask[-1] = True
        y = case((size,), (1,)).run(x, weight, mask=guarded(mask, side))
        assert_exact(y, x * weight[:, 0] * mask)


@each_layout
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(case((61, 53), (3, 3), 9, 31, padding=1), id="many rows"),
        pytest.param(case((5, 5), (3, 3), 201, 131, batch=1, padding=1), id="many panels"),
        pytest.param(case((29, 31), (3, 3), 67, 35, groups=2, stride=2), id="rows and panels"),
        pytest.param(case((19, 23), (4, 4), 9, 31, transposed=True, stride=2), id="phases"),
        pytest.param(case((61, 53), (3, 3), 1, 1, groups=35, padding=1), id="depthwise"),
    ],
)
def test_work_split_into_many_tasks(problem, threads, lay_out, set_threads):
    set_threads(threads)
    x, weight, bias = problem.integers()
    for mask in None, problem.mask(0.2):
        problem.check(lay_out(x), weight, bias, mask=mask)
        problem.check_gradients(lay_out(x), weight, bias, mask=mask)


@pytest.mark.parametrize("first", ["channels_last(direct)"])
def test_the_channels_last_copy_around_a_square_of_vectors():
    lanes = host_target().lanes(F32)
    with kernels_launched() as names:
        for channels, pixels in itertools.product(around(lanes, 2 * lanes)[1:], repeat=2):
            check_forward(case((pixels,), (3,), channels, padding=1), torch.Tensor.contiguous)
    assert "transposing" in names
