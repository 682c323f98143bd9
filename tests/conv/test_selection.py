"""Every selector has an algorithm for every valid problem, on every kind of machine."""

import importlib.util
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings

import skimconv as sc
from skimconv import select
from skimconv.core.activation import RELU
from skimconv.core.layout import dense_spec
from skimconv.core.machine import AVX2, AVX512, BASELINE, GPU, NEON
from skimconv.core.plan import Choice
from skimconv.core.problem import ConvGradients, Mode
from support.algorithms import chosen, preferring
from support.cases import case
from support.strategies import PADDING_MODES, cases
from support.tensors import DTYPES, channels_last

pytestmark = pytest.mark.cpu_only

WANTED = [each for each in itertools.product([False, True], repeat=3) if any(each)]


@pytest.fixture(params=["CPU", "LLVM", "ANY_DEVICE", "TORCH", "GPU", "TRITON"])
def selector(request):
    if request.param not in ("GPU", "TRITON"):
        return getattr(select, request.param)
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    return select._gpu(is_forced=request.param == "TRITON")


class AskedError(Exception):
    pass


def problem_of(function, *arguments, **named):
    """What a public function asks the selector, which is stopped before it computes."""

    def stop(_, problem):
        raise AskedError(problem)

    with preferring(), sc.backend("llvm"), mock.patch.object(select.Selector, "choice", stop):
        with pytest.raises(AskedError) as caught:
            function(*arguments, **named)
    return caught.value.args[0]


def assert_solved(problems, selector):
    machines = [GPU] if selector.machine() is GPU else [AVX2, AVX512, NEON, BASELINE]
    for problem, machine in zip(problems, itertools.cycle(machines)):
        costs = Choice(problem, machine, selector.algorithms).costs
        # Fusion asks first, and leaves the addition alone where a GPU's kernel cannot take it.
        assert costs or (machine is GPU and getattr(problem, "has_residual", False)), problem
        assert all(part >= 0 for cost in costs.values() for part in cost), problem  # nor NaN


def variations(layer, selector):
    plain = problem_of(layer.run, *map(torch.empty, layer.shapes))
    counts = None, 0, 1, plain.weight.elements
    dtypes, wanted = itertools.cycle(DTYPES[:3]), itertools.cycle(WANTED)
    for last, nonzeros in itertools.product([False, True], counts):
        dtype = next(dtypes)
        x, out = (dense_spec(each.shape, last, dtype) for each in (plain.x, plain.out))
        weight = dense_spec(plain.weight.shape, False, dtype)
        conv = replace(plain, x=x, weight=weight, out=out, nonzeros=nonzeros)
        yield conv
        yield ConvGradients(replace(conv, is_into=True), next(wanted))
        if nonzeros is None or selector.has_kernels:  # or a wrapper keeps the weight dense
            for mode in Mode.WHOLE, Mode.MASKED, Mode.STREAM:
                yield replace(conv, is_into=True, mode=mode, exact=last)
                fused = {"activation": RELU, "has_residual": True}
                yield replace(conv, is_into=True, mode=mode, exact=not last, **fused)


@settings(max_examples=15)
@given(cases(modes=PADDING_MODES, max_rank=4) | cases(transposed=True, max_rank=4))
def test_any_convolution(selector, layer):
    assert_solved(variations(layer, selector), selector)


@pytest.mark.parametrize(
    "layer",
    [
        case((9, 9), (3, 3), 16, 16, padding=1),
        case((1,), (1,), 40, 30, batch=1),
        case((9, 9), (3, 3), 1, 2, groups=8, padding=1, padding_mode="circular"),
        case((90,), (3,), 1, 1, groups=8, stride=20),
        case((2, 3), (11, 12), padding="full"),
        case((3,), (5000,), 1, 1, padding="full"),
        case((2, 2), (9, 9), transposed=True, stride=9),
        case((20, 20), (9, 9), stride=9, padding=2, padding_mode="reflect"),
        case((2,) * 5, (2,) * 5),
    ],
    ids=str,
)
def test_convolutions_at_the_limits_of_some_algorithms(layer, selector):
    assert_solved(variations(layer, selector), selector)


@pytest.mark.parametrize(
    ("pool", "shape", "options"),
    [
        (sc.max_pool, (9, 9), {"kernel_size": 3, "padding": 4, "dilation": 2}),
        (sc.max_pool, (8,), {"kernel_size": 1, "padding": 2**23}),
        (sc.avg_pool, (3, 3, 3, 3), {"kernel_size": 2}),
        (sc.avg_pool, (2**23,), {"kernel_size": 4, "stride": 2**10, "padding": 3}),
        (sc.adaptive_max_pool, (5, 6), {"output_size": 1}),
        (sc.adaptive_avg_pool, (8,), {"output_size": 2**23}),
    ],
)
def test_any_pooling(pool, shape, options, selector):
    plain = problem_of(pool, torch.empty(1, 1, *shape), **options)
    passes = (False, False), (True, False), (True, True)
    problems = (
        replace(plain, dtype=dtype, channels_last=last, training=training, backward=backward)
        for dtype, last, (training, backward) in itertools.product(DTYPES, [False, True], passes)
    )
    assert_solved(problems, selector)


def test_a_mask_that_touches_every_square_once_is_not_for_winograd(llvm):
    layer, mask = case((96, 96), (3, 3), 32, 32, padding=1), torch.zeros(96, 96, dtype=torch.bool)
    mask[::2, ::2] = True
    x, weight, bias = layer.integers()
    with chosen() as names:
        layer.check(channels_last(x), weight, bias, mask=mask)
    assert names == ["direct"]
