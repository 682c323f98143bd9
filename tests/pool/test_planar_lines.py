"""Long lines of a channels-first map, whose like windows are reduced a vector at a time."""

import math

import pytest
import torch

from pool.checks import check_average, check_max
from skimconv.jit.target import AVX2, AVX512, NEON, use_target
from support.tensors import guarded, integers

pytestmark = pytest.mark.usefixtures("llvm")

WINDOWS = [
    {"kernel_size": 3, "stride": 1, "padding": 1},
    {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True},
    {"kernel_size": 2, "stride": 3, "dilation": 2},
]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("target", [AVX2, AVX512, NEON], ids=lambda target: target.machine.name)
def test_lengths_around_a_vector_of_outputs(target, window):
    with use_target(target.on_host()):
        for outputs in 8, 10, 17, 18, 35:
            x = guarded(integers(2, 2, 4, outputs * window["stride"]), "end")
            check_max(x, **window)
            check_average(x, **window, count_include_pad=False)


def test_a_line_of_several_pieces_with_ties_and_nan():
    x = integers(1, 2, 5001, most=1)
    check_average(x, output_size=2500)
    check_max(x, output_size=1667)
    check_max(x.masked_fill(torch.rand(x.shape) < 0.2, math.nan), **WINDOWS[1])
