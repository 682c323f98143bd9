"""Cross-compiles kernels for each vector target, and reads their innermost loops."""

import re
from typing import NamedTuple

import pytest
import torch

from llvm.steering import forcing
from skimconv.backends.llvm.conv.kernel import direct
from skimconv.jit.target import AVX2, AVX512, NEON, use_target
from skimconv.jit.types import F32, F64, TYPE_OF
from support.cases import case
from support.kernels import variants_used
from support.tensors import channels_last, integers

TARGETS = (AVX2, AVX512, NEON)
each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.machine.name)


class Loop(NamedTuple):
    fmas: int  # of the target's full width
    stack_accesses: list[str]


def fma_pattern(target, dtype):
    if target.cpu.is_arm:
        return r"fmla\s+v\d+\.2d" if dtype == F64 else r"fmla\s+v\d+\.4s"
    register = {32: "ymm", 64: "zmm"}[target.machine.vector_bytes]
    return rf"vfmadd\d+p{'d' if dtype == F64 else 's'}\s.*%{register}\d+$"


def stack_pattern(assembly):
    """The frame pointer is an ordinary register unless the prologue sets it."""
    has_frame = re.search(r"movq\s+%rsp, %rbp|(mov|add)\s+x29, sp", assembly)
    return r"\(%rsp|\[sp" + (r"|\(%rbp|\[x29" if has_frame else "")


def innermost_loops(assembly, target, dtype):
    """Those with no label inside them."""
    stack = stack_pattern(assembly)
    for block in re.split(r"^(?=\.LBB\w+:)", assembly, flags=re.MULTILINE)[1:]:
        label = re.escape(block.partition(":")[0])
        if loop := re.match(rf"{label}:.*\s{label}$", block, flags=re.DOTALL | re.MULTILINE):
            lines = loop.group().splitlines()
            fmas = [line for line in lines if re.search(fma_pattern(target, dtype), line)]
            yield Loop(len(fmas), [line for line in lines if re.search(stack, line)])


def hottest_loop(target, dtype, tile):
    assembly = direct.assembly(target, dtype, tile, False, "zeros")
    return max(innermost_loops(assembly, target, dtype))


def assert_fills_the_tile_from_registers(loop, tile):
    assert loop.fmas > 0
    assert loop.fmas % (tile.rows * tile.vectors) == 0
    assert loop.stack_accesses == []


@pytest.mark.parametrize(
    ("target", "tile"),
    [
        pytest.param(target, tile, id=f"{target.machine.name}-{tile.rows}x{tile.vectors}")
        for target in TARGETS
        for tile in target.machine.tiles
    ],
)
def test_every_tile_has_vector_fmas_and_no_spills(target, tile):
    assert_fills_the_tile_from_registers(hottest_loop(target, F32, tile), tile)


@each_target
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_the_best_tile_has_no_spills_in_other_dtypes(target, dtype):
    tile = target.machine.tiles_for(dtype)[0]
    assert_fills_the_tile_from_registers(hottest_loop(target, TYPE_OF[dtype], tile), tile)


@pytest.mark.parametrize("target", [AVX2, NEON], ids=lambda target: target.machine.name)
def test_spills_of_an_oversized_tile_are_seen(target):
    tile = target.machine.tiles[0]._replace(rows=8, vectors=target.machine.registers // 8 + 1)
    assert hottest_loop(target, F32, tile).stack_accesses


@each_target
def test_the_kernels_of_a_masked_backward_pass_keep_their_sums_in_registers(target):
    channels = target.machine.tiles[0].vectors * target.lanes(F32)
    problem = case((5, 5), (3, 3), channels, channels)
    x, weight, _ = problem.integers()
    with use_target(target.on_host()), forcing("direct"):
        y = problem.run(
            channels_last(x).requires_grad_(), weight.requires_grad_(), mask=problem.mask(0.1)
        )
        with variants_used() as used:
            y.backward(channels_last(integers(*y.shape)))
    hottest = []
    for kernel, parameters, named in used:
        assembly = kernel.assembly(target, *parameters, **dict(named))
        loop = max(innermost_loops(assembly, target, F32), default=Loop(0, []))
        if loop.fmas >= target.machine.registers // 2:
            hottest.append(loop)
    assert len(hottest) >= 2, "one for the input's gradient and one for the weight's"
    for loop in hottest:
        assert not [line for line in loop.stack_accesses if re.search(r"%[xyz]mm|\sq\d", line)]
