"""The two operators between which quantized models compute."""

import pytest
import torch

from skimconv.ops.quantization import DEQUANTIZE, QUANTIZE, dequantize, quantize

SCALE, ZERO = torch.tensor(0.5), torch.tensor(3, dtype=torch.uint8)
SCALES, ZEROS = torch.tensor([1.0, 2.0]), torch.tensor([0, -1], dtype=torch.int8)
X = torch.ones(3, 2)


def test_ties_go_to_even_and_the_ends_saturate():
    x = torch.tensor([-9, -0.75, -0.25, 0.25, 0.75, 1.25, 200, torch.inf])
    integers = quantize(x, SCALE, ZERO, 0, 0, 255, True)
    assert integers.tolist() == [0, 1, 3, 3, 5, 5, 255, 255]
    assert dequantize(integers, SCALE, ZERO, 0).tolist() == [-1.5, -1, 0, 0, 1, 1, 126, 126]
    assert quantize(x, SCALE, ZERO, 0, 2, 127, True).tolist() == [2, 2, 3, 3, 5, 5, 127, 127]


def test_dividing_and_multiplying_round_as_they_say():
    scale, zero = torch.tensor(0.3), torch.tensor(0, dtype=torch.int8)
    x = (torch.arange(-100, 100) + 0.5) * scale
    divided, multiplied = (quantize(x, scale, zero, 0, -128, 127, each) for each in (True, False))
    assert torch.equal(divided, (x / scale).round().to(torch.int8))
    assert torch.equal(multiplied, (x * (1 / scale.item())).round().to(torch.int8))
    assert not torch.equal(divided, multiplied)


@pytest.mark.parametrize("axis", [1, -3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_along_an_axis(axis, dtype):
    x = torch.full((2, 2, 3, 3), 4, dtype=dtype).contiguous(memory_format=torch.channels_last)
    integers = quantize(x, SCALES.to(dtype), ZEROS, axis, -128, 127, False)
    assert integers[1, :, 2, 1].tolist() == [4, 1]
    y = dequantize(integers, SCALES.to(dtype), ZEROS, axis)
    torch.testing.assert_close(y, x, check_stride=True)


def test_the_ends_of_int32_do_not_wrap():
    bounds, zero = torch.iinfo(torch.int32), ZERO.int()
    found = quantize(torch.tensor([-1e20, 1e20]), SCALE, zero, 0, bounds.min, bounds.max, True)
    assert found.tolist() == [bounds.min, bounds.max]


def test_registration():
    torch.library.opcheck(QUANTIZE, (X.mT, SCALES, ZEROS, 0, -127, 127, True))
    torch.library.opcheck(DEQUANTIZE, (X.byte(), SCALE, ZERO, 0))


@pytest.mark.parametrize(
    ("operator", "arguments", "reason"),
    [
        (QUANTIZE, (X.int(), SCALE, ZERO, 0, 0, 255, True), "x is torch.int32"),
        (QUANTIZE, (X, ZERO, ZERO, 0, 0, 255, True), "scale is torch.uint8"),
        (QUANTIZE, (X, SCALE, ZERO.long(), 0, 0, 255, True), "zero is torch.int64"),
        (QUANTIZE, (X, SCALE, ZERO, 0, -1, 255, True), "low and high"),
        (QUANTIZE, (X, SCALE, ZERO, 0, 9, 8, True), "low and high"),
        (QUANTIZE, (X, SCALES, ZEROS, 2, 0, 9, True), "axis is 2"),
        (QUANTIZE, (X, SCALES, ZEROS, 0, 0, 9, True), r"scale has shape \[2\]"),
        (QUANTIZE, (X, SCALES, ZERO, 1, 0, 9, True), r"zero has shape \[\]"),
        (DEQUANTIZE, (X, SCALE, ZERO, 0), "dtype of zero"),
        (DEQUANTIZE, (X.byte(), SCALE.to("meta"), ZERO, 0), "scale is on meta"),
    ],
)
def test_bad_operands(operator, arguments, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        operator(*arguments)
