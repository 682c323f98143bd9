"""Small uses that between them launch every kernel, in every dtype, index type and placement."""

import ast
import math
from pathlib import Path

import pytest
import torch
from torch import nn

import skimconv as sc
from blocks.test_copies import check_copies
from pool.checks import check_average, check_max
from pruned.cases import pruned_case
from skimconv.backends import triton as package
from skimconv.compiler.held import Held
from skimconv.core.operations import Hold
from sparse.checks import check_conv, check_pool, random_sparse
from support.cases import case
from support.compare import assert_exact
from support.tensors import DTYPES, GUARDED_SIDES, channels_last, guarded, integers, untouched
from triton_backend.watching import around_launches, launches, module, names

pytestmark = pytest.mark.usefixtures("triton", "fresh_memory_is_nan")

PLANAR = torch.Tensor.contiguous
MASKING = {"count_active", "list_active", "grow", "affine"}
MAPPING = {"find_neighbours", "list_taps"}


def masked(problem):
    def use(dtype, lay_out):
        (x, weight, bias), mask = problem.integers(dtype, most=1), problem.mask()
        mask.view(-1)[[0, -1]] = True
        problem.check(lay_out(x), weight, bias, mask=mask)
        grad = lay_out(integers(*problem.output_shape, dtype=dtype))
        problem.check_gradients(lay_out(x), weight, bias, grad=grad, mask=mask)

    return use


def pooling(dtype, lay_out):
    x = lay_out(integers(2, 3, 3, 4, dtype=dtype))
    check_max(x, kernel_size=2, stride=(1, 2), padding=1, arrange=lay_out)
    check_average(x, kernel_size=2, stride=(1, 2), padding=1, arrange=lay_out)


def blocks(dtype, lay_out):
    check_copies((2, 3, 4, 5), (2, 3), 6, lay_out, dtype=dtype)


def holding(dtype, lay_out):
    video, x = sc.Stream(nn.ReLU().eval(), threshold=1), lay_out(integers(2, 3, 3, 4, dtype=dtype))
    video(x)
    moved = x + 1
    moved[1, 2, 2, 3] += 5
    x[1, :, 2, 3] = moved[1, :, 2, 3]
    assert_exact(video(moved), x.relu())


def tolerating(dtype, lay_out):
    x = lay_out(integers(2, 3, 3, 4, dtype=dtype))
    held, moved = Held(x, is_frame=False), x + 0.125
    moved[1, 2, 2, 3] += 16
    x[1, :, 2, 3] = moved[1, :, 2, 3]
    held.follow(moved, None, Hold(0.5, "relative"), module("region").TritonRegion)
    assert_exact(held.tensor, x)


