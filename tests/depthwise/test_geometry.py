"""Every kind of geometry, forward and backward, in both layouts."""

import pytest

from depthwise.checks import channels_last, check, contiguous, each_layout, kernels_chosen, layer
from support.strategies import PADDING_MODES

FORWARD = [
    layer((37,), (3,), padding=1),
    layer((9, 11), (3, 3), padding=1),
    layer((4, 5, 9), (3, 3, 3), padding=1),
    layer((3, 4, 3, 6), (2, 3, 1, 3), padding=(1, 1, 0, 1)),
    layer((1, 1), (3, 3), padding=1),
    layer((5, 9), (1, 1)),
    layer((7, 7), (7, 7), padding=3),
    layer((7, 7), (31, 31), padding=15, batch=1),
    layer((33, 35), (31, 31), 9, padding=15, batch=1),
    layer((12, 9), (31, 3), padding=(15, 1)),
    layer((40,), (4,), padding=[(3, 0)]),
    layer((70,), (31,), padding=[(30, 0)]),
    layer((40,), (3,), padding=[(8, 0)], dilation=4),
    layer((9, 13), (3, 3), padding=(4, 5)),
    layer((11, 13), (3, 3), stride=2, padding=1),
    layer((12, 14), (3, 3), stride=2, padding="same"),
    layer((13, 23), (2, 2), stride=(4, 3)),
    layer((14, 17), (3, 3), stride=(3, 2), dilation=2, padding=2),
    layer((9, 8, 5), (3, 2, 3), stride=(2, 3, 1), dilation=(3, 2, 1), padding=(3, 1, 1)),
    layer((90,), (16,), stride=8, padding=4),
    layer((9, 11), (3, 3), 5, multiplier=2, padding=1),
    layer((9, 11), (3, 3), 7, multiplier=3, stride=2, padding=1),
    layer((21,), (3,), 2, multiplier=17, padding=1),
]
TRANSPOSED = [
    layer((9, 11), (3, 3), transposed=True, padding=1),
    layer((5, 7), (3, 3), transposed=True, stride=2, padding=1, output_padding=1),
    layer((5, 6), (4, 4), transposed=True, stride=2, padding=1),
    layer((4, 7), (2, 2), transposed=True, stride=3),
    layer((3, 4, 5), (2, 3, 3), transposed=True, stride=(2, 3, 2), dilation=(1, 2, 2), padding=1),
    layer((2, 3, 2, 5), (2, 2, 3, 3), transposed=True, stride=(2, 1, 2, 1), padding="same"),
    layer((13,), (16,), transposed=True, stride=8, padding=4),
    layer((12, 14), (3, 3), transposed=True, padding=(4, 5)),
    layer((5, 7), (3, 3), 5, multiplier=3, transposed=True, stride=2, padding=1),
]


@each_layout
@pytest.mark.parametrize("problem", FORWARD + TRANSPOSED, ids=str)
def test_results_and_gradients(problem, lay_out):
    check(problem, lay_out)


@pytest.mark.parametrize("kernel", range(1, 32))
def test_every_kernel_size(kernel):
    check(layer((45,), (kernel,), padding="same"), channels_last)


@each_layout
@pytest.mark.parametrize("mode", PADDING_MODES[1:])
def test_padding_modes(mode, lay_out):
    check(layer((6, 9), (3, 3), padding=(2, 1), padding_mode=mode), lay_out)


@pytest.mark.parametrize(
    ("problem", "lay_out", "kernel"),
    [
        (layer((6, 15), (3, 3), padding=1), channels_last, "stencil"),
        (layer((6, 15), (7, 7), padding=3, stride=2), channels_last, "stencil"),
        (layer((6, 15), (7, 7), padding=3), channels_last, "packed"),
        (layer((6, 15), (3, 3), padding=1), contiguous, "packed"),
        (layer((6, 15), (3, 31), padding=(1, 15)), channels_last, "packed"),
        (layer((6, 15), (3, 3), multiplier=2, padding=1), channels_last, "packed"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_these_cases_reach_both_kernels(problem, lay_out, kernel):
    assert kernels_chosen(problem, lay_out) == {kernel}
