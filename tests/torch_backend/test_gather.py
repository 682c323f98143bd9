"""The gathering convolution of the "torch" backend, called directly."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch.utils._python_dispatch import TorchDispatchMode

from skimconv.backends.torch import dense, region, unfolded
from skimconv.backends.torch.region import TorchRegion
from skimconv.core.activation import IDENTITY, RELU
from skimconv.core.layout import spec_of
from skimconv.core.machine import AVX2
from skimconv.core.plan import Choice
from skimconv.core.problem import Conv, ConvGradients, ConvInputs, GradientInputs
from skimconv.geometry import Axis, Geometry
from support import reference, strategies
from support.cases import case
from support.compare import assert_exact
from support.tensors import DTYPES, LAYOUTS, channels_last, integers, random_mask


def geometry_of(layer):
    rank, options = len(layer.kernel), layer.options
    stride, dilation = (reference.per_axis(options.get(k, 1), rank) for k in ("stride", "dilation"))
    padding = reference.per_axis(options.get("padding", 0), rank)
    before = [each if isinstance(each, int) else each[0] for each in padding]
    axes = map(Axis, layer.spatial, layer.output_shape[2:], layer.kernel, stride, dilation, before)
    mode = options.get("padding_mode", "zeros")
    return Geometry(tuple(axes), layer.groups, layer.transposed, mode)


def rows_of(mask):
    return None if mask is None else TorchRegion(mask[:, None])


def conv(x, weight, bias, geometry, active, out, activation=IDENTITY, residual=None):
    specs, has_residual = map(spec_of, (x, weight, out)), residual is not None
    problem = Conv(*specs, geometry, is_into=True, activation=activation, has_residual=has_residual)
    inputs = ConvInputs(x, weight, bias, residual=residual)
    unfolded.Unfolded(problem, AVX2).run(inputs, out, active)


def gradients(grad, x, weight, geometry, active, wanted):
    problem = ConvGradients(Conv(*map(spec_of, (x, weight, grad)), geometry), tuple(wanted))
    plan = unfolded.UnfoldedGradients(problem, AVX2)
    return plan.run(GradientInputs(grad, x, weight), None, active)


def check(layer, mask, dtype=torch.float32, layout=channels_last, operands=None):
    x, weight, bias = operands or layer.integers(dtype)
    geometry, active = geometry_of(layer), rows_of(mask)
    out, grad = (integers(*layer.output_shape, dtype=dtype) for _ in range(2))
    computed = reference.active(mask, out.shape)
    expected = np.where(computed, layer.expected(x, weight, bias), reference.as_array(out))
    out = layout(out)
    conv(layout(x), layout(weight), bias, geometry, active, out)
    assert_exact(out, torch.tensor(expected).to(dtype))
    if geometry.padding_mode == "zeros":
        expected = layer.expected_gradients(grad, x, weight, mask)
        if mask is not None:
            grad = grad.masked_fill(~mask[:, None], math.nan)
        found = gradients(*map(layout, (grad, x, weight)), geometry, active, [True] * 3)
        for gradient, wanted in zip(found, expected, strict=True):
            assert gradient.dtype == dtype
            assert_exact(gradient, torch.tensor(wanted).to(dtype))


@settings(max_examples=60)
@given(
    strategies.cases(modes=strategies.PADDING_MODES, max_rank=4) | strategies.cases(True),
    strategies.seeds,
)
def test_any_geometry(layer, seed):
    torch.manual_seed(seed)
    layout = channels_last if seed % 2 else torch.Tensor.contiguous
    check(layer, layer.mask(0.4), layout=layout)


KINDS = {
    "dense": case((9, 11), (3, 3), padding=1),
    "grouped": case((9, 11), (3, 2), groups=2, padding=1, stride=(1, 2)),
    "depthwise": case((9, 11), (3, 3), 1, 1, groups=4, padding=2, dilation=2),
    "multiplier": case((9, 11), (3, 3), 1, 3, groups=2, padding=1),
    "transposed": case((5, 6), (3, 2), groups=2, transposed=True, stride=(2, 3), padding=(1, 0)),
}
each_kind = pytest.mark.parametrize("layer", KINDS.values(), ids=KINDS)


@each_kind
def test_layouts(layer):
    for layout in LAYOUTS.values():
        check(layer, layer.mask(), layout=layout)


@each_kind
def test_from_no_rows_to_all_in_many_chunks(layer, monkeypatch):
    monkeypatch.setattr(region, "_CPU_ELEMENTS", 1 << 13)
    for mask in *map(layer.mask, (0, 0.001, 0.3, 0.77, 1)), None:
        check(layer, mask)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["dense", "depthwise"])
def test_sums_are_rounded_once(kind, dtype, monkeypatch):
    monkeypatch.setattr(region, "_CPU_ELEMENTS", 1 << 12)
    layer = KINDS[kind]
    check(layer, layer.mask(), dtype, operands=layer.integers(dtype, most=40))


@pytest.mark.parametrize("kind", ["dense", "depthwise"])
def test_neither_padding_nor_repeated_rows_turn_infinity_into_nan(kind):
    layer = KINDS[kind]
    x, weight, bias = layer.integers()
    x[-1, 0, -1, -1] = math.inf  # the nearest cell to the padding around it
    mask = torch.zeros_like(layer.mask())
    mask[-1, -1, -1] = mask[-1, -2, -1] = mask[0, 0, 0] = True
    geometry, out = geometry_of(layer), torch.zeros(layer.output_shape)
    conv(x, weight, bias, geometry, rows_of(mask), out)
    assert_exact(out, layer.expected(x, weight, bias, mask))
    assert out.isinf().any()
    found = gradients(torch.ones_like(out), x, weight, geometry, rows_of(mask), [0, 1, 0])
    assert found[0] is found[2] is None
    assert found[1].isinf().any()
    assert not found[1].isnan().any()


@each_kind
def test_residual_and_activation(layer):
    operands, mask = layer.integers(), layer.mask()
    out, residual = torch.zeros(layer.output_shape), integers(*layer.output_shape)
    conv(*operands, geometry_of(layer), rows_of(mask), out, RELU, residual)
    expected = np.maximum(layer.expected(*operands) + residual.numpy(), 0)
    assert_exact(out, expected * mask[:, None].numpy())


class Work(TorchDispatchMode):
    """The shapes of the matrix products, and the largest tensor that is no view."""

    def __init__(self):
        super().__init__()
        self.products, self.largest, self.dtypes = [], 0, set()

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **named or {})
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm):
            self.products.append((*arguments[0].shape, arguments[1].shape[-1]))
        if isinstance(result, torch.Tensor) and function._schema.returns[0].alias_info is None:
            self.largest = max(self.largest, result.numel())
            self.dtypes.add(result.dtype)
        return result


def work_of(layer, share, backward=False):
    (x, weight, bias), out = layer.integers(), torch.zeros(layer.output_shape)
    geometry, active = geometry_of(layer), rows_of(layer.mask(share))
    with Work() as work:
        if backward:
            gradients(out, x, weight, geometry, active, [True] * 3)
        else:
            conv(x, weight, bias, geometry, active, out)
    return work


@pytest.mark.parametrize("backward", [False, True])
def test_work_follows_the_mask_in_a_few_shapes(backward):
    layer, shapes, passes = case((48, 48), (3, 3), 4, 4, padding=1), set(), 1 + backward
    whole = math.prod(layer.output_shape) * (layer.terms - 1) * passes
    for share in 0, *np.geomspace(0.01, 1, 15):
        work = work_of(layer, share, backward)
        assert share * whole <= sum(map(math.prod, work.products)) <= (2 * share + 0.01) * whole
        assert torch.float64 not in work.dtypes
        shapes.update(work.products)
    assert len(shapes) <= 4 * passes


def test_temporaries_are_bounded(monkeypatch):
    monkeypatch.setattr(region, "_CPU_ELEMENTS", 1 << 15)
    layer = case((48, 48), (3, 3), 16, 16, padding=1)
    assert work_of(layer, 0.5).largest <= 1 << 15 < math.prod(layer.shapes[0])


@pytest.mark.parametrize("kind", ["depthwise", "multiplier"])
def test_depthwise_layers_multiply_no_matrices(kind):
    assert not work_of(KINDS[kind], 0.5).products
    assert not work_of(KINDS[kind], 0.5, backward=True).products


def test_gradients_repeat_with_deterministic_algorithms():
    layer = case((24, 24), (3, 3), 16, 16, padding=1)
    (x, weight, _), grad = layer.randoms(), torch.randn(layer.output_shape)
    arguments = grad, x, weight, geometry_of(layer), rows_of(layer.mask()), [True] * 3
    torch._C._set_deterministic_algorithms(True)  # the public switch imports the compiler
    try:
        first, second = gradients(*arguments), gradients(*arguments)
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))


def test_only_large_layers_under_thin_masks_repay():
    def chosen(size, share):
        x, weight = torch.empty(1, 64, size, size), torch.empty(64, 64, 3, 3)
        problem = Conv(*map(spec_of, (x, weight, x)), Geometry((Axis(size, size, 3, 1, 1, 1),) * 2))
        choice = Choice(problem, AVX2, [dense.Dense, unfolded.Unfolded])
        active = TorchRegion(random_mask(1, 1, size, size, share=share))
        return choice.choose(ConvInputs(x, weight), None, active)[0].name

    assert [chosen(256, 0.1), chosen(256, 0.7), chosen(8, 0.1)] == ["unfolded", "torch", "torch"]
