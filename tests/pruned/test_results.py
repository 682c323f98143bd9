"""Results and gradients on every route, against the reference."""

import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import skimconv as sc
from pruned.cases import LAYER, pruned_case, thinned
from skimconv.backends.torch import pruned as torch_pruned
from support import reference
from support.compare import assert_exact, assert_layout, assert_within_rounding
from support.data import data_file
from support.strategies import PADDING_MODES, cases, seeds
from support.tensors import DTYPES, LAYOUTS, integers, sliced


@settings(max_examples=30)
@given(
    dense=cases(modes=PADDING_MODES, max_rank=4) | cases(transposed=True, max_rank=4),
    density=st.sampled_from([0.1, 0.5, 1]),
    is_masked=st.booleans(),
    seed=seeds,
)
def test_any_convolution(dense, density, is_masked, seed, route):
    torch.manual_seed(seed)
    problem = thinned(dense, density, seed)
    mask = problem.mask() if is_masked else None
    problem.check(mask=mask, require=assume)
    problem.check_gradients(mask=mask, require=assume)


@pytest.mark.parametrize(
    "problem",
    [
        pruned_case((7, 7), (1, 1), 20, 33),
        pruned_case((14, 14), (1, 1), 12, 9, stride=2),
        pruned_case((7, 7), (3, 3), 70, 40, padding=1, batch=1, density=0.1),
        pruned_case((12, 11), (3, 3), 1, 1, groups=9, padding=1),
        pruned_case((700,), (9,), 6, 8, stride=4, padding=4, dilation=2),
        pruned_case((3, 2, 3, 2, 4), (2, 2, 1, 2, 3), padding=1),
    ],
    ids=["pointwise", "shortcut", "last stage", "depthwise", "audio", "five axes"],
)
def test_layers_of_real_networks(problem, route):
    problem.check()
    problem.check_gradients()


@pytest.mark.parametrize("layout", sorted(LAYOUTS))
@pytest.mark.interpreted(every=13)
def test_layouts(problem, layout, backend):
    x, values, bias = problem.integers()
    operands = LAYOUTS[layout](x), sliced(values), sliced(bias)
    grad = LAYOUTS[layout](integers(*problem.output_shape))
    is_last = "channels_last" in layout
    y, (grad_x, *_) = problem.check(*operands), problem.check_gradients(*operands, grad=grad)
    if layout != "reversed_axes":
        assert_layout(y, is_last)
        assert_layout(grad_x, is_last)
    out = LAYOUTS[layout](integers(*problem.output_shape))
    problem.check(x, values, bias, mask=problem.mask(), out=out)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_precision(dtype, route):
    problem = pruned_case((9, 10), (3, 3), 40, 6, padding=1)
    operands, grad = problem.randoms(dtype), torch.randn(problem.output_shape).to(dtype)
    sizes = [each.abs() for each in operands]
    # PyTorch may store the sum before it adds the bias.
    roundings = 2 if route in ("densified", "torch", "auto") else 1
    y = problem.run(*operands)
    assert y.dtype == dtype
    expected = problem.expected(*operands), problem.expected(*sizes)
    assert_within_rounding(y, *expected, problem.terms, roundings)
    for found, wanted, magnitude in zip(
        problem.gradients(grad, *operands[:2]),
        problem.expected_gradients(grad, *operands[:2]),
        problem.expected_gradients(grad.abs(), *sizes[:2]),
        strict=False,
    ):
        assert found.dtype == dtype
        assert_within_rounding(found, wanted, magnitude, terms=180)


@pytest.mark.parametrize("share", [0, 0.02, 0.5, 1])
def test_masks(problem, share, route):
    mask, require = problem.mask(share), bool if share < 0.5 else None
    problem.check(mask=mask, require=require)
    problem.check(mask=mask[0].float(), require=require)
    problem.check(mask=mask, out=torch.full(problem.output_shape, math.nan), require=require)
    grad = integers(*problem.output_shape).masked_fill(~mask[:, None], math.nan)
    problem.check_gradients(grad=grad, mask=mask, require=require)


