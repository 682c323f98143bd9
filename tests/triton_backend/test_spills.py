"""No tile that we choose runs out of registers. A sweep that `--every-variant` asks for.

`test_ahead_of_time.py` checks the variants that every run can afford.
"""

import contextlib
import itertools
from unittest import mock

import pytest
import torch

pytest.importorskip("triton", minversion="3.6")

import skimconv as sc
from skimconv.backends.triton import arguments
from skimconv.core.activation import Activation
from triton_backend.calls import forward_and_back, image, layer
from triton_backend.stand_in import on_stand_in
from triton_backend.watching import around_launches

NUMBERS = {
    "tf32": torch.float32,
    "float32": torch.float32,
    "float16": torch.float16,
    "float64": torch.float64,
}
# Channels that are lacking from a multiple of 8, and whether the map is planar.
LAYOUTS = (0, False), (1, False), (0, True)


def with_longest_epilogue(run, launch):
    given = launch.arguments
    if "epilogue" in given:
        out = given["out"].start
        given = given | {"epilogue": arguments.as_epilogue(out, out, Activation("gelu"))}
    run(given)


def wide_offsets(is_wanted):
    wide = mock.patch.object(arguments, "_MOST_NARROW", 0)
    return wide if is_wanted else contextlib.nullcontext()


def dense(dtype):
    """The costliest addresses that each kind of tile gets, and for the largest the plainest too."""
    for (lacking, planar), outputs in itertools.product(LAYOUTS, (32, 64, 128)):
        cases = [(3, "circular")] if lacking or planar else [(2, "zeros"), (3, "zeros")]
        for rank, mode in *cases, (4, "circular"):
            x = image(64 - lacking, dtype, planar, (4,) * rank)
            mask = torch.ones(x.shape[2:]) if rank > 2 else None
            with wide_offsets(rank > 3):
                layer(x, outputs - lacking, *(3,) * rank, mask=mask, padding_mode=mode)


def depthwise(dtype):
    """The longest lines of each tile."""
    windows = (3, 1), (4, 1), (9, 1), (31, 1), (9, 4)
    for (lacking, planar), (taps, gap) in itertools.product(LAYOUTS, windows):
        x = image(32 - lacking, dtype, planar, (8, 8, 8))
        channels, mask = x.shape[1], torch.ones(x.shape[2:])
        with wide_offsets(True):
            layer(x, channels, taps, taps, taps, groups=channels, dilation=gap, mask=mask)


def sparse(dtype):
    for lacking, inputs, outputs in itertools.product((0, 1), (16, 64), (32, 64)):
        x = sc.SparseTensor.from_dense(image(inputs - lacking, dtype) + 1)
        weight = torch.zeros(outputs, inputs - lacking, 3, 3, dtype=dtype)
        forward_and_back(lambda x, w: sc.conv(x, w, w[:, 0, 0, 0], padding=1, sites=x), x, weight)


def spilling(card, family, numbers):
    torch.backends.cudnn.allow_tf32 = numbers == "tf32"
    with around_launches(with_longest_epilogue):
        globals()[family](NUMBERS[numbers])
    assert card.variants
    return [each[:5] for each in card.variants if each.spilled_bytes]


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("numbers", NUMBERS)
@pytest.mark.parametrize("family", ["dense", "depthwise", "sparse"])
def test_nothing_spills(family, numbers, target, request):
    if not request.config.getoption("every_variant"):
        pytest.skip("needs --every-variant")
    assert not on_stand_in(target, spilling, family, numbers)
