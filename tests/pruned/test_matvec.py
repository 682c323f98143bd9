"""A pruned matrix times a few vectors. Every check sees that its kernel ran."""

import contextlib
import itertools
import math

import pytest
import torch
from torch import nn

import skimconv as sc
from llvm.steering import forcing
from pruned.cases import pruned_case
from skimconv.jit.target import current_machine
from support.algorithms import chosen
from support.compare import assert_exact
from support.kernels import kernels_launched
from support.tensors import DTYPES, GUARDED_SIDES, channels_last, guarded, integers, sliced


@pytest.fixture(autouse=True, params=["matvec", "expanding_matvec"])
def algorithm(request, llvm):
    """Wherever it applies. In float64 nothing expands, and the plain one stands in."""
    if request.param == "expanding_matvec" and not current_machine().expands:
        pytest.skip("needs AVX-512")
    with forcing(request.param, "matvec"):
        yield request.param


@contextlib.contextmanager
def by_matvec():
    with kernels_launched() as names:
        yield names
    assert names & {"matvec", "pruned", "scatter"} == {"matvec"}


def layer(positions=3, inputs=37, outputs=11, batch=1, **options):
    return pruned_case((positions,), (1,), inputs, outputs, batch=batch, **options)


def nans(problem, dtype=torch.float32):
    return channels_last(torch.full(problem.output_shape, math.nan, dtype=dtype))


def check(problem, dtype=torch.float32):
    """Into NaN, where even a 0 is evidence, with every operand beside an unreadable page."""
    for side in GUARDED_SIDES:
        x, values, bias = problem.integers(dtype, most=3 if dtype.itemsize > 2 else 1)
        operands = [guarded(each, side) for each in (channels_last(x), values, bias)]
        with by_matvec():
            problem.check(*operands, out=guarded(nans(problem, dtype), side), require=bool)
            problem.check(*operands[:2], require=bool)


@pytest.mark.parametrize("inputs", [31, 32, 33, 64, 100])
@pytest.mark.parametrize("density", [0.05, 0.5, 1])
def test_inputs_around_a_pair_of_blocks(inputs, density, algorithm):
    with chosen() as names:
        check(layer(inputs=inputs, density=density))
    assert set(names) == {algorithm}


def test_an_infinity_reaches_only_the_rows_that_use_it():
    dense, x = integers(9, 64) * (torch.rand(9, 64) < 0.3), torch.ones(1, 64, 1)
    dense[:, 3], dense[2, 3], x[0, 3] = 0, 1, math.inf
    with by_matvec():
        y = sc.conv(x, sc.PrunedWeight.from_dense(dense[..., None]))
    assert y.isfinite().flatten().tolist() == [row != 2 for row in range(9)]


