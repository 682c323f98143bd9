"""A long axis, a wide window or a large dilation costs no more than the job itself."""

import random
import tracemalloc

import pytest
import torch
from torch import nn

import skimconv as sc
from pool.checks import CHECKS
from skimconv.backends import pool_adapters
from skimconv.backends.llvm.pool import passes
from skimconv.backends.torch import pool as torch_pool
from skimconv.geometry import AdaptiveAxis, Pooling, SlidingAxis
from support.algorithms import chosen, preferring
from support.tensors import integers

CUT = {
    "plain": ((40,), {"kernel_size": 3, "stride": 1, "padding": 1}),
    "ceil mode": ((41,), {"kernel_size": 4, "stride": 3, "padding": [(2, 1)], "ceil_mode": True}),
    "mostly padding": ((5,), {"kernel_size": 2, "stride": 1, "padding": 20}),
    "dilated": ((9,), {"kernel_size": 3, "stride": 1, "padding": 24, "dilation": 11}),
    "first axis": ((30, 4), {"kernel_size": 2, "stride": 1, "padding": 2}),
    "middle axis": ((3, 30, 2), {"kernel_size": 2, "stride": 1, "padding": 2}),
    "adaptive up": ((7,), {"output_size": 38}),
    "adaptive down": ((2, 2, 53, 3), {"output_size": (1, 2, 17, 2)}),
}


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(torch_pool, "_LONGEST_WHOLE", 8)
    monkeypatch.setattr(torch_pool, "_FEWEST_LINES", 10**6)
    monkeypatch.setattr(pool_adapters, "_MOST_PIECES", 6)
    with preferring("in_pieces"):
        yield


@pytest.mark.interpreted(every=15)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
@pytest.mark.parametrize(("shape", "options"), CUT.values(), ids=CUT)
def test_pieces_give_the_whole(shape, options, check, channels_last, backend, short_pieces):
    x = integers(2, *shape, 3).movedim(-1, 1) if channels_last else integers(2, 3, *shape)
    with chosen() as names:
        check(x, channels_last=channels_last, **options)
    assert any(name.startswith("in_pieces") for name in names)


def test_a_sliding_piece_has_the_windows_and_divisors_of_its_axis():
    draw = random.Random(0).randint
    for _ in range(2000):
        sizes = [draw(1, most) for most in (12, 12, 4, 4, 4)]
        axis = SlidingAxis(*sizes, draw(0, 9), draw(0, 9), bool(draw(0, 1)))
        outputs = range(start := draw(0, axis.output - 1), draw(start + 1, axis.output))
        (first, count, _), inputs = axis.windows(), axis.inputs_of(outputs)
        if not inputs:
            assert not count[outputs].any()
            continue
        piece = axis.piece(outputs)
        assert (piece.divisors() == axis.divisors()[outputs]).all()
        assert (piece.windows().count == count[outputs]).all()
        assert (piece.windows().first + inputs.start == first[outputs])[count[outputs] > 0].all()


@pytest.mark.parametrize("pool", [sc.adaptive_avg_pool, sc.adaptive_max_pool])
@pytest.mark.parametrize("wrap", [torch.clone, nn.Parameter])
def test_too_many_adaptive_outputs_are_refused(pool, wrap, backend):
    x = torch.ones(1, 1, 8)
    with pytest.raises(ValueError, match=r"536870913 outputs on spatial axis 0.* 2\^29"):
        pool(wrap(x), 2**29 + 1)
    assert pool(x[:0], 2**29 + 1).shape[2] == pool(x.to("meta"), 2**29 + 1).shape[2] == 2**29 + 1


LENGTH = 2**20
LONG = {
    "adaptive average": (8, lambda x: sc.adaptive_avg_pool(x, LENGTH)),
    "adaptive maximum": (8, lambda x: sc.adaptive_max_pool(x, LENGTH)),
    "padding": (8, lambda x: sc.max_pool(x, 1, padding=LENGTH // 2)),
    "signal": (LENGTH, lambda x: sc.avg_pool(x, 3, 1, 2)),
}


@pytest.fixture
def shorter_limit(monkeypatch):
    monkeypatch.setattr(torch_pool, "_LONGEST_WHOLE", LENGTH // 2)
    with preferring():  # so that no choice made under this limit is kept
        yield


@pytest.mark.cpu_only
@pytest.mark.parametrize(("size", "pool"), LONG.values(), ids=LONG)
def test_tables_take_less_than_twice_the_result(size, pool, backend, shorter_limit):
    """Python's own accounts hold the tables, and no tensors."""
    x = torch.ones(1, 1, size, requires_grad=True)
    pool(x.repeat(2, 1, 1)).sum().backward()  # compiles, but plans for another shape
    tracemalloc.start()
    try:
        (y := pool(x)).sum().backward()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * y.nbytes


def test_a_dilated_line_is_read_a_few_times_only():
    axis = SlidingAxis(2**18, 2**17, 2, 1, 2**17, 0, 0)
    line = passes._Axis(axis.input, axis.windows(), axis.divisors())
    assert passes._pieces(line, 1)[1][:, 1].sum() <= 3 * axis.input


def test_pytorch_gets_no_maximum_whose_taps_are_nearly_all_padding():
    def is_native(kernel):
        axis = SlidingAxis(4, 4, kernel, 1, 1, kernel // 2, kernel // 2)
        return torch_pool.is_native(Pooling((axis,)), average=False)

    assert is_native(13)
    assert not is_native(2**27 + 1)


@pytest.mark.parametrize(
    "axis", [AdaptiveAxis(7, 18), AdaptiveAxis(18, 7), SlidingAxis(20, 9, 3, 3, 2, 5, 4)]
)
def test_the_outputs_of_some_inputs_hold_all_their_readers(axis):
    first, count, step = axis.readers()
    for at in range(axis.input):
        readers = range(first[at], first[at] + count[at] * step, step)
        assert set(readers) <= set(found := axis.outputs_of(range(at, at + 1)))
        assert len(found) <= 4
