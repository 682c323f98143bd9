"""The values of `conv` and `conv_transpose`: geometry, groups and dtypes."""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import skimconv as sc
from support.cases import case
from support.compare import assert_exact, assert_within_rounding
from support.strategies import PADDING_MODES, cases, seeds
from support.tensors import DTYPES, LAYOUTS

pytestmark = pytest.mark.usefixtures("backend")
both_ways = pytest.mark.parametrize("transposed", [False, True], ids=["conv", "transposed"])


@both_ways
def test_any_geometry(transposed):
    @settings(max_examples=50)
    @given(
        cases(transposed, PADDING_MODES, max_rank=4),
        st.sampled_from(sorted(LAYOUTS)),
        st.sampled_from([None, 0.1, 0.6]),
        seeds,
    )
    def is_exact(case, layout, share, seed):
        torch.manual_seed(seed)
        x, weight, _ = case.integers()
        mask = None if share is None else case.mask(share)
        case.check(LAYOUTS[layout](x), weight, mask=mask, require=assume)

    is_exact()


@both_ways
@pytest.mark.parametrize("rank", range(1, 9))
@pytest.mark.interpreted(every=6)
def test_every_rank(rank, transposed):
    problem = case(
        (4, 3, 2, 3, 2, 1, 2, 3)[:rank],
        (3, 2, 1, 2, 2, 1, 1, 2)[:rank],
        inputs=2,
        outputs=3,
        transposed=transposed,
        stride=(2, 1, 1, 1, 1, 1, 2, 1)[:rank],
        padding=(1, 0, 0, 1, (1, 0), 0, 0, 1)[:rank],
        dilation=(1, 2, 1, 1, 1, 1, 1, 2)[:rank],
    )
    problem.check()
    problem.check(mask=problem.mask())
    problem.check_gradients(mask=problem.mask())


@both_ways
@pytest.mark.parametrize("stride", [1, (2, 3)], ids=str)
@pytest.mark.parametrize(
    "padding",
    [0, 2, (1,), (2, 1), [1, 2], ((0, 3), (2, 1)), (1, [0, 2]), "valid", "same", "full"],
    ids=str,
)
@pytest.mark.interpreted(every=9)
def test_every_form_of_padding(padding, stride, transposed):
    options = {"padding": padding, "stride": stride, "dilation": (1, 2)}
    case((7, 8), (4, 3), transposed=transposed, **options).check()


@pytest.mark.parametrize("mode", PADDING_MODES)
@pytest.mark.parametrize("padding", ["same", "full", ((3, 0),)], ids=str)
@pytest.mark.parametrize("rank", [1, 2, 4])
@pytest.mark.interpreted(every=7)
def test_every_padding_mode(rank, padding, mode):
    sizes, kernel = (5, 4, 4, 4)[:rank], (4, 3, 1, 2)[:rank]
    problem = case(sizes, kernel, stride=2, padding=padding, padding_mode=mode)
    problem.check()
    problem.check_gradients()


@pytest.mark.parametrize(("mode", "widest"), [("reflect", 2), ("circular", 3), ("replicate", 9)])
@pytest.mark.interpreted
def test_widest_padding_of_each_mode(mode, widest):
    problem = case((3, 3), (2, 3), padding=widest, padding_mode=mode)
    problem.check()
    problem.check_gradients()


@pytest.mark.parametrize("stride", [1, 2, 3, 5])
def test_same_divides_or_multiplies_the_size_by_the_stride(stride):
    x, weight = torch.ones(1, 1, 11), torch.ones(1, 1, 4)
    assert sc.conv(x, weight, None, stride, "same").shape[2] == math.ceil(11 / stride)
    assert sc.conv_transpose(x, weight, None, stride, "same").shape[2] == 11 * stride


@both_ways
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("groups", "inputs", "outputs"),
    [(2, 3, 5), (3, 8, 17), (4, 3, 1), (5, 1, 1), (19, 1, 1), (32, 1, 1), (6, 1, 2), (9, 1, 3)],
)
def test_groups_and_depthwise_with_multipliers(groups, inputs, outputs, layout, transposed):
    for stride in 1, 2:
        options = {"groups": groups, "transposed": transposed, "stride": stride, "padding": 1}
        problem = case((6, 11), (3, 3), inputs, outputs, **options)
        x, weight, bias = problem.integers()
        for mask in None, problem.mask():
            problem.check(LAYOUTS[layout](x), weight, bias, mask=mask)
            problem.check_gradients(LAYOUTS[layout](x), weight, bias, mask=mask)


DTYPE_CASES = [
    case((7, 9), (3, 3), 7, 13, padding=1),
    case((4, 5), (3, 3), 7, 13, transposed=True, stride=2, padding=((0, 1), (2, 0))),
    case((3, 4, 3, 4), (3, 2, 2, 2), 3, 13, padding="same"),
    case((7, 9), (3, 3), 1, 1, groups=11, padding=1),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("problem", DTYPE_CASES, ids=str)
def test_whole_numbers_are_exact_in_every_dtype(problem, dtype):
    operands = problem.integers(dtype, most=1)  # bfloat16 counts only to 256
    problem.check(*operands)
    problem.check(*operands, mask=problem.mask())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("problem", DTYPE_CASES, ids=str)
@pytest.mark.interpreted(every=5)
def test_random_numbers_err_only_by_rounding(problem, dtype, backend):
    operands = problem.randoms(dtype)
    expected, magnitude = problem.expected(*operands), problem.expected(*map(abs, operands))
    # PyTorch may store the sum before it adds the bias.
    roundings = 1 if backend in ("llvm", "triton") else 2
    assert_within_rounding(problem.run(*operands), expected, magnitude, problem.terms, roundings)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.interpreted
def test_half_precision_is_summed_in_float32(dtype):
    ones = torch.ones(1, 64, 64, dtype=dtype)
    assert sc.conv(ones, ones).item() == 4096  # counting in either dtype stalls before this


@both_ways
@pytest.mark.interpreted
def test_nan_in_a_kept_term_propagates(transposed):
    problem = case((6, 7), (3, 3), transposed=transposed, padding=1)
    x, weight, bias = problem.integers()
    x[1, 2, 3, 3] = math.nan
    reached = torch.as_tensor(problem.expected(x, weight, bias)).isnan()
    assert reached.sum() == 9 * problem.outputs
    assert problem.run(x, weight, bias)[reached].isnan().all()


@both_ways
@pytest.mark.interpreted
def test_weights_and_bias_are_read_on_every_call(transposed):
    problem = case((6, 7), (3, 3), transposed=transposed)
    x, *parameters = problem.integers()
    weight, bias = map(torch.nn.Parameter, parameters)
    first = problem.check(x, weight, bias)
    kept = first.detach().clone()
    weight.data.neg_()  # changes no version counter
    bias.data.add_(1)
    problem.check(x, weight, bias)
    problem.check_gradients(x, weight, bias)
    assert_exact(first, kept)