def test_a_nan_among_the_values_stays_in_its_row():
    dense = integers(9, 64) * (torch.rand(9, 64) < 0.3)
    dense[4, 0] = math.nan
    with by_matvec():
        y = sc.conv(torch.ones(1, 64, 1), sc.PrunedWeight.from_dense(dense[..., None]))
    assert y.isnan().flatten().tolist() == [row == 4 for row in range(9)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_dtype_with_an_unsorted_pattern(dtype):
    problem = layer()
    assert (problem.weight.pattern.positions.diff() < 0).any()
    check(problem, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("side", GUARDED_SIDES)
def test_sorted_rows_of_every_length_around_a_step(side, dtype):
    """Sorted values are read in place. The first and last rows are empty, as are some between."""
    lengths = torch.tensor([0, *range(19), 0, 0, 23, 24, 25, 8, 0])
    kept = torch.rand(len(lengths), 29).argsort(1) < lengths[:, None]
    dense = (integers(*kept.shape) * kept).to(dtype)
    x, bias = integers(2, 29, dtype=dtype), integers(len(lengths), dtype=dtype)
    weight = sc.PrunedWeight.from_dense(dense[..., None])
    weight = weight.with_values(guarded(weight.values, side))
    with by_matvec():
        y = sc.conv(guarded(x, side)[..., None], weight, guarded(bias, side))
    assert y.dtype == dtype
    assert_exact(y[..., 0], x.double() @ dense.double().T + bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_result_is_rounded_once(dtype):
    x, dense = integers(1, 3001, dtype=dtype).abs(), integers(5, 3001, dtype=dtype).abs()
    with by_matvec():
        y = sc.conv(x[..., None], sc.PrunedWeight.from_dense(dense[..., None]))
    assert_exact(y[..., 0], (x.double() @ dense.double().T).to(dtype))


def test_no_weights_at_all():
    check(layer(density=0))


@pytest.mark.parametrize("inputs", [2**15 - 1, 2**15, 2**15 + 1, 2**16 + 9])
def test_columns_beyond_16_bits(inputs):
    x, dense = integers(2, inputs), integers(3, inputs) * (torch.rand(3, inputs) < 0.01)
    dense[:, -11:] = integers(3, 11)  # the largest, both in a step and in the tail
    with by_matvec():
        y = sc.conv(guarded(x, "end")[..., None], sc.PrunedWeight.from_dense(dense[..., None]))
    assert_exact(y[..., 0], x.double() @ dense.double().T)


@pytest.mark.parametrize("positions", range(1, 17))
def test_every_number_of_positions(positions):
    check(layer(positions))
    check(layer(1, batch=positions))


def test_positions_along_several_axes():
    check(pruned_case((2, 4), (1, 1), 19, 7, batch=2))


@pytest.mark.parametrize(
    ("problem", "lay_out"),
    [
        (layer(17), channels_last),
        (layer(), torch.Tensor.contiguous),
        (layer(), sliced),
        (layer(stride=2), channels_last),
        (layer(padding=1), channels_last),
        (layer(groups=2), channels_last),
        (layer(transposed=True), channels_last),
        (pruned_case((4,), (2,), batch=1), channels_last),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_other_problems_go_elsewhere(problem, lay_out):
    x, values, bias = problem.integers()
    with chosen() as names:
        problem.check(lay_out(x), values, bias)
    assert "matvec" not in names


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 1])
def test_masks(share, algorithm):
    problem = layer(6, batch=2)
    (x, values, bias), mask = problem.integers(), problem.mask(share)
    for out in None, nans(problem):
        with chosen() as names:
            problem.check(channels_last(x), values, bias, mask=mask, out=out, require=bool)
        assert names == [algorithm]


def test_strided_values_and_bias_and_an_out_of_another_layout():
    problem = layer()
    x, values, bias = problem.integers()
    with by_matvec():
        problem.check(channels_last(x), sliced(values), sliced(bias))
    for lay_out in torch.Tensor.contiguous, sliced:
        problem.check(channels_last(x), values, bias, out=lay_out(nans(problem)))


def test_values_are_read_on_every_call():
    problem = layer()
    x, values, bias = problem.integers()
    with by_matvec():
        for _ in range(2):
            problem.check(channels_last(x), values.neg_(), bias)


@pytest.mark.parametrize("threads", [1, 3])
def test_rows_split_into_many_tasks(threads, set_threads):
    set_threads(threads)
    check(layer(4, 300, 203))


def thin(module):
    with torch.no_grad():
        for each in module.parameters():
            each.copy_(integers(*each.shape, most=1))
        module.weight *= torch.rand(module.weight.shape) < 0.2
    return module


@pytest.mark.parametrize(
    "activation",
    [nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.25), nn.Hardswish(), nn.SiLU(), nn.GELU(), nn.Tanh()],
    ids=str,
)
def test_optimize_fuses_an_activation(activation):
    model, x = nn.Sequential(thin(nn.Linear(41, 23)), activation).eval(), integers(2, 41)
    with by_matvec() as names:
        y = sc.optimize(model)(x)
    assert names - {"elementwise"} == {"matvec"}  # beside the copy of the result
    assert sc.profile(model, x, repeats=1).layers[0].operations[1:]
    torch.testing.assert_close(y, model(x))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_optimize_chains_layers(dtype):
    """The inner ones run between buffers, so each new input must reach the recorded launches."""
    layers = ((thin(nn.Linear(24, 24)), nn.Hardtanh(-3, 3)) for _ in range(4))
    model = nn.Sequential(*itertools.chain(*layers)).to(dtype).eval()
    fast = sc.optimize(model)
    with by_matvec():
        for _ in range(3):
            x = integers(3, 24, dtype=dtype)
            assert_exact(fast(x), model(x))


@pytest.mark.parametrize("shape", [(), (1,), (16,), (2, 3)], ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_pruned_linear(shape, bias):
    dense, x = thin(nn.Linear(41, 23, bias)), integers(*shape, 41).requires_grad_()
    pruned, grad = sc.nn.PrunedLinear.from_dense(dense), integers(*shape, 23)
    with by_matvec():
        y = pruned(x)
    assert_exact(y, dense(x))
    assert_exact(*(torch.autograd.grad(each, x, grad)[0] for each in (y, dense(x))))