@pytest.mark.interpreted(every=3)
def test_without_a_batch_axis(problem, backend):
    x, values, bias = problem.integers()
    expected, out = problem.expected(x, values, bias)[0], torch.empty(problem.output_shape[1:])
    assert_exact(problem.run(x[0], values, bias), expected)
    assert_exact(problem.run(x[0], values, bias, out=out), expected)


@pytest.mark.parametrize("wanted", range(3), ids=["x", "values", "bias"])
def test_one_gradient_alone(wanted, route):
    operands, grad = LAYER.integers(), integers(*LAYER.output_shape)
    operands[wanted].requires_grad_()
    LAYER.run(*operands).backward(grad)
    assert_exact(operands[wanted].grad, LAYER.expected_gradients(grad, *operands[:2])[wanted])


def test_second_derivatives(problem, backend):
    leaves, mask = (
        [each.requires_grad_() for each in problem.randoms(torch.float64)],
        problem.mask(),
    )
    assert torch.autograd.gradgradcheck(
        lambda *operands: problem.run(*operands, mask=mask), leaves, fast_mode=True
    )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.interpreted
def test_an_all_zero_weight_gives_the_bias(transposed, route):
    problem = pruned_case((6, 7), (3, 3), density=0, transposed=transposed)
    problem.check()
    problem.check_gradients(require=bool)


def test_channels_without_weights(route):
    x, dense, bias = integers(2, 5, 9, 10), integers(7, 5, 3, 3), integers(7)
    dense[[0, 3, 6]] = dense[:, [0, 4]] = 0
    y = sc.conv(x.requires_grad_(), sc.PrunedWeight.from_dense(dense), bias)
    assert_exact(y, reference.conv(x, dense, bias))
    y.backward(y.detach())
    assert_exact(x.grad, reference.conv_gradients(y, x, dense)[0])


@pytest.mark.parametrize(
    "problem",
    [
        pruned_case((5, 6), (3, 3), batch=0, padding=1, padding_mode="reflect"),
        pruned_case((5, 6), (3, 3), inputs=0),
        pruned_case((5, 6), (3, 3), outputs=0),
        pruned_case((0, 6), (3, 3), padding=2),
    ],
    ids=str,
)
@pytest.mark.interpreted
def test_empty_operands(problem, backend):
    x, values, bias = (each.requires_grad_() for each in problem.integers())
    y = problem.run(x, values, bias)
    assert_exact(y, bias.view(-1, 1, 1).expand(y.shape))
    y.sum().backward()
    assert_exact(x.grad, torch.zeros_like(x))
    assert_exact(values.grad, torch.zeros_like(values))
    assert_exact(bias.grad, torch.full_like(bias, len(y) * math.prod(y.shape[2:])))


@pytest.mark.interpreted
def test_nan_in_a_kept_term_propagates(route):
    x, values, bias = LAYER.integers()
    x[1, 2, 4, 5] = math.nan
    reached = LAYER.expected(x.isnan().float(), values.abs()) > 0
    y = LAYER.run(x, values, bias)
    assert reached.any()
    assert y[reached].isnan().all()
    assert not y[0].isnan().any()


@pytest.mark.parametrize("route", ["products"], indirect=True)
def test_products_in_many_batches(problem, route, monkeypatch):
    monkeypatch.setattr(torch_pruned, "_PRODUCTS_AT_ONCE", 100)
    problem.check()
    problem.check_gradients()


@pytest.fixture(scope="module")
def patterns():
    """Without the data it skips before `route` is set up, which expects a call."""
    with np.load(data_file("pruned/resnet50_3x3.npz")) as file:
        yield file


@pytest.mark.parametrize("route", ["tiled"], indirect=True)
@pytest.mark.parametrize(("stage", "side"), [(1, 56), (4, 7)])
def test_real_patterns(stage, side, patterns, route):
    kept = torch.from_numpy(patterns[f"90/layer{stage}.1.conv2"])
    x, dense = integers(1, kept.shape[1], side, side), integers(*kept.shape) * kept
    y = sc.conv(x, sc.PrunedWeight.from_dense(dense), padding=1)
    assert_exact(y, reference.conv(x, dense, padding=1))
