"""The pruned kernels at every vector width, at sizes around their tiles' edges.

Operands end or start at an unreadable page, so a stray access is a segmentation fault, and all
fresh memory is NaN, so a missed store shows.
"""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from pruned.cases import pruned_case
from skimconv import PrunedWeight, select
from skimconv.backends.llvm import pruned
from skimconv.backends.llvm.pruned.densifying import densify
from skimconv.core.activation import RELU
from skimconv.core.layout import dense_spec, spec_of
from skimconv.core.problem import Conv, ConvInputs, Mode, rounded_count
from skimconv.geometry import Axis, Geometry
from skimconv.jit.target import TARGETS, use_target
from skimconv.jit.types import F32
from support.compare import assert_exact
from support.tensors import GUARDED_SIDES, channels_last, guarded, integers

each_layout = pytest.mark.parametrize("lay_out", [channels_last, torch.Tensor.contiguous])


@pytest.fixture(autouse=True)
def _fresh_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=TARGETS, ids=lambda target: target.machine.name)
def lanes(request):
    with use_target(request.param.on_host()):
        yield request.param.lanes(F32)


def check_guarded(problem, lay_out, dtype=torch.float32):
    for side, share in itertools.product(GUARDED_SIDES, (None, 0.4)):
        x, values, bias = problem.integers(dtype, most=3 if dtype.itemsize > 2 else 1)
        operands = [guarded(each, side) for each in (lay_out(x), values, bias)]
        mask = None if share is None else guarded(problem.mask(share), side)
        out = guarded(lay_out(torch.full(problem.output_shape, math.nan, dtype=dtype)), side)
        # `out` and fresh gradients start as NaN, so here even a 0 is evidence.
        problem.check(*operands, mask=mask, out=out, require=bool)
        grad = guarded(lay_out(integers(*problem.output_shape, dtype=dtype, most=1)), side)
        problem.check_gradients(*operands, grad=grad, mask=mask, require=bool)


@each_layout
@pytest.mark.parametrize("route", ["tiled"], indirect=True)
class TestTiled:
    def test_channels(self, lanes, lay_out, route):
        for inputs, outputs in itertools.pairwise([1, lanes - 1, lanes + 1, lanes, 2 * lanes + 1]):
            check_guarded(pruned_case((7, 7), (3, 3), inputs, outputs, padding=1), lay_out)

    def test_positions(self, lanes, lay_out, route):
        for size in 1, 4 * lanes - 1, 4 * lanes, 4 * lanes + 1, 25 * lanes + 3:
            check_guarded(pruned_case((size,), (1,), batch=1), lay_out)

    def test_batches(self, lay_out, route):
        for batch in 1, 15, 16, 17:
            check_guarded(pruned_case((7, 7), (3, 3), batch=batch, padding=1), lay_out)

    def test_image_sizes_and_strides(self, lay_out, route):
        for spatial, stride in ((1, 1), 1), ((13, 15), 1), ((8, 29), 2):
            check_guarded(pruned_case(spatial, (3, 3), padding=1, stride=stride), lay_out)

    @pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
    def test_other_element_sizes(self, dtype, lay_out, route):
        check_guarded(pruned_case((7, 7), (3, 3), 5, 9, padding=1), lay_out, dtype)


@each_layout
@pytest.mark.parametrize("route", ["scatter", "densified"], indirect=True)
def test_other_kernels(lanes, lay_out, route):
    for width in 1, lanes - 1, lanes + 1:
        check_guarded(pruned_case((2, width), (5, 6), 2, 3, padding=(3, 4)), lay_out)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_densified_weight_has_the_bits_of_its_values(lanes, dtype):
    for size, density in itertools.product([1, 15, 17, 8192, 8207, 20001], [0.05, 0.4, 0.95]):
        dense = (torch.randn(1, 1, size) * (torch.rand(size) < density) + 0).to(dtype)
        dense[..., -1] = math.nan
        weight = PrunedWeight.from_dense(dense)
        for side in GUARDED_SIDES:
            found = densify(guarded(weight.values, side), weight.pattern)
            assert torch.equal(found.view(torch.uint8), dense.view(torch.uint8))


@pytest.mark.parametrize("density", [0, 0.01, 0.3])
@pytest.mark.parametrize("share", [None, 0.98])
@pytest.mark.parametrize("route", ["tiled"], indirect=True)
def test_pointwise_tiles_stream_their_residual_and_output(density, share, lanes, route):
    """With several blocks of inputs, channels without weights, and a last tile that overlaps."""
    problem = pruned_case((31 * lanes + 3,), (1,), 300, 9, density=density)
    (x, values, bias), mask = problem.integers(), share and problem.mask(share)
    geometry = Geometry((Axis(*problem.spatial * 2, 1, 1, 1, 0),))
    active = None if mask is None else select.LLVM.region(mask[:, None] != 0)
    residual = integers(*problem.output_shape)
    expected = (F.conv1d(x, problem.weight.with_values(values).to_dense(), bias) + residual).relu()
    specs = spec_of(x), dense_spec(problem.weight_shape, False, x.dtype), spec_of(residual)
    conv = Conv(*specs, geometry, rounded_count(len(values)), True, RELU, True, Mode.MASKED)
    for side in GUARDED_SIDES:
        out = guarded(torch.full_like(residual, -1), side)
        operands = guarded(x, side), values, bias, problem.weight.pattern, guarded(residual, side)
        select.LLVM.choice(conv).run(ConvInputs(*operands, {}), out, active)
        assert_exact(out, expected if active is None else expected.where(active.flags, -1))


@pytest.mark.parametrize("route", ["tiled"], indirect=True)
def test_a_large_input_of_one_strided_tap_is_thinned_first(route, monkeypatch):
    monkeypatch.setattr(pruned, "_FEWEST_THINNED", 1)
    for spatial, padding in ((15, 16), 0), ((16, 21), 0), ((9, 9), 1), ((8, 8), [(0, 3)] * 2):
        pruned_case(spatial, (1, 1), 9, 7, stride=(3, 2), padding=padding).check()


@pytest.mark.parametrize("route", ["tiled", "scatter"], indirect=True)
def test_any_number_of_threads(route, set_threads):
    problem = pruned_case((28, 28), (3, 3), 24, 40, padding=1, density=0.2)
    operands, grad = problem.randoms(), torch.randn(problem.output_shape)
    for threads in 1, 3:
        set_threads(threads)
        problem.check()
        problem.check_gradients()
        first, second = (
            [problem.run(*operands), *problem.gradients(grad, *operands)] for _ in range(2)
        )
        assert all(map(torch.equal, first, second))
