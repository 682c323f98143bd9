"""Chooses the route of a dense convolution from its shape and the share of active outputs.

The estimates only have to be right near the break-even, where either route will do. They come
from sweeps of channels, kernels, sizes and layouts beside PyTorch on an AVX2 machine.
"""

import functools
import math
from enum import Enum, auto

import torch
from torch import Tensor

from skimconv.backends.llvm import depthwise, winograd
from skimconv.backends.torch.conv import NATIVE_RANK
from skimconv.jit import threads
from skimconv.ops.conv.rules import Problem


class Route(Enum):
    TORCH = auto()
    GATHER = auto()
    DEPTHWISE = auto()


_SECONDS_PER_PRODUCT = 1 / 40e9  # on one thread
_PRODUCTS_PER_ELEMENT = 20  # reading or writing one takes as long
_SECONDS_PER_WALK = 30e-6  # that a launch costs beyond a call into PyTorch
# The gather kernel spends a vector on each depthwise channel, but skips single pixels.
_DEPTHWISE_LEAST_SHARE = 0.02


def choose(problem: Problem, x: Tensor, share: float, backend: str, backward: bool) -> Route:
    """`backend` is "auto" or "llvm", and no operand is empty."""
    planar, few_active = x.stride(1) != 1, share < _DEPTHWISE_LEAST_SHARE
    own, break_even = _own_route(problem, x.dtype, planar, few_active, backward, threads.count())
    return own if backend == "llvm" or share <= break_even else Route.TORCH


def _depthwise_is_faster(problem: Problem, planar: bool, backward: bool) -> bool:
    """Its lanes are channels and its tiles run along the last axis, so it needs enough of both."""
    line = problem.geometry.axes[-1]
    copies_singly = problem.out_channels >= 8 * problem.in_channels and not planar and not backward
    return problem.out_channels >= 8 and max(line.input, line.output) >= 4 and not copies_singly


@functools.lru_cache(maxsize=1024)
def _own_route(
    problem: Problem,
    dtype: torch.dtype,
    planar: bool,
    few_active: bool,
    backward: bool,
    threads: int,
) -> tuple[Route, float]:
    """Our kernel for this problem, and the share of active outputs up to which it is faster."""
    geometry = problem.geometry
    # With one input channel the gather kernel is better: it fills its lanes with outputs.
    if (
        problem.in_channels > 1
        and not few_active
        and depthwise.suits(geometry, problem.in_channels)
    ):
        is_faster = geometry.rank > NATIVE_RANK or _depthwise_is_faster(problem, planar, backward)
        return Route.DEPTHWISE, 1 if is_faster else 0
    inputs, outputs = math.prod(geometry.input_shape), math.prod(geometry.output_shape)
    pairs = (inputs if geometry.transposed else outputs) * geometry.taps * problem.in_channels
    products = pairs * problem.out_channels / geometry.groups
    elements = inputs * problem.in_channels + outputs * problem.out_channels
    work = problem.batch * (products + elements * _PRODUCTS_PER_ELEMENT) * (2 if backward else 1)
    seconds = work * _SECONDS_PER_PRODUCT / threads
    phases = (
        math.prod(axis.stride for axis in geometry.axes) if geometry.transposed or backward else 1
    )
    if geometry.rank > NATIVE_RANK and phases <= 256:
        return Route.GATHER, 1
    return Route.GATHER, (1 - phases * _SECONDS_PER_WALK / seconds) / _slowness(
        problem, dtype, planar, backward
    )


def _slowness(problem: Problem, dtype: torch.dtype, planar: bool, backward: bool) -> float:
    """The gather kernel's time for a row over PyTorch's, erring on the slow side."""
    narrowest = min(problem.in_channels, problem.out_channels) // problem.geometry.groups
    when_wide = 0.95 if backward else 1.1
    slowness = when_wide if narrowest >= 32 else 1.3 if narrowest >= 16 else 2.0
    if winograd.suits(*problem[:4]):
        slowness *= 0.85
    if problem.geometry.groups == problem.in_channels > 1:
        slowness *= 8
    if dtype != torch.float32:  # where PyTorch is slow, unless the CPU multiplies that type itself
        slowness *= 8 if _has_instructions_for(dtype) else 0.7
    return slowness * (1.3 if planar else 1)


def _has_instructions_for(dtype: torch.dtype) -> bool:
    names = {
        torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
        torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
    }
    return any(torch.cpu.get_capabilities().get(name) for name in names.get(dtype, ()))