def sparse(groups, is_pruned=False):
    def use(dtype, _):
        weight = integers(3, 3 // groups, 2, 2, dtype=dtype)
        weight = sc.PrunedWeight.from_dense(weight.relu()) if is_pruned else weight
        x = random_sparse((4, 5), 3, dtype=dtype)
        check_conv(x, weight, integers(3, dtype=dtype), padding=1, groups=groups)

    return use


def sparse_pooling(dtype, _):
    for kind in "max", "avg":
        check_pool(kind, random_sparse((4, 6), 3, dtype=dtype), 2)


USES = {
    "dense": (masked(case((3, 4), (3, 2), padding=1)), {"direct", "weight_gradient", *MASKING}),
    "depthwise": (
        masked(case((3, 2), (3, 2), 1, 1, groups=3, padding=1)),
        {"depthwise", "depthwise_gradient", *MASKING},
    ),
    "pruned": (
        masked(pruned_case((3, 4), (3, 2), 2, 3, padding=1)),
        {"pruned", "pruned_gradient", *MASKING},
    ),
    "pooling": (pooling, {"max_pool", "max_pool_gradient", "avg_pool"}),
    "blocks": (blocks, {"gather_blocks", "number_pixels", "scatter_blocks"}),
    "holding": (holding, {"hold", "affine", "count_active", "list_active"}),
    "tolerating": (tolerating, {"measure", "affine", "count_active", "list_active"}),
    "sparse dense": (sparse(1), {"sparse_conv", "sparse_weight_gradient", *MAPPING}),
    "sparse depthwise": (sparse(3), {"sparse_depthwise", "sparse_depthwise_gradient", *MAPPING}),
    "sparse pruned": (sparse(1, True), {"sparse_pruned", "sparse_pruned_gradient", *MAPPING}),
    "sparse pooling": (sparse_pooling, {"sparse_max", "sparse_depthwise", *MAPPING}),
}


def test_the_uses_leave_out_no_kernel():
    """A kernel is a function that no other one calls."""
    defined, called = set(), set()
    for path in Path(package.__file__).parent.glob("*/*kernel*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef) and node.decorator_list:
                defined.add(node.name)
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                called.add(node.func.id)
    assert defined - called == set().union(*(kernels for _, kernels in USES.values()))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("name", USES)
def test_other_dtypes_than_float32(name, dtype):
    use, kernels = USES[name]
    with launches() as seen:
        use(dtype, PLANAR if dtype == torch.bfloat16 else channels_last)
    assert names(seen) == kernels


@pytest.mark.cpu_only
@pytest.mark.parametrize("side", GUARDED_SIDES)
@pytest.mark.parametrize("name", USES)
def test_nothing_is_touched_beyond_operands_tables_or_scratch(name, side):
    def between_guard_pages(run, launch):
        moves = {}

        def moved(value):
            if isinstance(value, tuple):
                return getattr(value, "_make", tuple)(map(moved, value))
            if not isinstance(value, torch.Tensor) or not value.numel():
                return value
            storage = value.untyped_storage()
            if storage.data_ptr() not in moves:
                whole = value.new_empty(0).set_(storage)
                moves[storage.data_ptr()] = whole, guarded(whole, side)
            copy = moves[storage.data_ptr()][1]
            return copy.as_strided(value.shape, value.stride(), value.storage_offset())

        run({key: moved(value) for key, value in launch.arguments.items()})
        for whole, copy in moves.values():
            whole.copy_(copy)

    with around_launches(between_guard_pages):
        USES[name][0](torch.float32, PLANAR if side == "start" else channels_last)


@pytest.mark.parametrize("name", ["dense", "depthwise", "pruned", "pooling", "holding"])
def test_64_bit_indices(name, monkeypatch):
    """The other kernels have no narrower ones."""
    monkeypatch.setattr(module("arguments"), "_MOST_NARROW", 0)
    with launches() as seen:
        USES[name][0](torch.float32, channels_last)
    assert {str(launch.arguments["INDEX"]) for launch in seen} == {"int64"}


def far_apart(tensor, axis):
    """The last entries along `axis` lie beyond 2^31 elements, though every stride has 32 bits."""
    compact = tensor.movedim(axis, 0).contiguous().movedim(0, axis)
    strides = list(compact.stride())
    strides[axis] = 2**30 + 16
    memory = untouched(2 * strides[axis] + tensor.numel(), tensor.dtype)
    return memory.as_strided(tensor.shape, strides).copy_(tensor)


@pytest.mark.cpu_only
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["samples", "channels", "positions"])
def test_offsets_beyond_31_bits(axis):
    dtype, shape = torch.float16, {"batch": 3, "padding": 1}
    for problem in (
        case((3,), (3,), 3, 3, **shape),
        case((3,), (3,), 1, 1, groups=3, **shape),
        pruned_case((3,), (3,), 3, 3, **shape),
    ):
        x, weight, bias = problem.integers(dtype)
        out = far_apart(torch.full(problem.output_shape, math.nan, dtype=dtype), axis)
        problem.check(far_apart(x, axis), weight, bias, mask=problem.mask(0.8), out=out)
        grad = far_apart(integers(*problem.output_shape, dtype=dtype), axis)
        problem.check_gradients(far_apart(x, axis), weight, bias, grad=grad)
    for check in check_max, check_average:
        check(far_apart(x, axis), kernel_size=2, stride=1)
    check_copies((3, 3, 3), (3,), 12, lambda x: far_apart(x, axis), PLANAR, dtype)
