"""Loads and stores of the 16-bit floats, against PyTorch's conversions."""

import math

import pytest
import torch

from skimconv.jit.kernel import kernel
from skimconv.jit.target import BASELINE, host_cpu, host_target, use_target
from skimconv.jit.types import TYPE_OF
from support.cases import case

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
each_width = pytest.mark.parametrize("lanes", [1, 8])


@pytest.fixture(autouse=True, params=["host", "x86-64 without F16C"])
def _target(request):
    triple = host_cpu().triple
    if request.param != "host" and not triple.startswith("x86_64"):
        pytest.skip("the host is not x86")
    oldest = BASELINE._replace(cpu=BASELINE.cpu._replace(triple=triple))
    assert not oldest.cpu.converts_float16 or request.param == "host"
    with use_target(host_target() if request.param == "host" else oldest):
        yield


@kernel
def convert(b, FROM, TO, LANES):
    source, result, count = b.pointer("source", FROM), b.pointer("result", TO), b.integer("count")
    with b.tasks(), b.span(0, count, LANES) as index:
        result.store(index, source.load(index, LANES))


def assert_converts_like_pytorch(source, dtype, lanes):
    assert len(source) % lanes == 0
    result, expected = torch.empty_like(source, dtype=dtype), source.to(dtype)
    variant = convert(TYPE_OF[source.dtype], TYPE_OF[dtype], lanes)
    variant.launch(1, source=source, result=result, count=len(source))
    same = (result == expected) & (result.signbit() == expected.signbit())
    wrong = ~torch.where(expected.isnan(), result.isnan(), same)
    assert not wrong.any(), f"{source[wrong]} became {result[wrong]}, not {expected[wrong]}"


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


@each_dtype
@each_width
def test_every_value_widens(dtype, lanes):
    assert_converts_like_pytorch(every_value(dtype), torch.float32, lanes)


@each_dtype
@each_width
def test_every_value_and_every_tie_and_their_neighbours_narrow(dtype, lanes):
    values = every_value(dtype).double()
    largest, below = torch.finfo(dtype).max, values[values.isfinite()].sort().values[-2].item()
    overflow = largest + (largest - below) / 2
    ties = (values + values.roll(1)) / 2
    ties[values.isinf()] = values[values.isinf()].sign() * overflow
    exact = torch.cat([values, ties]).float()
    neighbours = [exact.nextafter(torch.tensor(way)) for way in (-math.inf, math.inf)]
    any_bits = torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32).view(torch.float32)
    assert_converts_like_pytorch(torch.cat([exact, *neighbours, any_bits]), dtype, lanes)


@each_dtype
def test_a_convolution_links_and_runs(dtype):
    problem = case((7, 9), (3, 3), padding=1)
    problem.check(*problem.integers(dtype, most=1), mask=problem.mask())
