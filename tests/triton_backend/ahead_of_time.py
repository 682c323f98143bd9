"""Compiles, for a card that need not be there, what the launchers would run on it.

`python ahead_of_time.py sm_90` prints one line of JSON for each variant. It is a program because
the tests' own process has Triton's interpreter in place of its compiler.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import skimconv as sc
from skimconv.backends import triton as backend
from skimconv.backends.triton import launch
from skimconv.core.activation import Activation
from skimconv.core.layout import spec_of
from skimconv.core.operations import Formula
from skimconv.core.problem import Apply, BlockCopy, BlockInputs, Move
from skimconv.select import selector_for

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
_MATRIX_INSTRUCTION = re.compile(r"wgmma\.mma_async|mma\.sync|v_mfma")
_TILE = ("ROWS", "COLUMNS", "OUTPUTS", "POSITIONS", "CHANNELS")


def compile_instead_of_launching(target):
    compiler, seen = make_backend(target), set()

    def run(kernel, programs, device, arguments):
        bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
        bound, specialisation, options = bind(**arguments)
        tile = [arguments[name] for name in _TILE if name in arguments]
        if (key := (kernel.__name__, str(specialisation))) in seen:
            return
        seen.add(key)
        options, *source = kernel._pack_args(compiler, arguments, bound, specialisation, options)
        built = triton.compile(ASTSource(kernel, *source), target, vars(options))
        assembly = built.asm["ptx" if target.backend == "cuda" else "amdgcn"]
        facts = {
            "kernel": kernel.__name__,
            "tile": tile,
            "shared_bytes": built.metadata.shared,
            "multiplies_matrices": bool(_MATRIX_INSTRUCTION.search(assembly)),
            "has_atomics": "atomic_" in built.asm["ttir"],
        }
        print(json.dumps(facts), flush=True)

    launch._run = run
    launch.card_of = lambda device: launch.Card(1, target.backend == "hip")
    backend.obstacle = lambda device: None


def image(channels, dtype=torch.float32, planar=False, size=(16, 32)):
    x = torch.zeros(2, channels, *size, dtype=dtype)
    return x if planar else x.movedim(1, -1).contiguous().movedim(-1, 1)


def forward_and_back(function, *operands):
    """With the last operand's gradient."""
    y = function(*operands[:-1], operands[-1].requires_grad_())
    y = getattr(y, "features", y)
    y.backward(torch.zeros_like(y))


def layer(x, outputs, *kernel, groups=1, **options):
    weight = x.new_zeros(outputs, x.shape[1] // groups, *kernel)
    forward_and_back(lambda w: sc.conv(x, w, padding="same", groups=groups, **options), weight)


def dense_input():
    mask = torch.ones(16, 32)
    layer(image(32), 32, 3, 3, mask=mask)
    layer(image(64, torch.float16, planar=True), 64, 1, 1)
    layer(image(24, torch.bfloat16), 128, 3, 3)
    layer(image(128, size=(16,)), 128, 1)
    # Triton turns every argument of 1 into a constant.
    layer(torch.zeros(1, 1, 1, 1, 1, 1, dtype=torch.float64), 1, 1, 1, 1, 1, padding_mode="reflect")
    layer(image(32, torch.bfloat16), 32, 3, 3, groups=32, mask=mask)
    layer(image(32, planar=True), 64, 3, 3, groups=32, stride=2)
    layer(image(32), 32, 3, 3, groups=32, dilation=8)
    layer(image(32, planar=True), 32, 11, 11, groups=32)
    weight = sc.PrunedWeight.from_dense(torch.ones(32, 32, 3, 3))
    x, bias = image(32, planar=True), torch.zeros(32)
    forward_and_back(lambda v: sc.conv(x, weight.with_values(v), bias), weight.values)
    huge = torch.empty(1, 1, 2**16, 2**16, dtype=torch.bool, device="meta")
    selector = selector_for(x)
    selector.region(huge).listed()
    for planar, activation in (False, Activation("gelu")), (True, Activation("clamp", (0.0, 6.0))):
        x = image(32, planar=planar)
        forward_and_back(lambda x: sc.max_pool(x, 3, 2), x.clone())
        forward_and_back(lambda x: sc.avg_pool(x, (3, 1), (2, 1)), x.clone())
        corners, stack = torch.zeros(2, 3, dtype=torch.int64), image(32, planar=planar, size=(4, 4))
        whole, block, move = spec_of(x), spec_of(stack[:1]), Move.ADD if planar else Move.SCATTER
        selector.choice(BlockCopy(whole, block, Move.GATHER)).run(BlockInputs(x, corners))
        selector.choice(BlockCopy(whole, block, move)).run(BlockInputs(stack, corners), x)
        selector.region.follow(x, None, x, 0.1)
        total = Formula.of("add", Formula.of("affine", 0, 2, 2), 1)
        operands = x, x, bias.float().view(1, -1, 1, 1)
        for formula in Formula.of(activation, total), Formula.of("prelu", total, 2):
            selector.choice(Apply(formula, (*map(spec_of, operands),), whole)).run(operands, x)
    forward_and_back(
        lambda x: sc.conv(x, torch.zeros(32, 32, 3, 3), None, 1, 1, mask=mask), image(32)
    )


def sparse_input():
    def sites(channels, dtype=torch.float32):
        return sc.SparseTensor.from_dense(image(channels, dtype) + 1)

    def submanifold(x, weight, **options):
        return sc.conv(x, weight, padding=1, sites=x, **options)

    forward_and_back(submanifold, sites(16, torch.float16), torch.zeros(32, 16, 3, 3).half())
    forward_and_back(submanifold, sites(64), torch.zeros(64, 64, 3, 3))
    forward_and_back(submanifold, sites(32, torch.float64), torch.zeros(32, 32, 3, 3).double())
    x, weight = sites(32), sc.PrunedWeight.from_dense(torch.ones(32, 32, 3, 3))
    forward_and_back(lambda w: submanifold(x, w, groups=32), torch.zeros(32, 1, 3, 3))
    forward_and_back(lambda v: submanifold(x, weight.with_values(v)), weight.values)
    forward_and_back(lambda f: sc.max_pool(x.with_features(f), (1, 2)), x.features.clone())


if __name__ == "__main__":
    compile_instead_of_launching(TARGETS[sys.argv[1]])
    with sc.backend("triton"):
        dense_input()
        sparse_input()
